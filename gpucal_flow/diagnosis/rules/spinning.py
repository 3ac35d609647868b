"""What one GPU's own readings say of a spin: a kernel runs all the time, and does nothing.

Public reports of GPUs that read 100% busy while they waited in NCCL:

    H100        about 100 of 700 W, against 500 to 690 W at work    NVIDIA-NeMo/Speech#9291
    V100 PCIe   40 to 47 of 250 W                                   horovod/horovod#3611
    V100 SXM2   66 of 300 W, beside an idle peer at 53 W            zai-org/GLM-130B#32
    T4          40 to 41 of 70 W                                    huggingface/accelerate#233

An NCCL kernel alone kept 15% of the SMs active in NVIDIA/nccl#1432.
"""

from dataclasses import dataclass
from statistics import median, quantiles

from gpucal_flow.model.busy import IDLE_PCT
from gpucal_flow.model.recording import Device

SPINNING_PCT = 95.0
# The most power that is taken for a spin. By the card's rating: 47 W on a T4, and 205 W on an H100.
_BASE_W, _SHARE_OF_RATING = 30.0, 0.25
# Or by its idle power, if that gives more: up to twice as much, and up to 70 W more.
_MAX_ABOVE_IDLE_W = 70.0
# A spin draws at most this share of the limit, and of the working power. Power alone must differ more.
_MAX_SHARE, _MAX_SHARE_BY_POWER_ALONE = 0.65, 0.5
# The middle half of a spin's readings lie this close. A GPU that cools draws a little less.
_FLAT = 0.12
# The most that each reads in a spin, where it is read. Either of the first two shows memory traffic.
MEMORY_KEYS = ("memory_activity_pct", "dram_activity_pct")
MAX_ACTIVITY = {"memory_activity_pct": 1.0, "dram_activity_pct": 0.0, "sm_activity_pct": 30.0}
# A CUDA context takes more. An L40S has been seen at 100% with nothing on it.
MIN_CONTEXT_MIB = 100
# Below this, idleness can be why power and memory activity fell.
_NO_DIP_PCT = 50.0
# A spin runs at full clocks. Below this share of them, throttling is why the power is low.
_CLOCK, _THROTTLED_SHARE = "sm_clock_mhz", 0.5


@dataclass(frozen=True)
class Spin:
    """A GPU's spin-waiting, as shares from 0 to 1 by the index of the bucket."""

    whole: dict[int, float]
    """Buckets that held nothing else."""
    partial: dict[int, float]
    """Buckets that held work too. These are estimates, from how far the means fell."""
    dipped: set[int]
    """Those of `partial` in which the GPU was also idle for a moment."""
    memory_is_read: bool
    has_worked: bool
    """At other times it drew far more power."""


def idle_power_w(device: Device) -> float:
    """Its median power at idle, or 0 if it was never idle."""
    busy, power = device.series["utilization_pct"], device.series["power_w"]
    idle_w = [w for pct, w in zip(busy.max, power.mean, strict=False) if w and pct is not None and pct < IDLE_PCT]
    return median(idle_w) if idle_w else 0.0


def spin_of(device: Device, idle_w: float, usual_mhz: float) -> Spin | None:
    """The device's spin, or None if it had none. It must have series of utilisation and power."""
    busy, power = device.series["utilization_pct"], device.series["power_w"]
    working_w = _working_power_w(device)
    ceiling_w = _ceiling_w(device, working_w, idle_w)
    limits = {key: limit for key, limit in MAX_ACTIVITY.items() if key in device.series}
    seen = [
        index
        for index, (pct, low_w) in enumerate(zip(busy.max, power.min, strict=False))
        if low_w and low_w <= ceiling_w and (pct or 0) >= SPINNING_PCT and _may_spin(device, index, limits)
    ]
    seen = [index for index in seen if not is_throttled(device, index, usual_mhz)]
    whole = {
        index: (busy.mean[index] or 0) / 100
        for index in seen
        if (busy.mean[index] or 0) >= SPINNING_PCT
        and (power.max[index] or 0) <= ceiling_w
        and all((at(device.series[key].mean, index) or 0) <= limit for key, limit in limits.items())
    }
    mixed = [index for index in seen if (power.max[index] or 0) > ceiling_w]
    dipped = {index for index in mixed if (busy.min[index] or 0) < _NO_DIP_PCT}
    levels_w = [power.mean[i] or 0 for i in whole] or [power.min[i] or 0 for i in mixed]
    memory_is_read = any(key in limits for key in MEMORY_KEYS)
    # The means of long buckets are flat for any steady work, so by power alone their ranges must be too.
    ranges_w = [] if memory_is_read else [column[i] or 0 for i in whole for column in (power.min, power.max)]
    if not levels_w or not _is_flat(levels_w) or not _is_flat(ranges_w):
        return None
    level_w = median(levels_w)
    has_worked = level_w <= working_w * (_MAX_SHARE if memory_is_read else _MAX_SHARE_BY_POWER_ALONE)
    partial = {index: _share(device, index, level_w) for index in mixed} if has_worked else {}
    return Spin(whole, partial, dipped, memory_is_read, has_worked)


