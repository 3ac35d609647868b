"""All of one check's probe processes, taken through their stages together."""

import time
from collections.abc import Mapping, Sequence

from gpucal_flow.probes.process import Plan, ProbeProcess
from gpucal_flow.record.conditions import Probe
from gpucal_flow.record.model import Device

_POLL_S = 0.05
# On some clouds, one CUDA start in a thousand fails for no lasting reason.
_TRIES = 2


class Crew:
    def __init__(self) -> None:
        self._processes: dict[str, ProbeProcess] = {}

    def probes(self) -> dict[str, Probe]:
        """By UUID. Another thread may ask."""
        return {uuid: process.probe for uuid, process in dict(self._processes).items()}

    def smoke(self, devices: Sequence[Device], plan: Plan) -> None:
        """Start a process for each GPU, and wait until each has done its smoke test or cannot."""
        for _ in range(_TRIES):
            for device in devices:
                if earlier := self._processes.get(device.uuid):
                    earlier.end()
                self._processes[device.uuid] = ProbeProcess(device, plan)
            self._wait()
            devices = [d for d in devices if self._processes[d.uuid].probe.outcome in ("error", "no-gpu")]

    def fit_to_burn(self, objections: Mapping[str, tuple[str, str] | None]) -> set[str]:
        """End the processes of GPUs that must not be loaded. Returns the UUIDs of the others."""
        for uuid, process in self._processes.items():
            if process.probe.smoke_correct is False:
                process.end()
            elif objection := objections.get(uuid):
                process.end(*objection)
        return {uuid for uuid, probe in self.probes().items() if probe.outcome == "running"}

    def go(self) -> None:
        for process in self._processes.values():
            process.go()

    def is_working(self) -> bool:
        working = [process.is_working() for process in self._processes.values()]  # each checks its own deadline
        return any(working)

    def finish(self) -> None:
        self.go()
        self._wait()

    def end(self) -> None:
        for process in self._processes.values():
            process.kill()  # all at once: each may then take a while to let go of its GPU
        for process in self._processes.values():
            process.end()

    def _wait(self) -> None:
        while self.is_working():
            time.sleep(_POLL_S)
