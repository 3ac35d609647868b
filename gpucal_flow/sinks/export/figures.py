"""What every destination is sent: the newest readings, the totals, and the findings that say something."""

from collections.abc import Iterator
from dataclasses import replace

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Device, Measured, Recording
from gpucal_flow.result import Profile, recording_of

TOTALS = ("held_gpu_s", "idle_gpu_s", "energy_j", "usd", "idle_usd", "step_time_s", "mfu")


class NewReadings:
    """Gives out each reading once, so that a GPU that has stopped answering is not drawn as steady."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], int] = {}

    def of_gpus(self, recording: Recording) -> list[tuple[Device, dict[str, float]]]:
        return [(device, dict(self._of(device.uuid, device))) for device in task_devices(recording)]

    def by_name(self, recording: Recording) -> dict[str, float]:
        """Named for an experiment tracker, such as "gpucal/gpu_0/utilization_pct"."""
        subjects = [(device.label.lower().replace(" ", "_"), values) for device, values in self.of_gpus(recording)]
        subjects.append(("host", dict(self._of("host", recording.host))))
        root = prefix(recording)
        return {f"{root}/{name}/{key}": value for name, values in subjects for key, value in values.items()}

    def _of(self, subject: str, measured: Measured) -> Iterator[tuple[str, float]]:
        for key, summary in measured.summary.items():
            if summary.last is not None and self._counts.get((subject, key)) != summary.count:
                self._counts[subject, key] = summary.count
                yield key, summary.last


def prefix(recording: Recording) -> str:
    """Simulated figures must not land on the charts of real ones."""
    return "gpucal-simulated" if recording.simulated else "gpucal"


def known_totals(profile: Profile) -> dict[str, float]:
    return {name: value for name in TOTALS if (value := getattr(profile.totals, name)) is not None}


def notable(profile: Profile) -> list[Finding]:
    """The gravest first. Several GPUs may have the same finding."""
    return [finding for finding in profile.findings if finding.status in ("fail", "warn", "info")]


def verdicts(profile: Profile) -> dict[str, str]:
    """The status, and a line for each finding's id, named as `NewReadings.by_name` names readings."""
    root = prefix(recording_of(profile))
    lines = {f"{root}/finding/{f.id}": f"{f.status}: {f.title}" for f in reversed(notable(profile))}
    return {f"{root}/status": profile.status, **lines}


def is_final(profile: Profile) -> bool:
    return recording_of(profile).state != "running"


def as_ended(profile: Profile, has_failed: bool) -> Profile:
    """A snapshot for a report that will not be updated, which would otherwise come to look like a killed task's."""
    return Profile(replace(recording_of(profile), state="failed" if has_failed else "finished"), profile.findings)
