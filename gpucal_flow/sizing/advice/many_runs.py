"""What a step should ask for, going by its recent runs. It needs only what each run stored, and no readings."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from gpucal_flow.model.recommendation import CheaperGpu, Reason, Recommendation, StepRecommendation
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.task_summary import TaskSummary, by_run, last_attempts
from gpucal_flow.sizing.advice.next_time import as_recommendation
from gpucal_flow.sizing.advice.recommendation import WORTH_A_CHANGE, Advice, Amount, KeepReason, with_host_margin
from gpucal_flow.sizing.advice.usage import DOUBTS, Doubt
from gpucal_flow.sizing.memory import headroom
from gpucal_flow.sizing.prices.offers import shipped_offers
from gpucal_flow.util.amounts import figure
from gpucal_flow.util.wording import counted

# A week of nightly runs has each weekday's input, and a step that has shrunk is believed within a fortnight.
RECENT_RUNS = 10
# Fewer good runs than this may be luck.
MIN_GOOD_RUNS = 3
_MIB_A_GIB = 1024
# By field of Resources: the doubt that says that it ran out, and its name in words.
_SHORTAGES: dict[str, tuple[Doubt, str]] = {
    "gpu_memory_gib": ("gpu-out-of-memory", "GPU memory"),
    "memory_mib": ("host-out-of-memory", "RAM"),
    "shm_mib": ("shared-memory", "/dev/shm"),
}


@dataclass(frozen=True)
class _Sized:
    """One attempt's recommendation, for one resource. Memory is in GiB."""

    task: TaskSummary
    requested: float | None
    used: float | None
    suggested: float | None
    kept_because: str | None


@dataclass(frozen=True)
class _Evidence:
    runs: list[list[TaskSummary]]
    """All of them, oldest first."""
    recent: list[TaskSummary]
    """The attempts since the oldest of the recent good runs."""
    good_runs: int
    """Among the recent ones."""


def recommend_from(
    tasks: Iterable[TaskSummary], *, simulated: bool = False, in_force: bool = False
) -> StepRecommendation | None:
    """The recommendation from the attempts of one step, in any order. None if none of them held a GPU.

    Real and simulated runs are never mixed: only those of the kind that `simulated` names count. The advice replaces
    the request that the user wrote or, with `in_force`, the one that autosize last made of it.
    """
    if not (runs := by_run(task for task in tasks if task.recommendation and task.simulated == simulated)):
        return None
    good = [index for index, run in enumerate(runs) if is_good_run(run)][-RECENT_RUNS:]
    recent, latest = [task for run in runs[good[0] if good else -RECENT_RUNS :] for task in run], runs[-1][-1]
    # A run on fewer GPUs than today's does not show what they need.
    good = [index for index in good if (runs[index][-1].hardware[1] or 0) >= (latest.hardware[1] or 0)]
    evidence = _Evidence(runs, recent, len(good))
    floors = {resource: floor for resource in _SHORTAGES if (floor := _floor(evidence, resource))}
    least = {resource: size for resource, (size, _) in floors.items()}
    shm, autosize = _sized(latest, "shm_mib"), None if in_force else latest.context.autosize
    cpus = (autosize and autosize.written_cpus) or _sized(latest, "cpus").requested
    ram_gib = ((autosize and autosize.written_memory_mib) or 0) / _MIB_A_GIB or _sized(latest, "memory_mib").requested
    advice = Advice(
        gpus=_gpus(evidence, latest),
        gpu_memory_gib=_gpu_memory(evidence, latest, least.get("gpu_memory_gib", 0)),
        cpus=_host_amount(evidence, "cpus", cpus, 0),
        ram_gib=_host_amount(evidence, "memory_mib", ram_gib, least.get("memory_mib", 0)),
        shm_gib=Amount(shm.requested, shm.used, least.get("shm_mib")),
        doubts=[] if good else _doubts(runs[-1]),
        cheaper=None,
    )
    where = Recording(context=replace(latest.context, task_count=None), devices=[Device(uuid="", vendor=latest.vendor)])
    one = as_recommendation(advice, _cheaper_gpu(evidence, latest, advice) if good else None, where)
    shortages = [reason for _, reason in floors.values()]
    basis = f"This rests on {counted(len(good), 'good run')}." if good else "It has no good run yet."
    message = " ".join([one.message, *(reason.message for reason in shortages), basis])
    whole = replace(one, reasons=[*one.reasons, *shortages], message=message)
    return StepRecommendation(**vars(whole), runs=len(good))


