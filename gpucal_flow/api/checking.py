"""A health check: a short Recording, with work for the GPUs if the level asks for it, and rules."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from gpucal_flow import health
from gpucal_flow.api.criteria import resolve_criteria
from gpucal_flow.api.result import Profile, recording_of, redact
from gpucal_flow.api.software import software_stack, with_fingerprint
from gpucal_flow.health.cooling import burn_figures
from gpucal_flow.health.occupancy import is_in_use
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.probes.process import Plan, ProbeProcess
from gpucal_flow.probes.watchdog import Watchdog
from gpucal_flow.record.conditions import AtRest, Burn, Probe
from gpucal_flow.record.criteria import Criteria
from gpucal_flow.record.model import Context, Device, Recording
from gpucal_flow.record.recorder import FULL, Detail

_INTERVAL_S = 0.25
_FIRST_LOOK_S = 0.6
_BASELINE_S = 2.0
PROGRESS_S = 10.0
_STATISTICS = Detail(metrics=())


def check(level: str | None = None, *, redact: bool = False, **options: Any) -> Profile:
    """Judge this node's GPUs at the level "passive" (the default), "smoke" or "burn".

    `options` are `config` (a TOML file), `skip`, and the thresholds in docs/checks.md. The result's `status`
    is the verdict; nothing is raised for a sick GPU. `redact` hashes UUIDs and the host's name.
    """
    return Check(resolve_criteria({"level": level, **options}), Context(), hide_names=redact).run()


class Check:
    """One run of the engine. Another thread may ask for its `profile` while it runs."""

    def __init__(
        self, criteria: Criteria, context: Context, *, host: str | None = None, hide_names: bool = False
    ) -> None:
        self._criteria, self._context, self._host, self._hide_names = criteria, context, host, hide_names
        self._settings = replace(resolve_settings(_INTERVAL_S), disabled=False)  # the user asked for this
        self._monitor = Monitor(self._settings, is_check=True)
        self._torch_device = os.environ.get("GPUCAL_PROBE_DEVICE") or "cuda"
        self._software = software_stack()
        self._at_rest: dict[str, AtRest | None] | None = None
        self._processes: dict[str, ProbeProcess] = {}
        self._refused: dict[str, str] = {}
        self._burn: Burn | None = None
        self._is_over = False

    def run(self, progress: Callable[[Recording], None] | None = None) -> Profile:
        """`progress` is called a few times a second during a burn."""
        self._monitor.start()
        try:
            self._observe()
            if self._criteria.level != "passive" and not {"smoke", "burn"} <= set(self._criteria.skip):
                self._probe(progress)
        finally:
            for process in self._processes.values():
                process.end()
            self._monitor.stop()
            self._is_over = True
        return redact(self.profile()) if self._hide_names else self.profile()

    def profile(self, detail: Detail = FULL) -> Profile:
        recording = self._recording(detail)
        return Profile(recording, health.judge_health(health.CHECK_RULES, recording))

    def _observe(self) -> None:
        """Watch at rest. A doubt must last before it counts: the last job may still be giving its memory back."""
        self._monitor.wait_until_read()
        deadline_s = time.monotonic() + self._criteria.sustained_s + 3 * _INTERVAL_S
        time.sleep(_BASELINE_S if self._criteria.level == "burn" else _FIRST_LOOK_S)
        while True:
            recording = self._recording(_STATISTICS)
            passive = replace(recording, criteria=replace(self._criteria, level="passive"))
            verdict = Profile(passive, health.judge_health(health.CHECK_RULES, passive))
            if (verdict.status == "pass" and not health.is_unsettled(passive)) or time.monotonic() > deadline_s:
                break
            time.sleep(_INTERVAL_S)
        self._at_rest = {device.uuid: device.at_rest for device in recording.devices}
        sick = {f.subject for f in verdict.findings if f.status == "fail" and f.blame == "hardware"}
        self._refused = {uuid: "it had already failed a check" for uuid in self._at_rest if uuid in sick}

    def _probe(self, progress: Callable[[Recording], None] | None) -> None:
        burns = self._criteria.level == "burn" and "burn" not in self._criteria.skip
        plan = Plan(self._criteria.burn_s * burns, self._criteria.probe_timeout_s, self._settings.simulate)
        plan = replace(plan, torch_device=self._torch_device)
        devices = self._recording(_STATISTICS).devices
        waiting = [(i, device) for i, device in enumerate(devices) if device.uuid not in self._refused]
        for _ in range(2):  # on some clouds, one CUDA start in a thousand fails for no lasting reason
            for position, device in waiting:
                if earlier := self._processes.get(device.uuid):
                    earlier.end()
                self._processes = self._processes | {device.uuid: ProbeProcess(device, position, plan)}
            _wait_for(self._processes.values())
            waiting = [(i, d) for i, d in waiting if self._processes[d.uuid].probe.outcome in ("error", "no-gpu")]
        if not burns:
            for process in self._processes.values():
                process.go()
            _wait_for(self._processes.values())
            return
        for device in devices:
            process_or_none = self._processes.get(device.uuid)
            if process_or_none and process_or_none.probe.smoke_correct is False:
                process_or_none.end()
            elif process_or_none and is_in_use(device, self._criteria):
                process_or_none.end("refused", "someone else is using it")
        self._load({uuid: p for uuid, p in self._processes.items() if p.probe.outcome == "running"}, progress)

    def _load(self, ready: dict[str, ProbeProcess], progress: Callable[[Recording], None] | None) -> None:
        if not ready:
            return
        now = self._recording(_STATISTICS)
        watchdog, stop = Watchdog(now, set(ready)), None
        self._burn = Burn(now.duration_s)
        self._monitor.announce_load()
        for process in ready.values():
            process.go()
        while not stop and [process for process in ready.values() if process.is_working()]:
            time.sleep(_INTERVAL_S)
            now = self._recording(_STATISTICS)
            stop = watchdog.reason_to_stop(now)
            if progress:
                progress(now)
        self._burn = Burn(self._burn.started_s, now.duration_s, *(stop or ()))

    def _recording(self, detail: Detail) -> Recording:
        recording = self._monitor.snapshot(detail)
        on_another_device = self._torch_device != "cuda" and bool(self._processes)
        recording = replace(
            recording,
            state="finished" if self._is_over else "running",
            simulated=recording.simulated or on_another_device,
            context=self._context,
            criteria=self._criteria,
            software=with_fingerprint(self._software, recording.driver),
            host=replace(recording.host, name=self._host or recording.host.name),
            burn=self._burn,
        )
        return replace(recording, devices=[self._with_probe(device, recording) for device in recording.devices])

    def _with_probe(self, device: Device, recording: Recording) -> Device:
        at_rest = _at_rest(device) if self._at_rest is None else self._at_rest.get(device.uuid)
        device = replace(device, at_rest=at_rest, condition=replace(device.condition, processes=None))
        if device.uuid in self._refused and self._criteria.level != "passive":
            return replace(device, probe=Probe("refused", detail=self._refused[device.uuid]))
        if device.uuid not in self._processes:
            return device
        probe = self._processes[device.uuid].probe
        seen = burn_figures(device, recording) if probe.stage == "load" else {}
        return replace(device, probe=replace(probe, figures=probe.figures | seen))


def every(seconds: float, show: Callable[[Recording], None]) -> Callable[[Recording], None]:
    """Thins a burn's progress out, for a log."""
    due_s = time.monotonic()

    def sometimes(recording: Recording) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + seconds
            show(recording)

    return sometimes


def refusal(profile: Profile) -> str | None:
    """Why a gate must stay shut, if it must. What could not be measured does not pass."""
    recording = recording_of(profile)
    if recording.criteria.min_gpus == 0 and not recording.devices:
        return None
    reasons = [f for f in profile.findings if f.status in ("fail", "unknown") and not f.optional]
    if not reasons:
        return None
    lines = (f"- {finding.title}. {finding.message} {finding.action or ''}".rstrip() for finding in reasons)
    simulated = " (simulated GPUs)" if recording.simulated else ""
    return "\n".join([f"The GPU check failed on {recording.host.name or 'this node'}{simulated}:", *lines])


def _at_rest(device: Device) -> AtRest:
    keys = ("memory_used_mib", "utilization_pct", "temperature_c")
    memory, busy, temperature = (device.summary[key].last if key in device.summary else None for key in keys)
    return AtRest(memory, busy, temperature, device.condition.processes)


def _wait_for(processes: Iterable[ProbeProcess]) -> None:
    while [process for process in processes if process.is_working()]:
        time.sleep(0.05)
