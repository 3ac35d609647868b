"""What a run cost, how much of that was idle, and how much of the GPUs' arithmetic it used."""

from dataclasses import dataclass

from gpucal_flow.record.model import Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.sizing.cost import card_of, held_devices, hourly_price


@dataclass(frozen=True)
class Waste:
    held_gpu_s: float
    idle_gpu_s: float
    """Time without a reading is not counted as idle."""
    usd: float | None
    idle_usd: float | None
    price_source: str | None


def waste_of(recording: Recording) -> Waste | None:
    """None unless some GPU is known to be the task's and its utilisation was read."""
    held = held_devices(recording)
    busy = [device.summary["utilization_pct"] for device in held if "utilization_pct" in device.summary]
    if not busy or not recording.duration_s:
        return None
    held_s = len(held) * recording.duration_s
    idle_s = sum((1 - one.mean / 100) * min(one.covered_s or held_s, recording.duration_s) for one in busy)
    if (price := hourly_price(recording)) is None:
        return Waste(held_s, idle_s, None, None, None)
    usd = price.usd_per_hour * recording.duration_s / 3600
    return Waste(held_s, idle_s, usd, usd * idle_s / held_s, price.source)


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
