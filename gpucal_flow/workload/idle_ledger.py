"""Joins the GPUs' readings with the stack samples. It has no clock: all its times are seconds into the run."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpucal_flow.model.busy import IDLE_PCT
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.metrics import FULLY_BUSY_PCT
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.reading import Reading
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.sizing.prices.cost import held_devices, hourly_price
from gpucal_flow.workload.blame import ALL_BUSY, ALL_IDLE, Window
from gpucal_flow.workload.idle_account import IdleAccount, worst_lines
from gpucal_flow.workload.sampled_processes import SampledProcesses

# The driver's own windows last about 0.2 s, and a reading holds those that have ended.
_MIN_WINDOW_S, _DRIVER_LAG_S = 0.4, 0.1
# How long sampling goes on once the GPUs are busy. It grows if they keep pausing, so that short pauses are seen.
_LINGER_S, _MAX_LINGER_S = 2.0, 60.0
# A window waits for the samples of a child that has just started, and for one that holds the GIL.
_MIN_DELAY_S, _MAX_DELAY_S = 4.0, 600.0
# Sampling begins this long after the reading that shows an idle GPU.
_REACTION_S = 2.5
# A CUDA context alone shows as a blip.
_UNUSED_PCT = 1.0


class _IdleShares(NamedTuple):
    start_s: float
    end_s: float
    idle_shares: dict[str, float]
    """By UUID, of the GPUs that may be the task's."""


