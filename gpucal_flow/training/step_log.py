"""The times of any number of steps, in constant memory."""

import itertools
import math
from collections import defaultdict, deque
from statistics import median

from gpucal_flow.record.training import Stalls

# These compile, tune kernels and fill the allocator.
WARM_UP_STEPS = 3
_LEVELS_PER_E = 50  # so a percentile is within 2%
# A stall is this many times the usual step, and long enough to be no accident of scheduling.
_STALL_TIMES, _STALL_S = 4.0, 0.1
_STEPS_TO_KNOW_THE_USUAL = 5
_EVEN_SPACING = 0.25


class Means:
    """The mean time of each phase."""

    def __init__(self) -> None:
        self.count = 0
        self._totals_s: dict[str, float] = {}

    def add(self, phases_s: dict[str, float]) -> None:
        self.count += 1
        totals_s = self._totals_s
        for phase, seconds in phases_s.items():
            totals_s[phase] = totals_s.get(phase, 0.0) + seconds

    def seconds(self) -> dict[str, float]:
        return {phase: round(total_s / self.count, 6) for phase, total_s in self._totals_s.items()}


class StepLog:
    def __init__(self) -> None:
        self.phases = Means()
        self.total_s = 0.0
        self.longest_s = 0.0
        self._levels: dict[int, list[float]] = {}
        self._stall_above_s = math.inf
        self._usual_s = 0.0
        self._next_review = _STEPS_TO_KNOW_THE_USUAL
        self._stalls = 0
        self._stalled_s: defaultdict[str, float] = defaultdict(float)
        self._stalled_at: deque[int] = deque(maxlen=32)

    def add(self, step_s: float, phases_s: dict[str, float], pause: str | None) -> None:
        """`pause` names what filled this step, if that is known better than by its phases."""
        self.phases.add(phases_s)
        self.total_s += step_s
        if step_s > self.longest_s:
            self.longest_s = step_s
        level = int(math.log(step_s + 1e-9) * _LEVELS_PER_E)
        if entry := self._levels.get(level):
            entry[0] += 1
            entry[1] += step_s
        else:
            self._levels[level] = [1, step_s]
        count = self.phases.count
        if step_s > self._stall_above_s:
            self._stalls += 1
            self._stalled_at.append(count)
            self._stalled_s[pause or max(phases_s, key=phases_s.__getitem__)] += step_s - self._usual_s
        if count >= self._next_review:
            self._next_review = count + min(count, 256)
            self._usual_s = self.percentile_s(0.5)
            self._stall_above_s = max(_STALL_TIMES * self._usual_s, self._usual_s + _STALL_S)

    def percentile_s(self, share: float) -> float:
        wanted = share * self.phases.count
        for _, (count, total_s) in sorted(self._levels.items()):
            wanted -= count
            if wanted <= 0:
                return total_s / count
        return self.longest_s

    def stalls(self) -> Stalls | None:
        if not self._stalls:
            return None
        distances = [b - a for a, b in itertools.pairwise(self._stalled_at)]
        usual = median(distances) if len(distances) > 1 else 0
        is_even = 2 * sum(abs(distance - usual) <= _EVEN_SPACING * usual for distance in distances) > len(distances)
        phase = max(self._stalled_s, key=self._stalled_s.__getitem__)
        return Stalls(self._stalls, round(sum(self._stalled_s.values()), 3), round(usual) if is_even else None, phase)
