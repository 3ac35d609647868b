"""A health check: a short Recording, and rules."""

import time
from dataclasses import replace

from gpucal_flow import health
from gpucal_flow.api.result import Profile, recording_of
from gpucal_flow.api.watch import software
from gpucal_flow.health.slowdown import SUSTAINED_S
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.record.criteria import Criteria
from gpucal_flow.record.findings import apply_rules
from gpucal_flow.record.model import Context

_INTERVAL_S = 0.25


def run_check(criteria: Criteria, context: Context) -> Profile:
    """A bad verdict must hold for SUSTAINED_S: the previous task may still be giving its memory back."""
    settings = replace(resolve_settings(_INTERVAL_S), disabled=False)  # the user asked for this
    monitor = Monitor(settings)

    def verdict() -> Profile:
        recording = replace(
            monitor.snapshot(), state="finished", context=context, criteria=criteria, software=software()
        )
        return Profile(recording, apply_rules((*health.RUN_RULES, *health.GATE_RULES), recording))

    monitor.start()
    try:
        monitor.wait_until_read(2 * settings.call_timeout_s + 5)
        deadline_s = time.monotonic() + SUSTAINED_S + 2 * _INTERVAL_S
        while refusal(verdict()) and time.monotonic() < deadline_s:
            time.sleep(_INTERVAL_S)
    finally:
        monitor.stop()
    return verdict()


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
