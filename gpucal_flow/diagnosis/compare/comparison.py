"""Compares a run with its baseline."""

import os
from typing import Any

from gpucal_flow.diagnosis.compare.regressions import compared
from gpucal_flow.diagnosis.compare.view import UNNAMED, comparison_report
from gpucal_flow.loading import load
from gpucal_flow.model.findings import Finding, Status, overall_status
from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recording import Recording
from gpucal_flow.report.overlay import one_line, overlay_page
from gpucal_flow.report.page import framed
from gpucal_flow.report.text import summary_lines, table_lines
from gpucal_flow.report.view import Report
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.wording import printable

FORMAT, VERSION = "gpucal.comparison", 1


def compare(baseline: object, new: object) -> "Comparison":
    """Compare a new run with its baseline. Each is a Profile, or anything that `gpucal_flow.load` opens."""
    (before, before_name), (after, after_name) = _opened(baseline, UNNAMED[0]), _opened(new, UNNAMED[1])
    return Comparison(before, after, (before_name, after_name))


class Comparison:
    """A run against its baseline. Get one from `gpucal_flow.compare()`."""

    def __init__(self, before: Recording, after: Recording, names: tuple[str, str]) -> None:
        self._outcome = compared(before, after)
        self._names = names

    @property
    def status(self) -> Status:
        """It is "fail" if the new run failed or was killed, and "warn" on a regression.

        A baseline that failed, an unfinished run or nothing to compare, makes it "unknown". Otherwise it is "pass".
        """
        return overall_status(self._outcome.findings)

    @property
    def findings(self) -> list[Finding]:
        """One for each measure, regressions first."""
        return list(self._outcome.findings)

    @property
    def regressions(self) -> list[Finding]:
        """The measures that got worse, after the new run's failure if it failed."""
        return [finding for finding in self._outcome.findings if finding.status in ("warn", "fail")]

    def to_dict(self) -> dict[str, Any]:
        """The whole result in plain JSON types, as `gpucal compare --json` prints it."""
        outcome = self._outcome
        return {
            "format": FORMAT,
            "version": VERSION,
            "simulated": outcome.before.simulated or outcome.after.simulated,
            "status": self.status,
            "baseline": _identity(outcome.before, self._names[0]),
            "new": _identity(outcome.after, self._names[1]),
            "measures": to_plain(outcome.measures),
            "changes": to_plain(outcome.changes),
            "findings": to_plain(outcome.findings),
        }

    def to_html(self) -> str:
        """Both runs on the same charts, as one page that needs no network."""
        lines = [one_line(self._outcome.before), one_line(self._outcome.after)]
        return overlay_page({**self.to_dict(), "state": self._outcome.after.state}, view_of(self), lines)

    def __str__(self) -> str:
        view = view_of(self)
        summary = [line for _, line in summary_lines(view, notes=None)]
        return "\n\n".join("\n".join(lines) for lines in (summary, *map(table_lines, view.tables)))

    def __repr__(self) -> str:
        return printable(f"<Comparison {self.status}: {self._names[1]} against {self._names[0]}>")

    def _repr_html_(self) -> str:
        return framed(self.to_html())


def view_of(comparison: Comparison) -> Report:
    return comparison_report(comparison._outcome, comparison._names)


def _opened(source: object, role: str) -> tuple[Recording, str]:
    recording = recording_of(source if isinstance(source, Profile) else load(source))
    is_file = isinstance(source, (str, os.PathLike)) and os.path.isfile(source)  # noqa: PTH113
    name = str(source) if is_file else recording.context.task or role
    if recording.is_check:
        raise GpucalError(f"{name} is a health check and not a run of some work; `gpucal fleet` compares checks")
    return recording, name


def _identity(recording: Recording, name: str) -> dict[str, Any]:
    started_at = to_plain(recording.started_at)
    return {"name": name, "state": recording.state, "started_at": started_at, "duration_s": recording.duration_s}
