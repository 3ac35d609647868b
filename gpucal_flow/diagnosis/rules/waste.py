"""What a run cost, how much of that was idle, and how much of the GPUs' arithmetic it used."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpucal_flow.model.busy import useful_pct, waiting_pct
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.totals import Totals
from gpucal_flow.sizing.prices.cost import card_of, held_devices, hourly_price


def waste_of(recording: Recording) -> Totals | None:
    """The totals of GPU time and money alone. None unless some GPU is known to be the task's."""
    held, price = held_devices(recording), hourly_price(recording)
    if not (held_s := sum(map(recording.held_s, held))):
        return None
    idle_s = _idle_gpu_s(held, recording)
    waiting_s = sum(waiting_pct(device) / 100 * _read_s(device, recording) for device in held)
    usd = price.usd_per_hour * held_s / len(held) / 3600 if price else None
    return Totals(
        held_gpu_s=held_s,
        idle_gpu_s=idle_s,
        waiting_gpu_s=None if idle_s is None else waiting_s,
        usd=usd,
        idle_usd=None if usd is None or idle_s is None else usd * idle_s / held_s,
        price_source=price.source if price else None,
        price_is_estimate=bool(price and price.is_estimate),
    )


def max_lost_gpu_s(recording: Recording) -> float:
    """The most GPU time that any finding can lose. Without a GPU, each training process counts as one."""
    processes = len(recording.training.ranks) if recording.training else 0
    gpus = len(held_devices(recording) or task_devices(recording))
    return (gpus or processes or 1) * recording.duration_s


def at_most_idle_s(lost_gpu_s: float, recording: Recording) -> float:
    """A pause cannot have cost more than the GPUs were idle, where that was read."""
    idle_s = _idle_gpu_s(held_devices(recording) or task_devices(recording), recording)
    return round(lost_gpu_s if idle_s is None else min(lost_gpu_s, idle_s), 3)


def _idle_gpu_s(devices: Sequence[Device], recording: Recording) -> float | None:
    read = [(device, pct) for device in devices if (pct := useful_pct([device])) is not None]
    return sum((1 - pct / 100) * _read_s(device, recording) for device, pct in read) if read else None


def _read_s(device: Device, recording: Recording) -> float:
    busy = device.summary.get("utilization_pct")
    return min(busy.covered_s or recording.duration_s, recording.duration_s) if busy else 0.0


@dataclass(frozen=True)
class Mfu:
    share: float
    precision: str
    is_estimate: bool
    """The FLOPs were worked out from the model's size, not given."""


def mfu_of(recording: Recording) -> Mfu | None:
    """Model FLOPs a second, against the datasheet's dense peak for the precision in use."""
    training, given = recording.training, recording.context.flops_per_step
    devices = held_devices(recording) or task_devices(recording)
    if not training or not training.mean_s or not devices or training.set_up.device not in ("cuda", None):
        return None
    set_up = training.set_up
    precision = (set_up.precision or "bf16").removesuffix("-mixed")
    precision = "tf32" if precision == "fp32" and set_up.tf32 else precision
    peaks = [getattr(card_of(device), f"{precision}_tflops", None) for device in devices]
    if not (flops := given or training.flops_per_step) or not all(peaks):
        return None
    # A given figure is for the whole job, of which this node may hold a part.
    nodes = max((set_up.world_size or 1) / max(len(training.ranks), 1), 1) if given else 1
    return Mfu(flops / training.mean_s / (nodes * sum(filter(None, peaks)) * 1e12), precision, not given)
