"""What a job needs of a machine, from the best evidence that there is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recommendation import StepRecommendation
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import Training
from gpucal_flow.sizing.advice.recommendation import Advice, advise, with_host_margin
from gpucal_flow.sizing.advice.scaling import Pace
from gpucal_flow.sizing.advice.usage import DOUBTS, Doubt, Usage, usage_of
from gpucal_flow.sizing.memory.estimate import VERSION
from gpucal_flow.sizing.memory.headroom import CONTEXT_GIB
from gpucal_flow.util.arguments import as_count, as_number
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.wording import counted

MAX_GIB = 1e6
# A run that needs this many times its estimate is not the job that was estimated.
_DISPROVED = 1.25


@dataclass(frozen=True)
class Timing:
    pace: Pace
    step_s: float
    steps: int
    is_whole_run: bool
    """False if `steps` are only those done before a calibration stopped it, or before it failed."""


@dataclass(frozen=True)
class Need:
    required_gib: float
    """Of each GPU, headroom included."""
    evidence: str
    """"given", "measured", or what the estimate calls itself."""
    gpus: int = 1
    bf16: bool = False
    cpus: float | None = None
    ram_gib: float | None = None
    timing: Timing | None = None
    simulated: bool = False
    notes: tuple[str, ...] = ()


def from_estimate(document: Mapping[str, object]) -> Need:
    if as_count("the estimate's version", document.get("version", 1)) > VERSION:
        raise GpucalError(f"this estimate has version {document['version']}: upgrade gpucal-flow to read it")
    return Need(
        required_gib=as_number("the estimate's required_gib", document.get("required_gib"), 0.001, MAX_GIB),
        evidence=str(document.get("evidence") or "estimate")[:40],
        gpus=max(as_count("the estimate's gpus", document.get("gpus", 1)), 1),
        bf16=str(document.get("precision")).startswith("bf16"),
    )


def from_profile(recording: Recording, findings: Sequence[Finding], weaker: Need | None) -> Need:
    """A measurement overrides what is `weaker`. One that is in doubt can only raise it."""
    if recording.is_check:
        raise GpucalError("a health check says nothing of a job's needs: give the profile of a run")
    usage, advice = usage_of(recording, findings), advise(recording, findings)
    if not (usage.safe_gib and _shows_a_job(usage)):
        if weaker is None:
            raise GpucalError("this profile shows no use of GPU memory: give an estimate or --vram-gib")
        return replace(weaker, notes=("The profile shows no use of GPU memory, and was left out.",))
    estimate = None if weaker and weaker.evidence == "given" else weaker
    training = recording.training or Training()
    host = usage.host
    step_s, is_whole_run = training.mean_s, recording.state == "finished" and not recording.context.calibrated
    need = Need(
        required_gib=usage.safe_gib,
        evidence="measured",
        gpus=int((advice and advice.gpus.suggested) or 1),
        bf16=estimate.bf16 if estimate and not training.set_up.precision else usage.needs_bf16,
        cpus=advice.cpus.minimum if advice else host.cpu_cores and with_host_margin(host.cpu_cores),
        ram_gib=advice.ram_gib.minimum if advice else host.ram_gib and with_host_margin(host.ram_gib),
        timing=Timing(usage.pace, step_s, training.count, is_whole_run) if usage.pace and step_s else None,
        simulated=recording.simulated,
    )
    judged = _in_doubt(need, usage, usage.doubt, estimate) if usage.doubt else _overriding(need, estimate)
    return replace(judged, notes=(*judged.notes, *_notes(usage, advice)))


def _notes(usage: Usage, advice: Advice | None) -> Iterator[str]:
    if not usage.doubt and usage.needed_gib and (usage.peak_gib or 0) - usage.needed_gib >= CONTEXT_GIB:
        yield f"It needed {usage.needed_gib:.1f} of the {usage.peak_gib:.1f} GiB in use: the rest was PyTorch's cache."
    if advice and advice.cpus.kept_because == "gpu-may-wait":
        yield f"Hosts need {advice.cpus.minimum:g} CPUs, because the GPU may be waiting for them: see --min-cpus."
    if advice and advice.ram_gib.kept_because == "saving-unseen":
        yield "The RAM that Metaflow takes to save the artifacts was not measured: see --min-ram-gib."


def _shows_a_job(usage: Usage) -> bool:
    """A job can run out of memory between two readings, and leave no trace in them."""
    return bool(usage.working) or (usage.peak_gib or 0) >= CONTEXT_GIB or "gpu-out-of-memory" in usage.doubts


def _overriding(need: Need, weaker: Need | None) -> Need:
    if weaker is None:
        return need
    return replace(need, notes=(f"The measurement overrides the {weaker.required_gib:.1f} GiB by {weaker.evidence}.",))


def _in_doubt(need: Need, usage: Usage, doubt: Doubt, weaker: Need | None) -> Need:
    why = DOUBTS[doubt]
    if "gpu-out-of-memory" in usage.doubts:
        listed = "Only larger cards are listed" if doubt == "gpu-out-of-memory" else "No smaller card is listed"
        note = f"{listed}, because {why}. How much more it needs is not known."
        return replace(need, required_gib=max(need.required_gib, weaker.required_gib if weaker else 0), notes=(note,))
    if weaker is None:
        note = f"No smaller card is listed, because {why}. Add an estimate, or give --vram-gib."
        return replace(need, notes=(note,))
    seen_gib = 0 if "preallocated" in usage.doubts else usage.required_gib or 0
    if seen_gib > _DISPROVED * weaker.required_gib:
        note = f"No smaller card is listed: the job has already outgrown its estimate, and {why}."
        return replace(need, notes=(note,))
    return replace(
        need,
        required_gib=max(weaker.required_gib, seen_gib),
        evidence=weaker.evidence,
        gpus=max(need.gpus, weaker.gpus),
        notes=(f"The estimate stands{', raised to what was seen' * (seen_gib > weaker.required_gib)}, because {why}.",),
    )


def over_many_runs(need: Need, advice: StepRecommendation) -> Need:
    """One task's need, sized for all that the step's recent runs needed. Without a good run, that can only raise it."""
    shortages = tuple(reason.message for reason in advice.reasons if reason.id == "ran-out")
    cpus, ram_mib = (_least(advice, resource, unit) for resource, unit in (("cpus", 1), ("memory_mib", 1024)))
    is_sure = advice.runs and need.evidence == "measured"
    least_gib = 0 if need.evidence != "measured" and not shortages else advice.gpu_memory_gib or 0
    gpus = max(advice.gpus or 1, 1 if is_sure else need.gpus)
    return replace(
        need,
        required_gib=least_gib if is_sure and least_gib else max(need.required_gib, least_gib),
        gpus=gpus,
        cpus=max(need.cpus or 0, cpus) or None,
        ram_gib=max(need.ram_gib or 0, ram_mib / 1024) or None,
        timing=need.timing if gpus == need.gpus else None,
        notes=(*shortages, *need.notes),
    )


def _least(advice: StepRecommendation, resource: str, unit: int) -> float:
    """What another host must have: less than is suggested, where a cut was only not worth a change."""
    suggested, used = getattr(advice, resource), getattr(advice.used, resource)
    wanted = 0 if used is None else with_host_margin(used / unit) * unit
    is_kept = any(reason.resource in (resource, None) for reason in advice.reasons)
    is_free = suggested == getattr(advice.requested, resource) and not is_kept and wanted
    return float(min(suggested or wanted, wanted) if is_free else suggested or wanted)


def on_gpus(need: Need, gpus: int) -> Need:
    """More GPUs do not lower the bar, because we cannot know that the job shards. Fewer raise it, in case it does."""
    if gpus == need.gpus:
        return need
    notes = need.notes
    if gpus < need.gpus and need.evidence != "given":
        need = replace(need, required_gib=need.required_gib * need.gpus / gpus)
        notes += (f"It was sized on {counted(need.gpus, 'GPU')}, so all their memory must now fit on {gpus}.",)
    if need.timing:
        notes += (f"The step time was measured on {counted(need.gpus, 'GPU')}, and is not scaled to {gpus}.",)
    return replace(need, gpus=gpus, timing=None, notes=notes)
