"""Nodes that behave unlike their peers: in speed, in their clocks, in their driver, in what they left running."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from statistics import median, median_high, median_low

from gpucal_flow.fleet.model import FIGURES
from gpucal_flow.fleet.results import GpuResult, NodeResult
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.findings import Evidence, Finding
from gpucal_flow.util.wording import duration

# A collective shares links and CPUs with its own ranks, so it spreads further than one GPU's figures do.
_ALL_REDUCE_TOLERANCE_PCT = 25
# figure: (the check whose `skip` leaves it ungraded, how far below the median it may be)
_GRADED: dict[str, tuple[str, Callable[[Criteria], float]]] = {
    "tflops": ("gemm-speed", lambda criteria: criteria.peer_tolerance_pct),
    "memory_gb_s": ("memory-bandwidth", lambda criteria: criteria.peer_tolerance_pct),
    "host_copy_gb_s": ("host-copy", lambda criteria: criteria.copy_tolerance_pct),
    "all_reduce_busbw_gb_s": ("all-reduce", lambda criteria: _ALL_REDUCE_TOLERANCE_PCT),
}
# Well above the time that a busy file server takes to stamp a file. The time-sync check notices less.
_SKEW_S = 30
# Calls take micro- to milliseconds. Starting the driver can take 20 s on a healthy NVSwitch node.
_SLOW_CALL_S, _SLOW_CALL_FACTOR, _UNGRADED_CALLS = 0.1, 10, ("init",)
_MAX_LISTED_PROCESSES = 5


def slow_gpus(results: Sequence[NodeResult]) -> Iterator[Finding]:
    for figure, (check, tolerance_pct) in _GRADED.items():
        cohorts: dict[object, dict[str, list[GpuResult]]] = {}
        criteria = {result.name: result.criteria for result in results}
        for result in results:
            for gpu in result.gpus:
                if gpu.is_graded and figure in gpu.figures and check not in result.criteria.skip:
                    cohorts.setdefault(_cohort(figure, gpu), {}).setdefault(result.name, []).append(gpu)
        for nodes in (nodes for nodes in cohorts.values() if len(nodes) > 1):
            usual = median_high(gpu.figures[figure] for gpus in nodes.values() for gpu in gpus)
            for name, gpus in nodes.items():
                floor = usual * (1 - tolerance_pct(criteria[name]) / 100)
                if usual > 0 and (slow := [gpu for gpu in gpus if gpu.figures[figure] < floor]):
                    yield _slow(f"slow-{check}", name, figure, slow, usual)


def _cohort(figure: str, gpu: GpuResult) -> object:
    """A key that is equal for the same work on the same model, which alone can be compared."""
    work = {"tflops": (gpu.dtype, gpu.figures.get("matrix_size")), "all_reduce_busbw_gb_s": gpu.group_size}
    return gpu.model, work.get(figure)


def _slow(check: str, name: str, figure: str, gpus: list[GpuResult], usual: float) -> Finding:
    slowest, *others = sorted(gpus, key=lambda gpu: gpu.figures[figure])
    value, words = slowest.figures[figure], FIGURES[figure]
    message = f"{slowest.label} reached {value:,.4g} {words.unit}, {value / usual:.0%} of the median ({usual:,.4g})."
    message += f" Also: {', '.join(gpu.label for gpu in others)}." if others else ""
    action = "A synchronised job runs at the pace of its slowest GPU; have it checked."
    evidence: Evidence = {"model": slowest.model, figure: value, "median": usual}
    evidence |= {"uuid": slowest.uuid, "gpu": slowest.label}
    return Finding(check, "warn", f"{words.label} is below its peers'", message, action, "hardware", name, evidence)


def clock_skew(results: Sequence[NodeResult], now: datetime) -> Iterator[Finding]:
    """Nodes whose clock is off, by the file system's clock, which stamped each one's result.

    A late write looks the same, so the time at which it claims to have started must be off as well.
    """
    times = {
        r.name: (r.started_at.timestamp(), (r.ended_at - r.stored_at).total_seconds())
        for r in results
        if r.started_at and r.ended_at and r.stored_at
    }
    skews_s = {r.name: (r.ended_at - now).total_seconds() for r in results if r.ended_at and r.ended_at > now}
    if len(times) > 2:
        usual_start_s, usual_offset_s = (median(column) for column in zip(*times.values(), strict=True))
        for name, (start_s, offset_s) in times.items():
            late_s, skew_s = start_s - usual_start_s, offset_s - usual_offset_s
            skews_s[name] = skew_s if late_s * skew_s > 0 and abs(late_s) > _SKEW_S / 2 else 0
    for name, skew_s in skews_s.items():
        if abs(skew_s) > _SKEW_S:
            message = f"It is about {duration(abs(skew_s))} {'ahead' if skew_s > 0 else 'behind'}."
            action, evidence = "Start chrony or systemd-timesyncd.", {"skew_s": round(skew_s, 1)}
            yield Finding("clock-skew", "warn", "The clock is off", message, action, "environment", name, {**evidence})


def slow_driver(results: Sequence[NodeResult]) -> Iterator[Finding]:
    times_s: dict[tuple[str | None, str], list[float]] = {}
    for result in results:
        model = result.model
        for call, seconds in result.call_s.items():
            times_s.setdefault((model, call), []).append(seconds)
    usual_s = {key: median_low(seconds) for key, seconds in times_s.items()}
    for result in results:
        slow = [
            (seconds, call)
            for call, seconds in result.call_s.items()
            if seconds >= _SLOW_CALL_S
            and call not in _UNGRADED_CALLS
            and seconds >= _SLOW_CALL_FACTOR * usual_s[result.model, call]
        ]
        if slow:
            seconds, call = max(slow)
            theirs_s = usual_s[result.model, call]
            yield Finding(
                "slow-driver",
                "warn",
                "The driver answers slowly",
                f"Its call for {call} takes {1000 * seconds:,.0f} ms, and its peers' {1000 * theirs_s:,.2f} ms.",
                "Run `gpucal doctor` there. Persistence mode may be off, or a GPU may be failing.",
                "environment",
                result.name,
                {"call": call, "call_s": seconds, "median_s": theirs_s},
            )


def leaked_processes(results: Sequence[NodeResult]) -> Iterator[Finding]:
    for result in results:
        found = {process.pid: (gpu, process) for gpu in result.gpus for process in gpu.foreign_processes}
        if not found:
            continue
        named = [f"{one.name or 'unknown'} ({one.pid}) on {gpu.label}" for gpu, one in found.values()]
        # A PID that could not be placed may be the task's own, seen from outside its container.
        is_sure = any(process.owner == "other" for _, process in found.values())
        yield Finding(
            "leaked-processes",
            "warn" if is_sure else "info",
            "Processes are left on its GPUs" if is_sure else "Processes of unknown owner are on its GPUs",
            ", ".join(named[:_MAX_LISTED_PROCESSES]) + (", ..." if len(named) > _MAX_LISTED_PROCESSES else "."),
            "Stop them if their job has ended, or list them in allow_processes.",
            "environment",
            result.name,
            {"processes": len(found)},
        )
