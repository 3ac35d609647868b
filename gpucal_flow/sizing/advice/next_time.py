"""The Recommendation that a profile stores: the advised amounts, their reasons, and both in words."""

from collections.abc import Callable, Sequence

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recommendation import CheaperGpu, Reason, Recommendation, Resources
from gpucal_flow.model.recording import Context, Recording
from gpucal_flow.sizing.advice.recommendation import Advice, Amount, Cheaper, KeepReason, advise
from gpucal_flow.sizing.advice.requests import request_to_paste
from gpucal_flow.sizing.advice.terms import in_words, platform_of
from gpucal_flow.sizing.advice.usage import DOUBTS, ending_doubts
from gpucal_flow.util.amounts import figure, hourly
from gpucal_flow.util.wording import unit_of_work

_KEPT: dict[KeepReason, str] = {
    "gpu-may-wait": "Do not cut its CPUs: the GPU may be waiting for them.",
    "saving-unseen": "Do not cut its RAM: saving the artifacts can take far more, and was not measured.",
    "loader-may-grow": "Do not cut its RAM: the change to the loader will take more.",
    "killed": "Do not cut its RAM: a recent run was killed, perhaps for lack of it.",
}


def recommend(recording: Recording, findings: Sequence[Finding]) -> Recommendation | None:
    """None for a health check, and for a task that held no GPU."""
    advice = advise(recording, findings)
    if advice is None:
        return None
    return as_recommendation(advice, _cheaper_gpu(advice.cheaper) if advice.cheaper else None, recording)


def as_recommendation(advice: Advice, cheaper: CheaperGpu | None, recording: Recording) -> Recommendation:
    """The advice as it is stored, in the terms of where `recording` ran."""
    kept = {"cpus": advice.cpus.kept_because, "memory_mib": advice.ram_gib.kept_because}
    return Recommendation(
        **vars(_resources(advice, lambda amount: amount.suggested)),
        requested=_resources(advice, lambda amount: amount.requested),
        used=_resources(advice, lambda amount: amount.used),
        cheaper_gpu=cheaper,
        reasons=[
            *(Reason(doubt, f"{DOUBTS[doubt][0].upper()}{DOUBTS[doubt][1:]}.") for doubt in advice.doubts),
            *(Reason(why, _KEPT[why], resource) for resource, why in kept.items() if why and why in _KEPT),
        ],
        message=_words(advice, cheaper, recording.context),
        code=request_to_paste(advice, recording),
    )


def fits_ending(recommendation: Recommendation, recording: Recording) -> bool:
    """Whether it was made for a run that ended as this one did. A killed task's last snapshot was not."""
    doubts = {reason.id for reason in recommendation.reasons}
    return all((doubt in doubts) == holds for doubt, holds in ending_doubts(recording).items())


def _resources(advice: Advice, pick: Callable[[Amount], float | None]) -> Resources:
    gpus, ram_gib, shm_gib = pick(advice.gpus), pick(advice.ram_gib), pick(advice.shm_gib)
    return Resources(
        gpus=None if gpus is None else int(gpus),
        gpu_memory_gib=pick(advice.gpu_memory_gib),
        cpus=pick(advice.cpus),
        memory_mib=None if ram_gib is None else round(ram_gib * 1024),
        shm_mib=None if shm_gib is None else round(shm_gib * 1024),
    )


def _cheaper_gpu(cheaper: Cheaper) -> CheaperGpu:
    offer, now = cheaper.offer, cheaper.now_usd_per_hour
    return CheaperGpu(
        gpu=offer.gpu.name,
        provider=offer.provider,
        instance=offer.instance,
        label=offer.label,
        priced_on=offer.priced_on.isoformat() if offer.priced_on else None,
        usd_per_hour=offer.usd_per_hour,
        current_usd_per_hour=now,
        saving_usd_per_hour=now - offer.usd_per_hour,
        saving_share=1 - offer.usd_per_hour / now,
        break_even_slowdown=now / offer.usd_per_hour,
        min_slowdown=cheaper.slowdown.low,
        max_slowdown=cheaper.slowdown.high,
    )


def _words(advice: Advice, cheaper: CheaperGpu | None, context: Context) -> str:
    changes = _changes(advice)
    if not advice.gpus.suggested:
        sentences = [f"This {unit_of_work(context)} never used a GPU: run it without one, or move the work onto it."]
    elif advice.doubt:
        # A finding above may say what to ask for if a running task stays as it is.
        unchanged = "Too early to say" if advice.doubt == "running" else "Ask for no less than it had"
        request = f"Ask for {_listed(changes)}, and for no less of anything else" if changes else unchanged
        sentences = [f"{request}: {DOUBTS[advice.doubt]}."]
    else:
        sentences = _sound_advice(advice, cheaper, changes, context)
    if (context.task_count or 1) > 1 and (changes or cheaper or not advice.gpus.suggested):
        sentences.append(f"All {context.task_count:,} tasks share this request, so go by the one that needs the most.")
    return " ".join(sentences)


def _sound_advice(advice: Advice, cheaper: CheaperGpu | None, changes: list[str], context: Context) -> list[str]:
    kept = [_KEPT[why] for amount in (advice.cpus, advice.ram_gib) if (why := amount.kept_because) and why in _KEPT]
    # A log, or a command outside a scheduler, has no request that we know of.
    is_all_judged = (platform_of(context) or context.requested_gpus) and not kept
    unchanged = "The request matches what was used" if is_all_judged else "Ask for as many GPUs as it had"
    request = f"Ask for {_listed(changes)}" if changes else unchanged
    return [f"{request}; {_saving(cheaper)}." if cheaper else f"{request}.", *kept]


def _changes(advice: Advice) -> list[str]:
    changes = [
        in_words(name, one.suggested) for name, one in advice.amounts.items() if one.is_changed and one.suggested
    ]
    memory = advice.gpu_memory_gib
    if memory.requested and memory.suggested and memory.suggested > memory.requested:
        changes.insert(0, f"a card with more than {figure(memory.requested)} GiB")
    return changes


def _saving(cheaper: CheaperGpu) -> str:
    return (
        f"as it is, it would fit on the {cheaper.gpu}, which saves about {hourly(cheaper.saving_usd_per_hour)} "
        f"an hour ({cheaper.saving_share:.0%}) and breaks even if the run takes {cheaper.break_even_slowdown:.1f} "
        f"times as long (we estimate {cheaper.min_slowdown:.1f} to {cheaper.max_slowdown:.1f} times)"
    )


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
