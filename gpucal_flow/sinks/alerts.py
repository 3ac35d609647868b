"""`on_finding` as a sink: calls the user's function once for each new warning or failure."""

import threading
from collections.abc import Callable

from gpucal_flow.model.findings import Finding
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.sinks.sink import Delivery
from gpucal_flow.util.errors import describe

# Calls take turns, unless one takes longer than this: one that never returns must not silence the rest.
TURN_S = 1.0
# Evidence that tells two findings of one id and subject apart. The rest of it changes as a run goes on.
_IDENTIFYING = {"hang": "start_s", "xid": "xid"}


class Alerts:
    name = "to on_finding"
    is_live = True
    delivery: Delivery = "background"

    def __init__(self, callback: Callable[[Finding, Profile], object], warn: Callable[[str], None]) -> None:
        self._callback, self._warn = callback, warn
        self._seen: set[object] = set()
        self._calls: list[threading.Thread] = []
        self._has_warned = False

    def write(self, profile: Profile, /) -> None:
        for finding in profile.findings:
            key = finding.id, finding.subject, finding.status, finding.evidence.get(_IDENTIFYING.get(finding.id, ""))
            if finding.status in ("warn", "fail") and key not in self._seen:
                self._seen.add(key)
                call = threading.Thread(target=self._call, args=(finding, profile), name="gpucal-alert", daemon=True)
                self._calls.append(start_with_signals_blocked(call))
                call.join(TURN_S)
        if recording_of(profile).state != "running":
            for call in self._calls:  # so that the task's end gives them what time it can
                call.join()

    def _call(self, finding: Finding, profile: Profile) -> None:
        try:
            self._callback(finding, profile)
        except BaseException as error:  # noqa: BLE001 - no signal is raised on this thread, so any is the callback's
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"on_finding failed for {finding.id}; the work is not affected ({describe(error)})")
