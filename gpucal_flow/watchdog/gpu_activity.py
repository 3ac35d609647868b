"""When each GPU last worked, spun or idled. It is kept from the readings, since a long run's series are too coarse."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucal_flow.diagnosis.rules import spinning
from gpucal_flow.model.ownership import owned_devices, task_devices
from gpucal_flow.model.reading import HOST, Reading
from gpucal_flow.model.recording import Recording

# Half of what a finding calls idle, because this can end the work.
MIN_BUSY_PCT = 5.0
# Beyond three intervals, readings this far apart have a gap between them.
_LATE_S = 3.0


class GpuState(NamedTuple):
    work_s: float
    """When any of the task's GPUs last did more than spin."""
    spin_s: float
    """When any last read as in a collective's wait. Light work can read so too."""
    is_clearly_a_spin: bool
    is_unknown: bool
    """There may be a GPU whose utilisation is not being read."""
    resumed_s: float
    """When any last went from idle to work."""


@dataclass
class _Times:
    read_s: float = -math.inf
    idle_since_s: float | None = None
    work_s: float = -math.inf
    resumed_s: float = -math.inf
    pegged_s: dict[int, float] = field(default_factory=dict)
    """By whole watts, when it last read fully busy with no memory traffic."""


class GpuActivity:
    """The monitor's thread adds readings, and another may ask."""

    def __init__(self, interval_s: float) -> None:
        self._gap_s = 3 * interval_s + _LATE_S
        self._gpus: dict[str, _Times] = {}

    def add(self, reading: Reading) -> None:
        if reading.subject == HOST:
            return
        gpu, t_s = self._gpus.get(reading.subject) or self._gpus.setdefault(reading.subject, _Times()), reading.t_s
        if (busy := _mean_and_high(reading, "utilization_pct")) is None:
            gpu.idle_since_s = None if "utilization_pct" in reading.gaps else gpu.idle_since_s
            return
        if busy[1] < MIN_BUSY_PCT:
            is_unbroken = gpu.idle_since_s is not None and t_s - gpu.read_s <= self._gap_s
            gpu.idle_since_s = gpu.idle_since_s if is_unbroken else t_s
        elif busy[0] >= spinning.SPINNING_PCT and (power_w := _power_if_it_may_spin(reading)) is not None:
            gpu.idle_since_s, gpu.pegged_s[power_w] = None, t_s
        else:
            gpu.resumed_s = gpu.resumed_s if gpu.idle_since_s is None else t_s
            gpu.idle_since_s, gpu.work_s = None, t_s
        gpu.read_s = t_s

    def state(self, recording: Recording) -> GpuState:
        """What the latest reading shows is taken to go on, for as long as that reading is fresh."""
        now_s, work_s, resumed_s, spins = recording.duration_s, -math.inf, -math.inf, []
        is_unknown = recording.driver.state in ("starting", "error")
        for device in task_devices(recording):
            gpu, ceiling_w = self._gpus.get(device.uuid, _Times()), spinning.max_spin_power_w(device)
            is_fresh = now_s - gpu.read_s <= self._gap_s
            is_unknown |= not is_fresh
            resumed_s = max(resumed_s, gpu.resumed_s)
            for power_w, read_s in [(math.inf, gpu.work_s), *gpu.pegged_s.copy().items()]:
                t_s = now_s if is_fresh and read_s == gpu.read_s else read_s
                if power_w > ceiling_w:
                    work_s = max(work_s, t_s)
                else:
                    spins.append((t_s, device))
        spinners = [device for t_s, device in spins if t_s == now_s]
        is_clear = all(device.summary.keys() & spinning.MEMORY_KEYS for device in spinners) and (
            len(spinners) > 1 or any(map(spinning.has_drawn_far_more, spinners))
        )
        return GpuState(work_s, max((t_s for t_s, _ in spins), default=-math.inf), is_clear, is_unknown, resumed_s)

    def idle_s(self, recording: Recording) -> float:
        """For how long every GPU that is known to be the task's has been read as idle, without a gap."""
        gpus = [self._gpus.get(device.uuid, _Times()) for device in owned_devices(recording)]
        since_s = [t_s for gpu in gpus if (t_s := gpu.idle_since_s) is not None]
        until_s = min((gpu.read_s for gpu in gpus), default=-math.inf)
        is_known = len(since_s) == len(gpus) and recording.duration_s - until_s <= self._gap_s
        return max(until_s - max(since_s), 0.0) if is_known else 0.0


def _mean_and_high(reading: Reading, key: str) -> tuple[float, float] | None:
    value = reading.values.get(key)
    if value is None:
        return None
    mean, high = (value, value) if isinstance(value, (int, float)) else (value[0], value[2])
    return (mean, high) if 0 <= mean <= high <= (100 if key.endswith("_pct") else 1e4) else None


def _power_if_it_may_spin(reading: Reading) -> int | None:
    for key, limit in spinning.MAX_ACTIVITY.items():
        if (active := _mean_and_high(reading, key)) and active[0] > limit:
            return None
    power = _mean_and_high(reading, "power_w")
    return round(power[0]) if power else None
