"""Two runs side by side, as a Report."""

from typing import NamedTuple

from gpucal_flow.diagnosis.compare.measures import Measure
from gpucal_flow.diagnosis.compare.regressions import Outcome, difference
from gpucal_flow.model.findings import Status, overall_status
from gpucal_flow.report.build import SIMULATED
from gpucal_flow.report.tiles import words_for
from gpucal_flow.report.view import Note, Report, Section, Tile, headlined
from gpucal_flow.util import wording

UNNAMED = ("the baseline", "the new run")
_DASH = "\N{EN DASH}"
_VERDICTS = {"same": "held", "expected": "worse, as expected", "unknown": "not compared"}
# A run's length is a single trial, and includes its start-up.
_MIN_LENGTH_RATIO, _MIN_LENGTH_CHANGE_S = 1.25, 2.0


class SpeedUp(NamedTuple):
    times: float
    """Under 1 if the new run is the slower."""
    figures: str


def comparison_report(outcome: Outcome, names: tuple[str, str]) -> Report:
    runs = {"baseline": outcome.before, "new run": outcome.after}
    notes: list[Note] = []
    for finding in outcome.findings:
        if finding.status not in ("pass", "skipped"):
            is_said = any(note.action == finding.action for note in notes)
            notes.append(Note(finding.status, finding.title, finding.message, None if is_said else finding.action))
    if outcome.before.state == "running":
        notes.append(Note("info", "The baseline is still running", "Its figures are of a part of the work."))
    status, headline, notes = _answer(outcome, notes)
    rows = [_row(measure, outcome) for measure in outcome.measures]
    changed = [[change.key, change.before, change.after] for change in outcome.changes]
    return Report(
        title=f"{names[1]} against {names[0]}",
        facts=[f"the {role} ran {wording.duration(run.duration_s)}" for role, run in runs.items()],
        simulated=SIMULATED if outcome.before.simulated or outcome.after.simulated else None,
        status=status,
        headline=headline,
        tiles=[_length_tile(outcome), *filter(None, (_tile(one, outcome) for one in outcome.measures))],
        notes=notes,
        gpu_labels=[_legend("Baseline", names[0], UNNAMED[0]), _legend("New", names[1], UNNAMED[1])],
        lead_charts=[],
        charts=[],
        marks=[],
        tables=[
            Section("Measures", ["Measure", "Baseline", "New", "Change", "Verdict"], rows),
            *([Section("What changed", ["What else changed", "Baseline", "New"], changed)] if changed else []),
        ],
        folded=[],
    )


def _answer(outcome: Outcome, notes: list[Note]) -> tuple[Status, str, list[Note]]:
    status, speed_up = overall_status(outcome.findings), _speed_up(outcome)
    if status == "pass" and speed_up and speed_up.times < 1:  # only the run's length says so, which is no measure
        return "info", f"The new run took {1 / speed_up.times:.1f} times as long: {speed_up.figures}.", notes
    faster = speed_up and speed_up.times > 1 and f"The new run is {speed_up.times:.1f} times as fast"
    if status == "pass":
        headline = f"{faster}: {speed_up.figures}." if speed_up and faster else _no_regression(outcome)
        return status, headline, notes
    title = notes[0].title
    headline = f"{faster}, but {title[0].lower()}{title[1:]}." if faster and status == "warn" else f"{title}."
    return status, headline, headlined(notes)


def _speed_up(outcome: Outcome) -> SpeedUp | None:
    """By the best measure of speed that improved; failing those, by how long the same work took."""
    by_key = {measure.key: measure for measure in outcome.measures}
    speeds = [by_key[key] for key in ("samples_per_s", "step_time_s")]
    best = next((measure for measure in speeds if measure.verdict != "unknown"), None)
    if best and best.verdict == "improved" and best.before and best.after:
        say, unit = (
            outcome.kinds[best.key].say,
            f" a {words_for(outcome.after.training).step}" if best.key == "step_time_s" else "",
        )
        times = max(best.before, best.after) / min(best.before, best.after)
        return SpeedUp(times, f"{say(best.after)}{unit}, against {say(best.before)}")
    old_s, new_s = outcome.before.duration_s, outcome.after.duration_s
    short_s, long_s = sorted((old_s, new_s))
    is_clear = short_s > 0 and long_s >= max(short_s * _MIN_LENGTH_RATIO, short_s + _MIN_LENGTH_CHANGE_S)
    if not is_clear or (best and best.verdict != "same") or not _is_the_same_work(outcome):
        return None
    return SpeedUp(old_s / new_s, f"it ran {wording.duration(new_s)}, against {wording.duration(old_s)}")


def _is_the_same_work(outcome: Outcome) -> bool:
    """As far as is known: both ran to their own end, and if they count steps, they did as many."""
    runs = (outcome.before, outcome.after)
    is_whole = all(run.state == "finished" and not run.log and not run.context.calibrated for run in runs)
    return is_whole and len({run.training.count if run.training else 0 for run in runs}) == 1


def _no_regression(outcome: Outcome) -> str:
    compared = [measure for measure in outcome.measures if measure.verdict != "unknown"]
    improved = [measure for measure in compared if measure.verdict == "improved"]
    gains = ", ".join(f"{outcome.kinds[measure.key].label.lower()} ({difference(measure)})" for measure in improved)
    *labels, last = (outcome.kinds[measure.key].label.lower() for measure in compared)
    headline = f"No regression in {', '.join(labels)} or {last}." if labels else f"No regression in {last}."
    return f"{headline} Improved: {gains}." if gains else headline


def _legend(role: str, name: str, stand_in: str) -> str:
    return role if name == stand_in else f"{role}: {name}"


def _length_tile(outcome: Outcome) -> Tile:
    old, new = (wording.duration(run.duration_s) for run in (outcome.before, outcome.after))
    return Tile("Run time", new, f"against {old}")


def _tile(measure: Measure, outcome: Outcome) -> Tile | None:
    """None if it was not compared, which the table says with the reason."""
    kind = outcome.kinds[measure.key]
    if measure.verdict == "unknown" or measure.before is None or measure.after is None:
        return None
    note = f"{difference(measure)} from {kind.say(measure.before)}".lstrip()
    return Tile(kind.heading, kind.say(measure.after), note, "warn" if measure.verdict == "regressed" else None)


def _row(measure: Measure, outcome: Outcome) -> list[str]:
    kind = outcome.kinds[measure.key]
    figures = [_DASH if value is None else kind.say(value) for value in (measure.before, measure.after)]
    verdict = _VERDICTS.get(measure.verdict, measure.verdict) + (measure.note and f" ({measure.note})")
    return [kind.heading, *figures, difference(measure) or _DASH, verdict]
