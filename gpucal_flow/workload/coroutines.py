"""The stacks of the asyncio tasks that an idle event loop waits for. No thread's stack shows them."""

import sys
from itertools import islice
from types import CoroutineType, FrameType

from gpucal_flow.workload.frames import MAX_FRAMES, module_of

MAX_TASKS = 32


def coroutine_stacks(stack: list[tuple[FrameType, int]]) -> list[list[tuple[FrameType, int]]]:
    """Each as `stack_of` gives a thread's. Empty unless that thread waits in asyncio's own event loop."""
    if [module_of(frame) for frame, _ in stack[:3]] != ["selectors", "asyncio.base_events", "asyncio.base_events"]:
        return []
    try:
        # Of `run_forever`, whose variables hold nothing of the work's.
        tasks = sys.modules["asyncio"].all_tasks(stack[2][0].f_locals["self"])
    except (KeyError, RuntimeError):  # the loop has ended, or its tasks keep changing
        return []
    return [_stack_of(task.get_coro()) for task in islice(tasks, MAX_TASKS)]


def _stack_of(awaited: object) -> list[tuple[FrameType, int]]:
    stack: list[tuple[FrameType, int]] = []
    while isinstance(awaited, CoroutineType) and (frame := awaited.cr_frame) and len(stack) < MAX_FRAMES:
        stack.append((frame, frame.f_lasti))
        awaited = awaited.cr_await
    return stack[::-1]
