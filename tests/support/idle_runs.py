"""Runs on a fake clock for the idle ledger: processes that repeat a list of stages, and the readings that follow."""

import bisect
import itertools
import random
from dataclasses import replace
from typing import NamedTuple

from gpucal_flow.model.reading import Inventory, Reading
from gpucal_flow.model.recorder import Recorder
from gpucal_flow.model.recording import Context, Device, Driver
from gpucal_flow.workload.activities import Activity
from gpucal_flow.workload.child_samples import Delivery
from gpucal_flow.workload.frames import UserLine
from gpucal_flow.workload.idle_ledger import IdleLedger
from gpucal_flow.workload.stack_sampler import PERIOD_S, Sample

IDLE, BUSY = True, False


class Stage(NamedTuple):
    line: int | None
    """None is library code alone."""
    kind: str
    seconds: float
    is_idle: bool
    is_late: bool = False

    @property
    def activity(self):
        line = self.line and UserLine("/nowhere/flow.py", self.line, "work", None)
        return Activity(self.kind, (self.line,) if line else (), line, is_late=self.is_late)


class Loop:
    def __init__(self, *stages):
        self._stages = [Stage(*stage) for stage in stages]
        self._ends_s = list(itertools.accumulate(stage.seconds for stage in self._stages))

    def at(self, t_s):
        return self._stages[bisect.bisect(self._ends_s, t_s % self._ends_s[-1])]

    def idle_until_s(self, t_s):
        turns, rest_s = divmod(max(t_s, 0), self._ends_s[-1])
        pairs = ((stage, end_s) for stage, end_s in zip(self._stages, self._ends_s, strict=True) if stage.is_idle)
        return sum(turns * s.seconds + min(max(rest_s - end_s + s.seconds, 0), s.seconds) for s, end_s in pairs)


class Run:
    """`gpus` has the Loop that each GPU follows. `processes` has each one's Loop, by its pids and its GPU.

    A reading covers the second before it, or only `reading_s` of it.
    """

    def __init__(self, gpus, processes=None, period_s=PERIOD_S, reading_s=1):
        self._gpus, self._processes = gpus, processes or {((1,), None): gpus[0]}
        self._devices = [Device(uuid=f"GPU-{index}", index=index, assigned=True) for index in range(len(gpus))]
        self._random = random.Random(0)
        self._period_s, self._reading_s = period_s, reading_s
        self._recorder = Recorder(1.0)
        self._recorder.add(Inventory(Driver("ready"), self._devices))
        self.ledger = IdleLedger(1.0, lambda: self._devices)
        self.now_s = self.sampled_s = 0

    def go_on(self, seconds, silent=()):
        """The processes with those pids deliver nothing."""
        for _ in range(seconds):
            self.sampled_s += self.ledger.wants_samples
            for (pids, gpu), loop in self._processes.items():
                if self.ledger.wants_samples and pids[0] not in silent:
                    self.ledger.processes.add(Delivery(list(pids), gpu, self._samples(loop)))
            self.now_s += 1
            for device, loop in zip(self._devices, self._gpus, strict=True):
                idle_s = loop.idle_until_s(self.now_s - 0.1) - loop.idle_until_s(self.now_s - 0.1 - self._reading_s)
                busy_pct = round(100 * (1 - idle_s / self._reading_s))
                reading = Reading(self.now_s, device.uuid, {"utilization_pct": busy_pct}, {})
                self._recorder.add(reading)
                self.ledger.add(reading)
            self.ledger.settle(self.now_s, lambda pid: True)
        return self

    def recording(self, **context):
        recording = replace(self._recorder.snapshot(self.now_s), context=Context(**context))
        return replace(recording, idle_lines=self.ledger.lines(recording))

    def idle_gpu_s(self):
        return {line.line: line.idle_gpu_s for line in self.recording().idle_lines}

    def _samples(self, loop):
        step_s = self._period_s
        starts_s = (self.now_s + index * step_s for index in range(round(1 / step_s)))
        return [Sample(t, t + step_s, (loop.at(t + step_s * self._random.random()).activity,)) for t in starts_s]