def is_good_run(run: Sequence[TaskSummary]) -> bool:
    """Whether it shows what the step needs. A foreach's failed task may have been its largest, and a short one not."""
    doubts = [task.doubts for task in last_attempts(run) if task.recommendation]
    return [] in doubts and all(own in ([], ["short"]) for own in doubts)


def _doubts(run: Sequence[TaskSummary]) -> list[Doubt]:
    found = {doubt for task in last_attempts(run) for doubt in task.doubts}
    return [doubt for doubt in DOUBTS if doubt in found] or ["failed"]  # one that a later release added


def _sized(task: TaskSummary, resource: str) -> _Sized:
    advice = task.recommendation or Recommendation()
    unit = _MIB_A_GIB if resource.endswith("_mib") else 1
    amounts = (getattr(part, resource) for part in (advice.requested, advice.used, advice))
    requested, used, suggested = (amount and amount / unit for amount in amounts)
    kept = next((reason.id for reason in advice.reasons if reason.resource == resource), None)
    return _Sized(task, requested, used, suggested, kept)


def _peak(sized: Iterable[_Sized]) -> float | None:
    return max((one.used for one in sized if one.used is not None), default=None)


def _gpus(evidence: _Evidence, latest: TaskSummary) -> Amount:
    """Runs on another number of GPUs are of another job."""
    requested = _sized(latest, "gpus").requested
    sized = [one for task in evidence.recent if (one := _sized(task, "gpus")).requested == requested]
    sound = [one.suggested or 0 for one in sized if not one.task.doubts]
    wanted = sound if sound and evidence.good_runs else [one.suggested or 0 for one in sized]
    return Amount(requested, _peak(sized), max(*wanted, _peak(sized) or 0))


def _gpu_memory(evidence: _Evidence, latest: TaskSummary, floor: float) -> Amount:
    """A run in doubt may have needed more than it shows, so it can only raise the size."""
    sized = [_sized(task, "gpu_memory_gib") for task in evidence.recent]
    shown = [one for one in sized if not {"preallocated", "gpu-out-of-memory"} & set(one.task.doubts)]
    now = _sized(latest, "gpu_memory_gib")
    if not evidence.good_runs:
        last = (_sized(task, "gpu_memory_gib").suggested or 0 for task in evidence.runs[-1])
        return Amount(now.requested, _peak(sized), max(floor, *last) or None)
    wanted = (
        min((one.used or 0) * (1 + headroom.MARGIN), one.requested or math.inf) if one.task.doubts else one.suggested
        for one in shown
    )
    return Amount(now.requested, _peak(shown), max(floor, *(size or 0 for size in wanted)) or None)


def _host_amount(evidence: _Evidence, resource: str, requested: float | None, floor: float) -> Amount:
    """The most that any recent run called for. The request stays while that is within reach of it, so it is steady."""
    sized = [_sized(task, resource) for task in evidence.recent]
    used = _peak(sized)
    sound = [one for one in sized if not one.task.doubts and one.used is not None] if evidence.good_runs else []
    wanted = max(floor, *(_wanted(one) for one in sized))
    kept = next((one.kept_because for one in reversed(sound) if one.kept_because), None) if sound else "doubt"
    if resource == "memory_mib" and _may_have_run_out(evidence):
        kept = "killed"
    keep = cast("KeepReason | None", kept)
    if requested is None:
        return Amount(None, used, (floor if keep else wanted) or None, wanted or None, keep if used else None)
    # Rounding up alone is no reason to ask for more.
    if wanted > requested and (floor > requested or any(_outgrew(one, requested) for one in sized)):
        return Amount(requested, used, wanted, wanted)
    if wanted > WORTH_A_CHANGE * requested:
        return Amount(requested, used, requested, requested if keep else min(wanted, requested))
    return Amount(requested, used, requested, requested, keep) if keep else Amount(requested, used, wanted, wanted)