class IdleLedger:
    def __init__(self, interval_s: float, devices: Callable[[], Sequence[Device]]) -> None:
        self.processes = SampledProcesses()
        self._interval_s, self._devices = interval_s, devices
        self._read_s: dict[str, float] = {}
        self._open: dict[str, tuple[float, float]] = {}  # the idle seconds, and the seconds read
        self._open_since_s = 0.0
        self._used: set[str] = set()
        self._polls: deque[_IdleShares] = deque()
        self._accounts: dict[str | None, IdleAccount] = {}  # by the UUID of a rank's GPU, or None for them all
        self._idle_at_s: float | None = None
        self._linger_s = _LINGER_S
        self.wants_samples = True

    @property
    def is_at_rest(self) -> bool:
        """Whether the GPUs are busy, and every window is settled."""
        return not (self.wants_samples or self._polls)

    def add(self, reading: Reading) -> None:
        """Take in one GPU's reading."""
        uuid, t_s, pct = reading.subject, reading.t_s, reading.values.get("utilization_pct")
        if reading.values.get("task_memory_mib"):
            self._used.add(uuid)
        if self._read_s.get(uuid, 0) >= self._open_since_s + _MIN_WINDOW_S:  # some other GPU is not answering
            self._close_window()
        read_s = min(t_s - self._read_s.get(uuid, 0), 2 * self._interval_s + 1)
        self._read_s[uuid] = t_s
        pct = pct[0] if isinstance(pct, Sequence) else pct
        if pct is not None and 0 <= pct <= 100 and read_s > 0:
            idle_s, total_s = self._open.get(uuid, (0, 0))
            self._open[uuid] = (idle_s + (1 - pct / 100) * read_s, total_s + read_s)
        if min(self._read_s.values()) >= self._open_since_s + _MIN_WINDOW_S and len(self._read_s) >= len(
            self._devices()
        ):
            self._close_window()

    def settle(self, now_s: float, is_alive: Callable[[int], bool]) -> None:
        """Charge the windows whose samples have all come."""
        processes = self.processes.by_pid
        while self._polls and (poll := self._polls[0]).end_s < now_s - _MIN_DELAY_S:
            behind = [pid for pid, process in processes.items() if process.until_s < poll.end_s]
            if self._is_idle(poll.idle_shares) and poll.end_s > now_s - _MAX_DELAY_S and any(map(is_alive, behind)):
                return
            self._charge(self._polls.popleft(), self._accounts)
            self.processes.drop_until(poll.end_s)
            for pid in behind if self._is_idle(poll.idle_shares) else ():
                del processes[pid]
        if not self._polls:
            self.processes.drop_until(now_s - _MAX_DELAY_S)

    def lines(self, recording: Recording) -> list[IdleLine]:
        """The worst lines so far, with the windows that are not settled yet."""
        recent = {uuid: account.continuation() for uuid, account in self._accounts.items()}
        for poll in (*self._polls, *filter(None, [self._open_poll()])):
            self._charge(poll, recent)
        for account in recent.values():
            account.settle()
        held = held_devices(recording)
        read = {d.uuid: d.summary["utilization_pct"] for d in held or task_devices(recording) if _is_read(d)}
        # A GPU that is left unused while others work has a finding of its own, and no line is to blame for it.
        used = {uuid for uuid, busy in read.items() if busy.mean >= _UNUSED_PCT or uuid in recent}
        judged = used if any(busy.max >= IDLE_PCT for busy in read.values()) and used else set(read)
        accounts = (*self._accounts.items(), *recent.items())
        lines = worst_lines(
            ((one, int(uuid in judged) if uuid else len(judged)) for uuid, one in accounts), len(judged)
        )
        idle_gpu_s = sum((1 - b.mean / 100) * min(b.covered_s or 0, recording.duration_s) for b in read.values())
        scale = min(idle_gpu_s / (sum(line.idle_gpu_s for line in lines) or 1), 1)
        price = hourly_price(recording) if held else None
        return [
            replace(
                line,
                idle_gpu_s=_rounded_down(scale * line.idle_gpu_s),
                idle_s=_rounded_down(scale * (line.idle_s or 0)),
                idle_usd=price.usd_per_hour / 3600 / len(held) * scale * line.idle_gpu_s if price else None,
            )
            for line in (lines if scale > 0 else ())
        ]

    def _open_poll(self) -> _IdleShares | None:
        if not self._open:
            return None
        owned = self._used | {device.uuid for device in self._devices() if device.assigned}
        shares = {uuid: idle_s / read_s for uuid, (idle_s, read_s) in self._open.items() if uuid in owned or not owned}
        end_s = max(self._read_s.values())
        start_s = max(self._open_since_s, end_s - max(read_s for _, read_s in self._open.values()))
        return (
            _IdleShares(max(start_s - _DRIVER_LAG_S, 0), end_s - _DRIVER_LAG_S, shares)
            if end_s > _DRIVER_LAG_S
            else None
        )

    def _close_window(self) -> None:
        poll, now_s = self._open_poll(), max(self._read_s.values())
        self._open, self._open_since_s = {}, now_s
        is_idle = poll and self._is_idle(poll.idle_shares)
        if poll and poll.idle_shares and (is_idle or self.wants_samples):
            self._polls.append(poll)
        if is_idle:
            if not self.wants_samples and self._idle_at_s is not None:
                gap_s = now_s - self._idle_at_s
                self._linger_s = min(1.5 * gap_s, _MAX_LINGER_S) if gap_s < _MAX_LINGER_S else _LINGER_S
            self._idle_at_s = now_s
        self.wants_samples = self._idle_at_s is not None and now_s - self._idle_at_s < self._linger_s

    def _is_idle(self, shares: dict[str, float]) -> bool:
        """Whether any rank's GPU idled or, without ranks, every GPU did."""
        gpus = {process.gpu for process in self.processes.by_pid.values() if process.gpu}
        ranks = [shares[uuid] for uuid in self._rank_gpus(gpus, shares)]
        return max(ranks, default=min(shares.values(), default=0)) > (100 - FULLY_BUSY_PCT) / 100

    def _rank_gpus(self, gpus: Collection[str], uuids: Collection[str]) -> dict[str, list[str]]:
        """By UUID, the names by which processes know that GPU."""
        rank_gpus: dict[str, list[str]] = {}
        for device in self._devices() if gpus and len(uuids) > 1 else ():
            names = [gpu for gpu in gpus if _is_named(device, gpu)]
            if names and device.uuid in uuids:
                rank_gpus[device.uuid] = names
        return rank_gpus

    def _charge(self, poll: _IdleShares, accounts: dict[str | None, IdleAccount]) -> None:
        moment, shares = self.processes.during(poll.start_s, poll.end_s), poll.idle_shares
        rank_gpus: dict[str | None, list[str] | None] = {**self._rank_gpus(moment.gpus, shares)}  # type: ignore[dict-item]
        # One process that drives several GPUs may be waiting for any of them, so it answers only for the least idle.
        for uuid, gpus in (rank_gpus or {None: None}).items():
            share = shares[uuid] if uuid else min(shares.values(), default=0)
            account, seen = accounts.setdefault(uuid, IdleAccount()), moment
            # A jump from busy to idle may be a reading of the moment, as AMD's is. Only what ran then is sure to idle.
            if share >= ALL_IDLE and account.idle_share <= ALL_BUSY:
                seen = self.processes.during(poll.end_s - _DRIVER_LAG_S, poll.end_s + _DRIVER_LAG_S)
            seconds, samples = seen.behind(gpus, share >= ALL_IDLE)
            window = Window(poll.start_s, poll.end_s, share if share > ALL_BUSY else 0, seconds, samples)
            account.add(window, self._interval_s + _REACTION_S)


def _is_named(device: Device, name: str) -> bool:
    return name == str(device.index) if name.isdecimal() else device.uuid.startswith(name)


def _is_read(device: Device) -> bool:
    return "utilization_pct" in device.summary


def _rounded_down(seconds: float) -> float:
    return int(seconds * 1000) / 1000
