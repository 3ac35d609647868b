"""Where every process of a task stands, taken once it has been found to hang."""

import itertools
from collections import Counter
from dataclasses import replace

from gpucal_flow.model.hang import Frame, Hang, Stack
from gpucal_flow.util.wording import counted
from gpucal_flow.watchdog import stack_requests
from gpucal_flow.watchdog.evidence import frames_of, hang_of, stacks_of
from gpucal_flow.watchdog.process_activity import RECORDER_S, ProcessActivity
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.watchdog.waiting import records_of, state_of
from gpucal_flow.workload.boot.gpucal_stacks import WITH_COLLECTIVES

_WORKER_POOLS = (
    *("subprocess.py", "multiprocessing/process.py", "multiprocessing/pool.py", "multiprocessing/spawn.py"),
    *("concurrent/futures/_base.py", "torch/utils/data/dataloader.py"),
)


def take_snapshot(activity: ProcessActivity, start_s: float, may_force: bool = True) -> tuple[Hang, list[Stack]]:
    processes = activity.processes
    answering = [pid for pid, one in processes.items() if one.answer and not one.unanswered]
    asked = stack_requests.ask(answering, RECORDER_S, WITH_COLLECTIVES)
    answers = {pid: answer for pid in answering if (answer := asked.get(pid) or processes[pid].answer)}
    answers |= stack_requests.force(pid for pid, one in processes.items() if one.unanswered and may_force)
    activity.measure_from_now()  # or what it cost them to answer would look like work
    pids = activity.ranks()
    world_size = max((processes[pid].facts.get("WORLD_SIZE", 0) for pid in pids.values()), default=0)
    silent = [pid for pid, one in processes.items() if one.unanswered and "RANK" not in one.facts]
    if len(silent) == 1 and len(pids) == world_size - 1:  # as under mp.spawn, where only torch knows the rank
        pids |= dict.fromkeys(set(range(world_size)) - pids.keys(), silent[0])
    pids = dict(sorted(pids.items()))
    records = {rank: list(records_of(rank, answers.get(pid))) for rank, pid in pids.items()}
    states = [state_of(rank, answers.get(pid), records[rank]) for rank, pid in pids.items()]
    groups = {name: members for some in records.values() for one in some for name, members in one.groups.items()}
    hang = hang_of(round(start_s, 3), states, groups, world_size)
    hang = replace(hang, holds_gil=any(answer.holds_gil for answer in answers.values()))
    stacks = [Stack([rank], frames_of(answers[pid].main) if pid in answers else []) for rank, pid in pids.items()]
    return hang, stacks_of([*stacks, *_other_stacks(activity, answers, pids)], hang)


def _other_stacks(activity: ProcessActivity, answers: dict[int, Answer], ranks: dict[int, int]) -> list[Stack]:
    """Of the threads that are no rank's main one, those in the user's code, or failing that the main ones."""
    rank_of = {pid: rank for rank, pid in ranks.items()}
    found: Counter[tuple[str, str, tuple[Frame, ...]]] = Counter()
    for pid, answer in answers.items():
        ancestors = activity.ancestors(pid)
        owner = next((f" of rank {rank_of[one]}" for one in (pid, *ancestors) if one in rank_of), "")
        if pid not in rank_of:
            found["worker" if ancestors else "task", owner, tuple(frames_of(answer.main))] += 1
        found.update(("thread", owner, tuple(frames_of(places))) for places in answer.others.values())
    stacks = [
        (kind, Stack([], list(frames), "the task" if kind == "task" else counted(count, kind) + owner))
        for (kind, owner, frames), count in found.items()
    ]
    shown = [stack for _, stack in stacks if stack.users_frame]
    shown = shown or [stack for kind, stack in stacks if kind != "thread" and not ranks]
    return sorted(shown, key=_waits_for_a_worker)


def _waits_for_a_worker(stack: Stack) -> bool:
    """Then that worker's stack says more."""
    beneath = itertools.takewhile(lambda frame: not frame.is_users, stack.frames)
    return any(frame.file.endswith(_WORKER_POOLS) for frame in beneath)