def _wanted(one: _Sized) -> float:
    """Where a sound run changed its own request, that holds what the peak does not show: a loader's CPUs, /dev/shm."""
    is_own_change = not one.task.doubts and one.suggested != one.requested
    return max(0 if one.used is None else with_host_margin(one.used), (one.suggested or 0) if is_own_change else 0)


def _outgrew(one: _Sized, requested: float) -> bool:
    return _wanted(one) > requested and (one.requested != requested or (one.suggested or 0) > requested)


def _may_have_run_out(evidence: _Evidence) -> bool:
    """The kernel's OOM killer leaves no word, so a kill without a cause holds the RAM until a good run follows it."""
    for run in reversed(evidence.runs):
        if any(_was_killed(task) and task.cause == "unknown" for task in last_attempts(run)):
            return True
        if is_good_run(run):
            break
    return False


def _was_killed(task: TaskSummary) -> bool:
    """The task itself, or a process of its work."""
    return task.state == "interrupted" or any(one.evidence.get("signature") == "sigkill" for one in task.findings)


def _floor(evidence: _Evidence, resource: str) -> tuple[float, Reason] | None:
    """The least that may be asked for, if any run ran out of it, however long ago."""
    doubt, words = _SHORTAGES[resource]
    floors = []
    later: list[float] = []  # what each good run since then had, the least first
    for run in reversed(evidence.runs):
        sized = [_sized(task, resource) for task in run]
        if is_good_run(run):
            later = sorted([*later, sized[-1].requested or math.inf])[:MIN_GOOD_RUNS]
        floors += [(_above(one, resource, later), one) for one in sized if doubt in one.task.doubts]
    size, failed = max(floors, key=lambda floor: floor[0], default=(0, None))
    if not (size and failed):
        return None
    had = f" with {figure(failed.requested)} GiB" if failed.requested else ""
    return size, Reason("ran-out", f"Run {failed.task.run} ran out of {words}{had}.", resource)


def _above(failed: _Sized, resource: str, later: Sequence[float]) -> float:
    """How much more a failed run wanted is a guess, until later runs show it."""
    guess = failed.suggested or 0
    if resource == "shm_mib":  # no run but a failed one says how much it had
        return guess
    had = max(failed.requested or 0, failed.used or 0)  # a pod's limit may be above its request
    if len(later) == MIN_GOOD_RUNS and later[-1] <= (failed.requested or math.inf):
        return had  # that size has since been enough again and again
    return with_host_margin(had) if later and resource == "memory_mib" else guess


def _cheaper_gpu(evidence: _Evidence, latest: TaskSummary, advice: Advice) -> CheaperGpu | None:
    """The dearest that a run on today's GPUs named, if each of them named one and all that is needed fits on it."""
    alike = [task.recommendation for task in evidence.recent if not task.doubts and task.hardware == latest.hardware]
    named = [one.cheaper_gpu for one in alike if one and one.cheaper_gpu]
    if not named or len(named) < len(alike):
        return None
    dearest = max(reversed(named), key=lambda gpu: gpu.usd_per_hour)
    fitting = (
        offer
        for offer in shipped_offers()
        if (offer.provider, offer.instance, offer.gpu.name) == (dearest.provider, dearest.instance, dearest.gpu)
        if headroom.fit(advice.gpu_memory_gib.suggested or math.inf, offer.gpu.memory_mib) != "does not fit"
        if offer.gpu_count >= (advice.gpus.suggested or 0)
        if (offer.cpus or math.inf) >= (advice.cpus.minimum or 0)
        if (offer.ram_gib or math.inf) >= (advice.ram_gib.minimum or 0)
    )
    return dearest if any(fitting) else None
