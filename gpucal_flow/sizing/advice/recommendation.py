"""Works out each amount that a task should ask for next time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Recording
from gpucal_flow.sizing.advice.scaling import Span, slowdown
from gpucal_flow.sizing.advice.terms import Resource, requested_shm_gib
from gpucal_flow.sizing.advice.usage import Doubt, Usage, usage_of
from gpucal_flow.sizing.memory import headroom
from gpucal_flow.sizing.prices.cost import held_devices, list_offer
from gpucal_flow.sizing.prices.offers import Offer, shipped_offers

KeepReason = Literal["doubt", "gpu-may-wait", "saving-unseen", "loader-may-grow", "killed"]

# Over what the host's readings show, for a larger input or a spike that they missed.
_HOST_MARGIN = 1.25
# A request is left alone unless it could be cut to this share, and a GPU unless another saves as much.
WORTH_A_CHANGE = 0.8
# A job on one of these could as well be on another. A marketplace is a different decision.
_LARGE_CLOUDS = ("aws", "gcp", "azure")
# Containers begin with 64 MiB, and twice that would be full again at once.
_MIN_SHM_GIB = 2


@dataclass(frozen=True)
class Amount:
    requested: float | None
    used: float | None
    suggested: float | None
    """None if the run cannot tell."""
    minimum: float | None = None
    """What another host must have. It is less than `suggested` when a cut is not worth a change."""
    kept_because: KeepReason | None = None
    """Why a request that could be cut, going by its use alone, is not."""

    @property
    def is_changed(self) -> bool:
        return self.suggested is not None and self.suggested != self.requested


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
    shm_gib: Amount
    """Judged only after it was full."""
    doubts: list[Doubt]
    cheaper: Cheaper | None

    @property
    def doubt(self) -> Doubt | None:
        return self.doubts[0] if self.doubts else None

    @property
    def amounts(self) -> dict[Resource, Amount]:
        """Those that a request can name."""
        return {"gpus": self.gpus, "cpus": self.cpus, "ram_gib": self.ram_gib, "shm_gib": self.shm_gib}


def advise(recording: Recording, findings: Sequence[Finding]) -> Advice | None:
    """None for a health check, and for a task that held no GPU."""
    held = len(held_devices(recording))
    usage = usage_of(recording, findings)
    if recording.is_check or not (held or usage.working):
        return None
    requested = recording.context.requested_gpus or held or None
    gpus = Amount(requested, usage.gpus, usage.gpus if usage.is_gpu_count_sure else max(usage.gpus, requested or 0))
    cpus, shm_gib = _cpus(recording, usage), _shm(recording, usage)
    ram_gib = _ram(recording, usage, shm_gib)
    return Advice(
        gpus=gpus,
        gpu_memory_gib=Amount(usage.card_gib, usage.needed_gib, usage.safe_gib if gpus.suggested else None),
        cpus=cpus,
        ram_gib=ram_gib,
        shm_gib=shm_gib,
        doubts=usage.doubts,
        cheaper=None if usage.doubt else _cheaper(usage, usage.gpus, cpus.minimum or 0, ram_gib.minimum or 0),
    )


def with_host_margin(used: float) -> int:
    return max(math.ceil(used * _HOST_MARGIN), 1)


def _host_amount(requested: float | None, used: float | None, keep: KeepReason | None, floor: float = 0) -> Amount:
    """`floor` limits a cut, and never raises a request."""
    if used is None:
        return Amount(requested, used, requested, requested)
    wanted = max(with_host_margin(used), min(floor, requested or floor))
    if requested is None:
        return Amount(None, used, None if keep else wanted, wanted, keep)
    if used * _HOST_MARGIN > requested:
        return Amount(requested, used, wanted, wanted)
    if wanted > WORTH_A_CHANGE * requested:
        return Amount(requested, used, requested, requested if keep else min(wanted, requested))
    return Amount(requested, used, requested, requested, keep) if keep else Amount(requested, used, wanted, wanted)


def _cpus(recording: Recording, usage: Usage) -> Amount:
    requested, host, autosize = recording.context.requested_cpus, usage.host, recording.context.autosize
    written = (autosize and autosize.written_cpus) or 0
    # Its use of the CPUs that autosize left does not show how many it wanted.
    if host.may_starve_gpu and not usage.doubt and written > max(requested or 0, host.advised_cpus):
        return Amount(requested, host.cpu_cores, written, written, "gpu-may-wait")
    if host.advised_cpus > (requested or 0):
        wanted = max(host.advised_cpus, with_host_margin(host.cpu_cores or 0))
        return Amount(requested, host.cpu_cores, wanted, wanted)
    if "failed" in usage.doubts:  # a lack of CPUs ends no job, and more of them would distract from what did
        return Amount(requested, host.cpu_cores, requested, requested or with_host_margin(host.cpu_cores or 0))
    keep: KeepReason | None = "doubt" if usage.doubt else "gpu-may-wait" if host.may_starve_gpu else None
    return _host_amount(requested, host.cpu_cores, keep, host.loader_cpus)


def _ram(recording: Recording, usage: Usage, shm_gib: Amount) -> Amount:
    requested_mib, used = recording.context.requested_memory_mib, usage.host.ram_gib
    requested = requested_mib / 1024 if requested_mib else None
    if "host-out-of-memory" in usage.doubts:  # how much more it wanted is not known
        is_limited = not requested or "cgroup_memory_mib" in recording.host.summary
        had = max(requested or 0, (recording.host.memory_limit_mib or 0) / 1024 if is_limited else 0, used or 0)
        autosize = recording.context.autosize
        wanted = max(math.ceil(2 * had), ((autosize and autosize.written_memory_mib) or 0) / 1024) or None
        return Amount(requested, used, wanted, wanted)
    reasons: dict[KeepReason, object] = {
        "doubt": usage.doubt,
        "saving-unseen": recording.misses_saving,
        "loader-may-grow": usage.host.loader_may_grow,
    }
    keep = next((reason for reason, holds in reasons.items() if holds), None)
    # A container's /dev/shm comes out of its RAM.
    if used is not None and shm_gib.suggested:
        return replace(_host_amount(requested, used + shm_gib.suggested, keep), used=used)
    shm_request_gib = requested_shm_gib(recording.context)
    return _host_amount(requested, used, keep, math.ceil(shm_request_gib + (used or 0)) if shm_request_gib else 0)


def _shm(recording: Recording, usage: Usage) -> Amount:
    if "shared-memory" not in usage.doubts:
        return Amount(None, None, None)
    had_mib, used = recording.host.shm_total_mib, recording.host.summary.get("shm_used_mib")
    had_gib = had_mib / 1024 if had_mib else None
    return Amount(had_gib, used.max / 1024 if used else None, max(math.ceil(2 * (had_gib or 0)), _MIN_SHM_GIB))


def _cheaper(usage: Usage, gpus: int, cpus: float, ram_gib: float) -> Cheaper | None:
    """Another card for the GPUs that worked, unless it would likely be so slow that the run costs more."""
    pace, required_gib = usage.pace, usage.required_gib
    if usage.ran_short or not (pace and required_gib and (now := list_offer(pace.gpu, gpus))):
        return None
    now_usd = now.usd_per_hour / now.gpu_count * gpus
    providers = _LARGE_CLOUDS if now.provider in _LARGE_CLOUDS else (now.provider,)
    options = [
        Cheaper(offer, now_usd, span)
        for offer in shipped_offers()
        if offer.provider in providers and not offer.spot and offer.gpu != pace.gpu
        if offer.gpu_count >= gpus and offer.usd_per_hour <= WORTH_A_CHANGE * now_usd
        if headroom.fit(required_gib, offer.gpu.memory_mib) != "does not fit"
        if offer.gpu.vendor == pace.gpu.vendor and (offer.gpu.has_bf16 or not usage.needs_bf16)
        if (offer.cpus or cpus) >= cpus and (offer.ram_gib or ram_gib) >= ram_gib
        if (span := slowdown(pace, offer.gpu)) and span.likely * offer.usd_per_hour < now_usd
    ]
    return min(options, key=lambda c: (c.offer.provider != now.provider, c.offer.usd_per_hour), default=None)
