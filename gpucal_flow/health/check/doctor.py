"""`gpucal doctor`: one second of readings from this machine, through the same sampler that a step gets."""

import time
from dataclasses import dataclass, replace

from gpucal_flow.health.rules import RUN_RULES, health_findings
from gpucal_flow.model.recorder import Detail
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.result import Profile
from gpucal_flow.workload.software import installed_version, software_stack

_INTERVAL_S, _LOOK_S = 0.2, 1.0
_PACKAGES = ("nvidia-ml-py", "metaflow", "apache-airflow", "torch", "matplotlib")


@dataclass(frozen=True)
class Examination:
    profile: Profile
    first_reading_s: float | None
    call_s: dict[str, float]
    packages: dict[str, str | None]


def examine() -> Examination:
    settings = replace(resolve_settings(_INTERVAL_S), disabled=False)
    monitor = Monitor(settings, time_calls=True)
    began_s = time.monotonic()
    monitor.start()
    try:
        monitor.wait_until_read()
        waited_s = time.monotonic() - began_s
        time.sleep(_LOOK_S)
    finally:
        monitor.stop()
    recording = replace(monitor.snapshot(Detail(metrics=())), state="finished", software=software_stack())
    return Examination(
        Profile(recording, health_findings(RUN_RULES, recording)),
        round(waited_s, 3) if any(device.summary for device in recording.devices) else None,
        recording.driver.call_s,
        {name: installed_version(name) for name in _PACKAGES},
    )