def max_spin_power_w(device: Device) -> float:
    """The most that it can draw in a spin, from its statistics alone. 0 if its power was not read."""
    power = device.summary.get("power_w")
    return _ceiling_w(device, power.max, 0.0) if power else 0.0


def has_drawn_far_more(device: Device) -> bool:
    """Whether its latest power is low enough, beside its highest, to be a spin after work."""
    power = device.summary["power_w"]
    return (power.last or 0) <= _MAX_SHARE * power.max


def is_throttled(device: Device, index: int, usual_mhz: float) -> bool:
    """Whether its clock was low in that bucket. Clocks also fall at idle, so if it idled only the highest counts."""
    if (clock := device.series.get(_CLOCK)) is None:
        return False
    was_busy = (at(device.series["utilization_pct"].min, index) or 0) >= SPINNING_PCT
    mhz = at(clock.min if was_busy else clock.max, index)
    return mhz is not None and mhz < _THROTTLED_SHARE * usual_mhz


def usual_clock_mhz(device: Device) -> float:
    """The 95th percentile of its SM clock, or 0 if that was not read."""
    return device.summary[_CLOCK].p95 if _CLOCK in device.summary else 0.0


def at(column: list[float | None], index: int) -> float | None:
    """The value at `index`, or None: a series ends with its last reading, so one can be shorter than another."""
    return column[index] if index < len(column) else None


def _working_power_w(device: Device) -> float:
    """The highest power that it sustained. A hang can fill more than 95% of a run, and a single peak is no work."""
    highest_w = sorted(filter(None, device.series["power_w"].mean))[-3:]
    return max([device.summary["power_w"].p95, *highest_w[:1]])


def _ceiling_w(device: Device, working_w: float, idle_w: float) -> float:
    limit_w = device.summary["power_limit_w"].max if "power_limit_w" in device.summary else None
    rating_w = device.condition.default_power_limit_w or limit_w or working_w
    ceiling_w = max(_BASE_W + _SHARE_OF_RATING * rating_w, idle_w + min(idle_w, _MAX_ABOVE_IDLE_W))
    return min(ceiling_w, _MAX_SHARE * limit_w) if limit_w else ceiling_w


def _may_spin(device: Device, index: int, limits: dict[str, float]) -> bool:
    used = device.series.get("memory_used_mib")
    used_mib = at(used.max, index) if used else None
    if used_mib is not None and used_mib < MIN_CONTEXT_MIB:
        return False
    return all((low := at(device.series[key].min, index)) is not None and low <= limit for key, limit in limits.items())


def _is_flat(levels_w: list[float]) -> bool:
    if len(levels_w) < 2:
        return True
    low_w, middle_w, high_w = quantiles(levels_w, method="inclusive")
    return high_w - low_w <= _FLAT * middle_w


def _share(device: Device, index: int, level_w: float) -> float:
    """The share of a bucket spent spinning, by how far its means fell towards a spin's. The lowest estimate counts."""
    is_mostly_work = level_w <= _MAX_SHARE * device.summary["power_w"].p50

    def fall(key: str, floor: float) -> float:
        series = device.series[key]
        usual = device.summary[key].p50 if is_mostly_work else device.summary[key].p95
        usual = min(usual, at(series.max, index) or 0)
        return max(usual - (at(series.mean, index) or 0), 0) / (usual - floor) if usual > floor else 0.0

    floors = {"power_w": level_w, **{key: 0.0 for key in MEMORY_KEYS if key in device.series}}
    return max(min(1.0, *(fall(key, floor) for key, floor in floors.items())) - fall("utilization_pct", 0), 0)
