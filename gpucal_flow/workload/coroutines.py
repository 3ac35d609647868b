"""The stacks of the asyncio tasks that an idle event loop waits for. No thread's stack shows them."""

import sys
from itertools import islice
from types import CoroutineType

from gpucal_flow.workload.frames import MAX_FRAMES, FrameCopy, Stack, module_of
from gpucal_flow.workload.interpreter import live_frame

MAX_TASKS = 32


def coroutine_stacks(thread: int, stack: Stack) -> list[Stack]:
    """Empty unless that thread, whose stack it is, waits in asyncio's own event loop."""
    if [module_of(frame) for frame in stack[:3]] != ["selectors", "asyncio.base_events", "asyncio.base_events"]:
        return []
    try:
        tasks = sys.modules["asyncio"].all_tasks(_loop_of(thread, stack[2]))
    except (KeyError, RuntimeError):  # the loop has moved on or ended, or its tasks keep changing
        return []
    return [_stack_of(task.get_coro()) for task in islice(tasks, MAX_TASKS)]


def _loop_of(thread: int, run_forever: FrameCopy) -> object:
    """That function's variables hold nothing of the work's."""
    frame = live_frame(thread, 2)
    return (frame.f_locals if frame and frame.f_code is run_forever.f_code else {})["self"]


def _stack_of(awaited: object) -> Stack:
    stack: Stack = []
    while isinstance(awaited, CoroutineType) and (frame := awaited.cr_frame) and len(stack) < MAX_FRAMES:
        stack.append(FrameCopy(frame.f_code, frame.f_globals, frame.f_lasti))
        awaited = awaited.cr_await
    return stack[::-1]
