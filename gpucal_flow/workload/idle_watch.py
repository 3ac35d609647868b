"""The task's end of idle lines: it samples its own process, sets its children's pace and takes their samples."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.reading import HOST, Reading
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.util.bounded import read_file
from gpucal_flow.util.errors import GpucalError, describe, warn
from gpucal_flow.workload.child_samples import PERIOD_FILE, SUFFIX, Delivery, gpu_of_this_process, unpack
from gpucal_flow.workload.idle_ledger import IdleLedger
from gpucal_flow.workload.interpreter import restore_switch_interval
from gpucal_flow.workload.sampled_processes import MAX_SAMPLES
from gpucal_flow.workload.stack_sampler import MAX_PERIOD_S, PERIOD_S, Sample, StackSampler

MAX_FILE_BYTES = 2**20
_UPDATE_EVERY_S, _STOP_DEADLINE_S = 0.25, 1.0
# Sampling begins with the work, and ends if no GPU has shown by then.
_FIND_GPUS_S = 3.0
_ACTIVE_WITHIN_S = 12.0


class IdleWatch:
    """Readings come on the monitor's thread and samples on its own. Any thread may ask for the lines."""

    def __init__(self, folder: Path, origin_s: float, interval_s: float, devices: Callable[[], Sequence[Device]]):
        self._folder, self._origin_s, self._devices = folder, origin_s, devices
        self._ledger = IdleLedger(interval_s, devices)
        self._lock = threading.Lock()  # guards the ledger. The sampling thread never waits for it.
        self._own: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._sampler = StackSampler(self, threading.get_ident(), is_woken=True)
        self._thread = threading.Thread(target=self._sample, name="gpucal-lines", daemon=True)
        self._period_s: float | None = PERIOD_S
        self._childrens_period_s = self._updated_s = 0.0
        self._has_gpus = self._has_failed = False

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):
            start_with_signals_blocked(self._thread)

    def stop(self) -> None:
        """Stop sampling. Readings are still welcome."""
        with self._lock:
            self._period_s = None
            self._sampler.wake()
        if self._thread.is_alive():
            self._thread.join(_STOP_DEADLINE_S)
        restore_switch_interval()
        with self._lock, self._harmlessly():
            self._take_samples()

    def period_s(self) -> float | None:
        """The sampling thread tells the children, so that storage that is stuck holds up no reading and no end."""
        period_s = self._period_s
        self._tell_children(period_s if period_s and self._has_gpus else 0)
        return period_s

    def add(self, sample: Sample) -> None:
        self._own.append(sample)

    def is_resting(self) -> bool:
        return self._period_s == 0

    def notice_a_stall(self) -> None:
        with self._harmlessly():
            self._sampler.notice_a_stall()

    def read(self, reading: Reading) -> None:
        with self._lock, self._harmlessly():
            wanted = self._ledger.wants_samples
            if reading.subject != HOST and not self._has_failed:
                self._ledger.add(reading)
            if self.is_resting() and self._ledger.is_at_rest:
                return
            now_s = time.monotonic() - self._origin_s
            if (
                wanted != self._ledger.wants_samples
                or now_s > self._updated_s + _UPDATE_EVERY_S
                or now_s < _FIND_GPUS_S
            ):
                self._update(now_s)

    def lines(self, recording: Recording) -> list[IdleLine]:
        with self._lock, self._harmlessly():
            self._take_samples()
            return self._ledger.lines(recording)
        return []

    def _sample(self) -> None:
        with self._harmlessly():
            self._sampler.run()
        self._tell_children(0)

    def _update(self, now_s: float) -> None:
        self._updated_s = now_s
        self._take_samples()
        self._ledger.settle(now_s, _is_alive)
        if self._period_s is None:
            return
        # The budget is for all the processes together.
        processes = self._ledger.processes.by_pid.values()
        active = sum(one.runs_user_code and one.until_s > now_s - _ACTIVE_WITHIN_S for one in processes)
        self._has_gpus = bool(self._devices())
        is_wanted = self._ledger.wants_samples and (now_s < _FIND_GPUS_S or self._has_gpus)
        was_resting, self._period_s = self.is_resting(), min(PERIOD_S * (active or 1), MAX_PERIOD_S) if is_wanted else 0
        if was_resting and self._period_s:
            self._sampler.wake()

    def _tell_children(self, period_s: float) -> None:
        """A task without children makes no folder, so it leaves nothing even if it is killed."""
        if period_s == self._childrens_period_s or (period_s and not _has_children()):
            return
        link = self._folder / PERIOD_FILE
        with contextlib.suppress(OSError):
            if period_s:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                link.with_suffix(".part").unlink(missing_ok=True)  # left by a rename that failed
                link.with_suffix(".part").symlink_to(str(period_s))
                link.with_suffix(".part").replace(link)
            else:
                link.unlink(missing_ok=True)
            self._childrens_period_s = period_s

    def _take_samples(self) -> None:
        deliveries = [Delivery([os.getpid()], gpu_of_this_process(), [self._own.popleft() for _ in self._own.copy()])]
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = sorted(name for name in os.listdir(self._folder) if name.endswith(SUFFIX))  # noqa: PTH208
        for path in map(self._folder.joinpath, names):
            with contextlib.suppress(GpucalError, EOFError, LookupError, TypeError, ValueError):
                deliveries.append(unpack(read_file(path, MAX_FILE_BYTES, "child's samples")))
            with contextlib.suppress(OSError):
                path.unlink()
        for pids, gpu, samples in deliveries:
            if moved := [Sample(start_s - self._origin_s, end_s - self._origin_s, a) for start_s, end_s, a in samples]:
                self._ledger.processes.add(Delivery(pids, gpu, moved))

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001
            if not self._has_failed:
                warn(f"no more stacks are sampled; the work is not affected ({describe(error)})")
            self._has_failed, self._period_s = True, None
            self._sampler.wake()


def _has_children() -> bool:
    if not hasattr(os, "waitid"):
        return os.name == "posix"
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # this reaps none
    except ChildProcessError:
        return False
    return True


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return False
