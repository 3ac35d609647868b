"""A health check: a short Recording, with work for the GPUs if the level asks for it, and rules."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from gpucal_flow.health.probes.process import ProbePlan
from gpucal_flow.health.probes.watchdog import Watchdog
from gpucal_flow.health.probes.worker_group import WorkerGroup
from gpucal_flow.health.rules import CHECK_RULES, health_findings, is_unsettled, needs_more_time
from gpucal_flow.health.rules.collectives import fit_for_all_reduce
from gpucal_flow.health.rules.cooling import burn_figures
from gpucal_flow.health.rules.occupancy import reason_not_to_burn
from gpucal_flow.model.conditions import ALL_REDUCE_BUSBW, AtRest, Burn, Probe
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.recorder import FULL, Detail
from gpucal_flow.model.recording import Context, Device, Recording, State
from gpucal_flow.model.tallies import POLLS_IN_A_STREAK
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.report.text import progress_line
from gpucal_flow.result import Profile, recording_of, redacted
from gpucal_flow.util.wording import printable
from gpucal_flow.workload.software import software_stack, with_fingerprint

_INTERVAL_S = 0.25
_FIRST_LOOK_S = 0.6
_BASELINE_S = 2.0
_PROGRESS_S = 5.0
_LATE_HEARTBEAT_S = 2.0
_ALREADY_FAILED = "it had already failed a check"
_STATISTICS = Detail(metrics=())


class Check:
    """One run of a health check. Another thread may ask for its `profile` while it runs."""

    def __init__(
        self, criteria: Criteria, context: Context, *, host: str | None = None, hide_names: bool = False
    ) -> None:
        self._criteria, self._context, self._host, self._hide_names = criteria, context, host, hide_names
        self._settings = replace(resolve_settings(_INTERVAL_S), disabled=False)  # the user asked for this
        self._monitor = Monitor(self._settings, time_calls=True, is_check=True)
        self._torch_device = os.environ.get("GPUCAL_PROBE_DEVICE") or "cuda"
        self._software = software_stack()
        self._at_rest: dict[str, AtRest | None] | None = None
        self._sick: set[str] = set()
        self._workers = WorkerGroup()
        self._burn: Burn | None = None
        self._all_reduce_uuids: set[str] = set()
        self._state: State = "running"

    def run(self, say: Callable[[str], None] | None = None) -> Profile:
        """`say` gets a line of progress every few seconds of a burn."""
        self._monitor.start()
        state: State = "interrupted"  # as by a timeout: what it saw by then must not count as a whole check
        try:
            self._observe()
            self._probe(say)
            state = "finished"
        finally:
            self._workers.end()
            self._monitor.stop()
            self._state = state
        return redacted(self.profile()) if self._hide_names else self.profile()

    def profile(self, detail: Detail = FULL) -> Profile:
        recording = self._recording(detail)
        return Profile(recording, health_findings(CHECK_RULES, recording))

    def _observe(self) -> None:
        """Sample the idle GPUs. A fault must last to count: the last job may still be giving its memory back."""
        self._monitor.wait_until_read()
        deadline_s = time.monotonic() + self._criteria.sustained_s + 3 * _INTERVAL_S
        slow_deadline_s = deadline_s + POLLS_IN_A_STREAK * self._settings.call_timeout_s
        time.sleep(_BASELINE_S if self._criteria.level == "burn" else _FIRST_LOOK_S)
        while True:
            verdict = self._passive_verdict()
            recording, now_s = recording_of(verdict), time.monotonic()
            unsettled = is_unsettled(recording)
            # A sick node is the likeliest to answer slowly, so it gets its polls however long they take.
            needs_polls = unsettled and self._monitor.polls() <= POLLS_IN_A_STREAK and now_s < slow_deadline_s
            needs_polls |= needs_more_time(recording) and now_s < deadline_s + self._criteria.sustained_s
            if (verdict.status == "pass" and not unsettled) or (now_s > deadline_s and not needs_polls):
                break
            time.sleep(_INTERVAL_S)
        self._at_rest = {device.uuid: device.at_rest for device in recording.devices}
        self._sick = _sick(verdict)

    def _passive_verdict(self) -> Profile:
        recording = replace(self._recording(_STATISTICS), criteria=replace(self._criteria, level="passive"))
        return Profile(recording, health_findings(CHECK_RULES, recording))

    def _probe(self, say: Callable[[str], None] | None) -> None:
        criteria = self._criteria
        burns = criteria.level == "burn" and "burn" not in criteria.skip
        if not burns and (criteria.level == "passive" or "smoke" in criteria.skip):
            return
        plan = ProbePlan(
            burn_s=criteria.burn_s if burns else 0,
            timeout_s=criteria.probe_timeout_s,
            unwatched_s=criteria.max_blind_s + _LATE_HEARTBEAT_S,
            simulate=self._settings.simulate,
            torch_device=self._torch_device,
        )
        self._workers.smoke([d for d in self._recording(_STATISTICS).devices if d.uuid not in self._sick], plan)
        if not burns:
            self._workers.finish()
            return
        # Starting the probes can take minutes, so look again.
        verdict, now = (
            self._passive_verdict(),
            {d.uuid: _at_rest(d) for d in self._monitor.snapshot(_STATISTICS).devices},
        )
        objections = {d.uuid: reason_not_to_burn(d, now[d.uuid], criteria) for d in verdict.devices}
        objections |= dict.fromkeys(_sick(verdict), ("refused", _ALREADY_FAILED))
        if ready := self._workers.fit_to_burn(objections):
            self._load(ready, say)
            self._all_reduce(plan)

    def _load(self, ready: set[str], say: Callable[[str], None] | None) -> None:
        now = self._recording(_STATISTICS)
        watchdog, stop, said_s = Watchdog(now, ready), None, -_PROGRESS_S
        self._burn = Burn(now.duration_s)
        self._monitor.announce_load()
        self._workers.go()
        while not stop and self._workers.is_working():
            time.sleep(_INTERVAL_S)
            now = self._recording(_STATISTICS)
            stop = watchdog.reason_to_stop(now)
            if say and not stop and now.duration_s - said_s >= _PROGRESS_S:
                said_s = now.duration_s
                say(progress_line(now))
        self._burn = Burn(self._burn.started_s, now.duration_s, *(stop or ()))

    def _all_reduce(self, plan: ProbePlan) -> None:
        assert self._burn is not None
        if self._burn.stop_cause or "all-reduce" in self._criteria.skip:
            return
        verdict = self._passive_verdict()
        team = [device for device in fit_for_all_reduce(recording_of(verdict)) if device.uuid not in _sick(verdict)]
        if len(team) > 1:
            self._all_reduce_uuids = {device.uuid for device in team}
            self._burn = replace(self._burn, all_reduce=self._workers.all_reduce(team, plan))

    def _recording(self, detail: Detail) -> Recording:
        recording = self._monitor.snapshot(detail)
        on_another_device = self._torch_device != "cuda" and bool(self._workers.probes())
        recording = replace(
            recording,
            state=self._state,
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
        if device.uuid in self._sick and self._criteria.level != "passive":
            return replace(device, probe=Probe("refused", detail=_ALREADY_FAILED))
        if (probe := self._workers.probes().get(device.uuid)) is None:
            return device
        seen = burn_figures(device, recording) if probe.stage == "load" else {}
        together = recording.burn and recording.burn.all_reduce
        if together and together.busbw_gb_s is not None and device.uuid in self._all_reduce_uuids:
            seen[ALL_REDUCE_BUSBW] = together.busbw_gb_s
        return replace(device, probe=replace(probe, figures=probe.figures | seen))


def refusal(profile: Profile) -> str | None:
    """The reason why a gate must fail, or None. What could not be measured does not pass."""
    recording = recording_of(profile)
    if recording.criteria.min_gpus == 0 and not recording.devices:
        return None
    reasons = [f for f in profile.findings if f.status in ("fail", "unknown") and not f.optional]
    if not reasons:
        return None
    lines = (f"- {finding.title}. {finding.message} {finding.action or ''}".rstrip() for finding in reasons)
    simulated = " (simulated GPUs)" if recording.simulated else ""
    heading = f"The GPU check failed on {recording.host.name or 'this node'}{simulated}:"
    return "\n".join(map(printable, [heading, *lines]))


def _sick(verdict: Profile) -> set[str]:
    return {f.subject for f in verdict.findings if f.subject and f.status == "fail" and f.blame == "hardware"}


def _at_rest(device: Device) -> AtRest:
    keys = ("memory_used_mib", "utilization_pct", "temperature_c")
    memory, busy, temperature = (device.summary[key].last if key in device.summary else None for key in keys)
    return AtRest(memory, busy, temperature, device.condition.processes)
