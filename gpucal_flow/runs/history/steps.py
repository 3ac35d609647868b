"""One step over its runs: its trend, its commonest finding, and what a month of it costs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from statistics import fmean, median

from gpucal_flow.model.findings import Finding, Status
from gpucal_flow.model.gpu_specs import gpus_named, spec_of
from gpucal_flow.model.recommendation import StepRecommendation
from gpucal_flow.model.task_summary import TaskSummary, by_run, last_attempts
from gpucal_flow.runs.history.model import (
    CommonFinding,
    CommonIdleLine,
    GroupSpent,
    LevelShift,
    Monthly,
    RunPoint,
    StepHistory,
)
from gpucal_flow.runs.history.trends import latest_shift
from gpucal_flow.runs.ranking import Spent, sums_of
from gpucal_flow.sizing.advice.many_runs import MIN_GOOD_RUNS, RECENT_RUNS, recommend_from
from gpucal_flow.sizing.advice.scaling import Pace, slowdown
from gpucal_flow.util.grouping import grouped

MONTH = timedelta(days=30)
# Three nightly runs show a pace. An afternoon of experiments does not.
MIN_PACE_SPAN = timedelta(hours=36)
# By figure, the least change that is worth a word.
_WORTH_NAMING: dict[str, dict[str, float]] = {
    "usd": {"min_share": 0.15, "min_size": 0.01},
    "idle_share": {"min_size": 0.10},
    "step_time_s": {"min_share": 0.08},
    "peak_memory_mib": {"min_share": 0.08, "min_size": 256},
}
_MAX_DIFFERENCES = 5

Run = Sequence[TaskSummary]


def group_spent(name: str | None, tasks: Sequence[TaskSummary]) -> GroupSpent:
    read = _read(tasks)
    return GroupSpent(
        name=name,
        runs=len({(task.flow, task.run) for task in tasks}),
        tasks=len({(task.run, task.task_id) for task in tasks}),
        attempts=len(tasks),
        failed_attempts=sum(task.has_failed for task in tasks),
        unread_attempts=len(tasks) - len(read),
        unpriced_attempts=sum(task.totals.usd is None for task in read),
        status=_status(tasks),
        **vars(spent(read)),
    )


def spent(tasks: Sequence[TaskSummary]) -> Spent:
    return Spent(**sums_of([task.totals for task in _read(tasks)]))


def step_history(tasks: Sequence[TaskSummary], until: datetime | None) -> StepHistory:
    """`tasks` are all real or all simulated. `until` is when the last task of the whole history began."""
    runs = by_run(tasks)
    latest, recent, trend = runs[-1][-1], runs[-RECENT_RUNS:], [_point(run) for run in runs]
    advice = recommend_from(tasks, simulated=latest.simulated)
    changes, whole = list(_changes(runs, trend)), group_spent(latest.name, tasks)
    is_worse = whole.status == "pass" and any(change.after > change.before for change in changes)
    return StepHistory(
        **vars(replace(whole, status="warn") if is_worse else whole),
        flow=latest.flow,
        step=latest.step,
        gpu=next((task.gpu for run in reversed(runs) for task in reversed(run) if task.gpu), None),
        recommendation=advice,
        monthly_estimate=_monthly(runs, trend, advice, until) if until else None,
        finding=_commonest_finding(recent),
        idle_line=_commonest_idle_line(recent),
        changes=changes,
        trend=trend,
    )


def _read(tasks: Sequence[TaskSummary]) -> list[TaskSummary]:
    """Time that was held and never read would count as busy."""
    return [task for task in tasks if task.totals.idle_gpu_s is not None]


def _status(tasks: Sequence[TaskSummary]) -> Status:
    found = {finding.status for task in tasks for finding in task.findings}
    if "fail" in found or any(task.has_failed for task in tasks):
        return "fail"
    is_judged = any(task.state == "finished" and not task.totals.too_short for task in _read(tasks))
    return "warn" if found else "pass" if is_judged else "unknown"


def _point(run: Run) -> RunPoint:
    total, last = spent(run), last_attempts(run)
    step_times_s = [task.totals.step_time_s for task in last if task.totals.step_time_s]
    is_running = any(task.state == "running" for task in last)
    return RunPoint(
        run=run[0].run,
        started_at=run[0].started_at,
        state="failed" if any(task.has_failed for task in last) else "running" if is_running else "finished",
        usd=total.usd if all(task.totals.usd is not None for task in _read(run)) else None,
        idle_share=round((total.idle_gpu_s or 0) / total.held_gpu_s, 4) if total.held_gpu_s else None,
        step_time_s=median(step_times_s) if step_times_s else None,
        peak_memory_mib=max((peak.needed_mib for task in run if (peak := task.totals.peak_memory)), default=None),
    )


def _changes(runs: Sequence[Run], trend: Sequence[RunPoint]) -> Iterator[LevelShift]:
    """Only runs that finished are compared: one that stopped early is cheaper, and no better."""
    for figure, least in _WORTH_NAMING.items():
        known = [i for i, point in enumerate(trend) if point.state == "finished" and getattr(point, figure) is not None]
        if shift := latest_shift([getattr(trend[i], figure) for i in known], **least):
            new = known[shift.first]
            yield LevelShift(
                figure=figure,
                run=trend[new].run,
                started_at=trend[new].started_at,
                before=shift.before,
                after=shift.after,
                differences=_differences([runs[i] for i in known[max(shift.first - 2, 0) : shift.first]], runs[new]),
            )


def _differences(earlier: Sequence[Run], run: Run) -> list[str]:
    """A commit is always named. A parameter that differs in every run, such as a date, is not."""
    *before, old, new = (_set_up(one) for one in (*earlier, run))
    changed = [name for name in new if name in old and old[name] != new[name]]
    named = [name for name in changed if name == "commit" or all(one.get(name) == old[name] for one in before)]
    return named[:_MAX_DIFFERENCES]


def _set_up(run: Run) -> dict[str, object]:
    task = run[-1]
    context = task.context
    recorded = {
        "commit": context.git_commit,
        "image": context.image,
        "GPU model": task.gpu,
        "number of GPUs": context.requested_gpus,
        "CPU request": context.requested_cpus,
        "memory request": context.requested_memory_mib,
        "number of tasks": len(last_attempts(run)),
        **{f"parameter {name}": value for name, value in context.parameters.items()},
    }
    return {name: value for name, value in recorded.items() if value is not None}


def _commonest_finding(runs: Sequence[Run]) -> CommonFinding | None:
    """A tie goes to the one that comes first on the latest card. A GPU's own faults are not the step's."""
    counts: Counter[tuple[str, float | str | None]] = Counter()
    latest: dict[tuple[str, float | str | None], Finding] = {}
    for run in reversed(runs):
        most_idle_first = sorted(run, key=lambda task: -(task.totals.idle_gpu_s or 0))
        found = (finding for task in most_idle_first for finding in task.findings if finding.blame != "hardware")
        for kind, alike in grouped(found, lambda finding: (finding.id, finding.evidence.get("cause"))).items():
            counts[kind] += 1
            latest.setdefault(kind, alike[0])
    if not counts:
        return None
    kind = max(counts, key=lambda kind: (counts[kind], latest[kind].action is not None))
    return CommonFinding(**vars(latest[kind]), runs=counts[kind], of_runs=len(runs))


def _commonest_idle_line(runs: Sequence[Run]) -> CommonIdleLine | None:
    """A line is known by its text, since edits above it change its number."""
    seen = ((number, line) for number, run in enumerate(runs) for task in run for line in task.idle_lines)
    alike = grouped(seen, lambda one: (one[1].file, one[1].function, one[1].text or one[1].line))
    worst = max(alike.values(), key=lambda found: sum(line.idle_gpu_s for _, line in found), default=None)
    if worst is None:
        return None
    line = worst[-1][1]
    return CommonIdleLine(
        file=line.file,
        line=line.line,
        function=line.function,
        text=line.text,
        idle_gpu_s=round(sum(line.idle_gpu_s for _, line in worst), 3),
        runs=len({number for number, _ in worst}),
        of_runs=len(runs),
    )


def _monthly(
    runs: Sequence[Run], trend: Sequence[RunPoint], advice: StepRecommendation | None, until: datetime
) -> Monthly | None:
    """How often it runs, times what its recent runs on today's GPUs cost."""
    starts = [point.started_at for point in trend if point.started_at]
    # The last month's runs or, of a step that runs more rarely, the last few.
    starts = starts[-max(sum(start >= until - MONTH for start in starts), MIN_GOOD_RUNS) :]
    latest = runs[-1][-1]
    pairs = zip(runs[-RECENT_RUNS:], trend[-RECENT_RUNS:], strict=True)
    ended = [run for run, point in pairs if point.usd is not None and point.state != "running"]
    priced = [spent(run) for run in ended if run[-1].hardware == latest.hardware]
    if len(starts) < MIN_GOOD_RUNS or (span := starts[-1] - starts[0]) < MIN_PACE_SPAN or not priced:
        return None
    # A step that has fallen silent while others went on runs less often than its last runs did.
    count = MONTH / max(span / (len(starts) - 1), (until - starts[0]) / len(starts))
    usd, idle_usd = (count * fmean(getattr(one, name) or 0 for one in priced) for name in ("usd", "idle_usd"))
    saving_usd = usd * _saved_share(advice, latest) if advice and advice.runs else 0
    return Monthly(round(count, 1), round(usd, 2), round(idle_usd, 2), round(saving_usd, 2))


def _saved_share(advice: StepRecommendation, latest: TaskSummary) -> float:
    """A cheaper GPU is paid for as much longer as the work is likely to take on it."""
    had = advice.requested.gpus
    share = min((advice.gpus or 0) / had, 1) if had else 1
    if cheaper := advice.cheaper_gpu:
        now = spec_of(latest.gpu, (advice.requested.gpu_memory_gib or 0) * 1024 or None)
        pace = now and Pace(now, None, (latest.totals.busy_pct or 100) / 100)
        spans = [slowdown(pace, other) for other in gpus_named(cheaper.gpu)] if pace else []
        likely = max((span.likely for span in spans if span), default=cheaper.break_even_slowdown)
        share *= min(likely / cheaper.break_even_slowdown, 1)
    return 1 - share
