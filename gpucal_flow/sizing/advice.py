"""What a task should ask for next time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Recording
from gpucal_flow.sizing import headroom
from gpucal_flow.sizing.cost import held_devices, list_offer
from gpucal_flow.sizing.offers import Offer, shipped_offers
from gpucal_flow.sizing.scaling import Span, slowdown
from gpucal_flow.sizing.usage import Doubt, Usage, usage_of

# Over what the host's readings show, which come once a second and miss spikes.
_HOST_MARGIN = 1.25
# A request is left alone unless it could be cut to this share, and a GPU unless another saves as much.
_WORTH_A_CHANGE = 0.8
# A job on one of these could as well be on another. A marketplace is a different decision.
_LARGE_CLOUDS = ("aws", "gcp", "azure")


@dataclass(frozen=True)
class Amount:
    requested: float | None
    used: float | None
    suggested: float | None


@dataclass(frozen=True)
class Cheaper:
    offer: Offer
    now_usd_per_hour: float
    """At list prices too, so that like is compared with like."""
    slowdown: Span


@dataclass(frozen=True)
class Advice:
    gpus: Amount
    gpu_memory_gib: Amount
    """Of each GPU. What is requested is the card that the task was given."""
    cpus: Amount
    ram_gib: Amount
    doubt: Doubt | None
    cheaper: Cheaper | None


def advise(recording: Recording, findings: Sequence[Finding]) -> Advice | None:
    """None for a health check, and for a task that held no GPU."""
    held = len(held_devices(recording))
    usage = usage_of(recording, findings)
    if recording.criteria.level or not (held or usage.working):
        return None
    context = recording.context
    requested = context.requested_gpus or held or None
    # On a shared worker we may be counting a neighbour's GPUs.
    used = min(len(usage.working), held or len(usage.working))
    gpus = Amount(requested, used, max(used, requested or 0) if usage.doubt else used)
    # A starved GPU is cured with more loader workers, so their CPUs must not be taken away first.
    keeps_cpus = bool(usage.doubt) or any(finding.id == "input-bound" for finding in findings)
    cpus = _host_amount(context.requested_cpus, usage.cpu_cores, keeps_cpus)
    ram_gib = _ram(recording, usage)
    return Advice(
        gpus=gpus,
        gpu_memory_gib=Amount(usage.card_gib, usage.peak_gib, usage.safe_gib if gpus.suggested else None),
        cpus=cpus,
        ram_gib=ram_gib,
        doubt=usage.doubt,
        cheaper=None if usage.doubt else _cheaper(usage, used, cpus.suggested or 0, ram_gib.suggested or 0),
    )


def with_host_margin(used: float) -> int:
    return max(math.ceil(used * _HOST_MARGIN), 1)


def _host_amount(requested: float | None, used: float | None, keep: bool) -> Amount:
    if used is None or (keep and requested is None):
        return Amount(requested, used, requested)
    wanted = with_host_margin(used)
    if requested and used * _HOST_MARGIN <= requested and (keep or wanted > _WORTH_A_CHANGE * requested):
        return Amount(requested, used, requested)
    return Amount(requested, used, wanted)


def _ram(recording: Recording, usage: Usage) -> Amount:
    requested_mib = recording.context.requested_memory_mib
    requested = requested_mib / 1024 if requested_mib else None
    if usage.doubt == "host-out-of-memory":  # how much more it wanted is not known
        had = max(requested or (recording.host.memory_limit_mib or 0) / 1024, usage.ram_gib or 0)
        return Amount(requested, usage.ram_gib, math.ceil(2 * had) or None)
    return _host_amount(requested, usage.ram_gib, bool(usage.doubt))


def _cheaper(usage: Usage, gpus: int, cpus: float, ram_gib: float) -> Cheaper | None:
    """Another card for the GPUs that worked, unless it would likely be so slow that the run costs more."""
    pace, required_gib = usage.pace, usage.required_gib
    if not (pace and required_gib and (now := list_offer(pace.gpu, gpus))):
        return None
    now_usd = now.usd_per_hour / now.gpu_count * gpus
    providers = _LARGE_CLOUDS if now.provider in _LARGE_CLOUDS else (now.provider,)
    options = [
        Cheaper(offer, now_usd, span)
        for offer in shipped_offers()
        if offer.provider in providers and not offer.spot and offer.gpu != pace.gpu
        if offer.gpu_count >= gpus and offer.usd_per_hour <= _WORTH_A_CHANGE * now_usd
        if headroom.fit(required_gib, offer.gpu.memory_mib) != "does not fit"
        if offer.gpu.vendor == pace.gpu.vendor and (offer.gpu.has_bf16 or not usage.needs_bf16)
        if (offer.cpus or cpus) >= cpus and (offer.ram_gib or ram_gib) >= ram_gib
        if (span := slowdown(pace, offer.gpu)) and span.likely * offer.usd_per_hour < now_usd
    ]
    return min(options, key=lambda c: (c.offer.provider != now.provider, c.offer.usd_per_hour), default=None)
