"""`autosize=True`: which CPUs and memory should the next run ask for? One pure decision for every orchestrator."""

import itertools
from collections.abc import Iterable, Sequence

from gpucal_flow.model.recording import Context
from gpucal_flow.model.task_summary import TaskSummary, by_run, last_attempts
from gpucal_flow.sizing.advice.many_runs import MIN_GOOD_RUNS, is_good_run, recommend_from
from gpucal_flow.sizing.advice.resize import Resize, has_less_memory

# The kernel's OOM killer leaves no word, and a container's /dev/shm comes out of its RAM.
_MAY_BE_MEMORY = ("unknown", "shared-memory", "evicted", None)
_LACK_OF_CPUS = {"cpu-throttled", "input-bound"}


def next_request(written: Context, earlier: Iterable[TaskSummary], *, last_run_is_lost: bool = False) -> Resize:
    """`written` holds the user's request, and `earlier` the attempts of the step's recent runs.

    A run is lost if it failed before it had stored a profile, as it would if its imports no longer fitted.
    """
    if not (written.requested_cpus or written.requested_memory_mib):
        return Resize("no-request")
    all_runs = by_run(earlier)
    tasks = [task for run in all_runs for task in run if not task.simulated and _is_like(task.context, written)]
    runs = by_run(tasks)
    since = [] if last_run_is_lost else list(itertools.takewhile(lambda run: not _ran_out(run), reversed(runs)))
    good = sum(map(is_good_run, since))
    if good < MIN_GOOD_RUNS or (advice := recommend_from(tasks, in_force=True)) is None:
        outcome = "out-of-memory" if len(since) < len(runs) else "too-few-runs"
        is_explained = not all_runs or (outcome == "out-of-memory" and not since)
        return Resize(outcome, good, not_counted=None if is_explained else _why_not_counted(all_runs[-1], written))
    cpus = None if any(map(_lacked_cpus, tasks)) else _cut(written.requested_cpus, advice.cpus)
    memory_mib = _cut(written.requested_memory_mib, advice.memory_mib)
    return Resize("resized" if cpus or memory_mib else "fits", advice.runs, cpus, memory_mib)


def _why_not_counted(run: Sequence[TaskSummary], written: Context) -> str | None:
    if run[-1].simulated:
        return "simulated"
    if not _is_like(run[-1].context, written):
        return "other-request"
    if is_good_run(run):
        return None
    doubts = [doubt for task in last_attempts(run) for doubt in task.doubts]
    return min(doubts, key=lambda doubt: doubt == "short", default="no-gpu")


def _lacked_cpus(task: TaskSummary) -> bool:
    """Whether it waited for CPUs that we had cut. Its use of those that were left does not show how many it wanted."""
    written = task.context.autosize and task.context.autosize.written_cpus
    was_cut = (task.context.requested_cpus or 0) < (written or 0)
    return was_cut and any(finding.id in _LACK_OF_CPUS for finding in task.findings)


def _is_like(context: Context, written: Context) -> bool:
    """Whoever changes the request, or where it runs, expects other work. The runs before that are void."""
    return written.requested_gpus in (None, context.requested_gpus) and _request_of(context) == _request_of(written)


def _request_of(context: Context) -> tuple[object, ...]:
    record = context.autosize
    return (
        record.written_cpus if record else context.requested_cpus,
        record.written_memory_mib if record else context.requested_memory_mib,
        {request.decorator for request in context.requests} - {"resources"},
    )


def _ran_out(run: Sequence[TaskSummary]) -> bool:
    """Whether the run lacked RAM, or may have because of us."""
    failed = {task.context.task for task in run if task.has_failed}
    return any(
        "host-out-of-memory" in (task.cause, *task.doubts)
        or (task.has_failed and has_less_memory(task.context) and task.cause in _MAY_BE_MEMORY)
        # The smaller attempt before this one left no profile.
        or (task.context.autosize and task.context.autosize.outcome == "retry" and task.context.task not in failed)
        for task in run
        if not task.is_check
    )


def _cut(written: float | None, advised: float | None) -> float | None:
    return advised if written and advised and advised < written else None
