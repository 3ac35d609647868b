"""The idle time that has been charged to each line, in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.workload.activities import READ_BACK
from gpucal_flow.workload.blame import ALL_IDLE, Window, charges
from gpucal_flow.workload.frames import file_name
from gpucal_flow.workload.source_text import source_text

MAX_LINES, MAX_STORED_LINES, MAX_SPANS, MAX_WAYS = 128, 10, 24, 8
# Windows are judged together, until they have this many samples or are this many.
_POOL_SAMPLES, _POOL_WINDOWS = 400, 120
# The driver's windows and the samples are out of step by about this much at each edge.
_MIN_IDLE_S, _MIN_SHARE_OF_WORST = 0.3, 0.01
_JOINED_WITHIN_S = 1.0
_MAX_RECOVERY = 0.3

_Place = tuple[str, int]
_Way = tuple[str, str, str | None, str | None, str | None]
"""A function, a kind, a call, and who waited for what."""


@dataclass
class _Charge:
    ways: dict[_Way, float] = field(default_factory=dict)
    spans_s: list[list[float]] = field(default_factory=list)
    idle_s: float = 0.0


class IdleAccount:
    """Of some GPUs that idle together. Its seconds are the wall clock's."""

    def __init__(self) -> None:
        self._charges: dict[_Place, _Charge] = {}
        self._pool: list[Window] = []
        self._missed_s = 0.0
        self.idle_share = 1.0
        """Of the last window."""

    def add(self, window: Window, max_missed_s: float) -> None:
        """Idle time that was not sampled goes, up to `max_missed_s`, to the next samples if the GPU idles there too."""
        sampled_s = window.sampled_s
        # If the GPU has got much busier, the pause is over, and what runs now did not cause it.
        missed_s = self._missed_s if window.idle_share > self.idle_share - _MAX_RECOVERY else 0.0
        missed_s += window.idle_share * max(window.end_s - window.start_s - sampled_s, 0)
        self.idle_share = window.idle_share
        if 2 * sampled_s < window.end_s - window.start_s and not any(activity.line for activity in window.seconds):
            self._missed_s = min(missed_s, max_missed_s) if window.idle_share > 1 - ALL_IDLE else 0.0
            return
        self._missed_s = 0.0
        self._pool.append(window._replace(missed_idle_s=min(missed_s, max_missed_s)))
        if len(self._pool) >= _POOL_WINDOWS or sum(one.samples for one in self._pool) >= _POOL_SAMPLES:
            self.settle()

    def settle(self) -> None:
        for window, activity, seconds in charges(self._pool):
            if line := activity.line:
                charge = self._charges.setdefault((line.path, line.line), _Charge())
                kind = activity.kind
                if kind == READ_BACK:  # making Python's objects takes `tolist` far longer than any copy
                    kind = "cpu" if (line.call or "").endswith("tolist") else "copy"
                way = (line.function, kind, line.call, activity.waited_at, activity.waited_for)
                charge.ways[way] = charge.ways.get(way, 0) + seconds
                charge.idle_s += seconds
                charge.spans_s = _joined([*charge.spans_s, [window.start_s, window.end_s]])
                if len(charge.ways) > 2 * MAX_WAYS:
                    charge.ways = dict(Counter(charge.ways).most_common(MAX_WAYS))
        self._pool = []
        if len(self._charges) > 2 * MAX_LINES:
            self._charges = dict(heapq.nlargest(MAX_LINES, self._charges.items(), key=lambda item: item[1].idle_s))

    def continuation(self) -> "IdleAccount":
        """An account for what is not settled yet. Its charges come on top of this one's."""
        account = IdleAccount()
        account._pool, account._missed_s, account.idle_share = self._pool[:], self._missed_s, self.idle_share
        return account


def worst_lines(accounts: Iterable[tuple[IdleAccount, int]], gpus: int) -> list[IdleLine]:
    """From the accounts, each with the number of GPUs that it stands for, of `gpus` in all."""
    found: dict[_Place, list[tuple[_Charge, int]]] = {}
    for account, count in accounts:
        for place, charge in account._charges.items() if count else ():
            found.setdefault(place, []).append((charge, count))
    idle_gpu_s = {place: sum(charge.idle_s * count for charge, count in some) for place, some in found.items()}
    min_s = _MIN_SHARE_OF_WORST * max(idle_gpu_s.values(), default=0)
    lines = []
    for place in heapq.nlargest(MAX_STORED_LINES, found, key=idle_gpu_s.__getitem__):
        (path, line), some = place, [charge for charge, _ in found[place]]
        if idle_gpu_s[place] < max(min_s, _MIN_IDLE_S * max(count for _, count in found[place])):
            continue
        ways = sum((Counter(one.ways) for one in some), Counter[_Way]())
        function, kind, call, waited_at, waited_for = ways.most_common(1)[0][0]
        spans_s = _joined([span for one in some for span in one.spans_s])
        lines.append(
            IdleLine(
                *(file_name(path), line, function, source_text(path, line), idle_gpu_s[place]),
                idle_s=idle_gpu_s[place] / gpus,
                kind=kind,
                call=call,
                waited_at=waited_at,
                waited_for=waited_for,
                spans_s=[[round(start_s, 3), round(end_s, 3)] for start_s, end_s in spans_s],
            )
        )
    return lines


def _joined(spans_s: list[list[float]]) -> list[list[float]]:
    """In order, and no more than MAX_SPANS: the narrowest gaps are closed."""
    joined: list[list[float]] = []
    for start_s, end_s in sorted(spans_s):
        if joined and start_s - joined[-1][1] <= _JOINED_WITHIN_S:
            joined[-1][1] = max(joined[-1][1], end_s)
        else:
            joined.append([start_s, end_s])
    while len(joined) > MAX_SPANS:
        at = min(range(1, len(joined)), key=lambda i: joined[i][0] - joined[i - 1][1])
        joined[at - 1 : at + 1] = [[joined[at - 1][0], joined[at][1]]]
    return joined
