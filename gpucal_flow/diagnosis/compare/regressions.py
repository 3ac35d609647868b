"""A comparison's measures as findings: what got worse, what it cost, and where to look."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpucal_flow.diagnosis.compare.changes import Change, changes
from gpucal_flow.diagnosis.compare.measures import Measure, measures
from gpucal_flow.diagnosis.rules.evidence import with_hosts
from gpucal_flow.diagnosis.rules.phases import straggler
from gpucal_flow.diagnosis.rules.waste import max_lost_gpu_s
from gpucal_flow.model.findings import Evidence, Finding, Status, capped, has_failed, ranked
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.util.errors import shown_error
from gpucal_flow.util.wording import brief, duration, gib, rate

TOPIC = "comparison"
_CHANGES_NAMED = 4
_SPEEDS = ("step_time_s", "samples_per_s")
_STATUSES: dict[str, Status] = {"regressed": "warn", "expected": "info", "unknown": "skipped"}
_PHASES = {
    "data": "waiting for data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "the code between steps",
}


@dataclass(frozen=True)
class Kind:
    id: str
    label: str
    statistic: str | None
    say: Callable[[float], str]

    @property
    def heading(self) -> str:
        return f"{self.label} ({self.statistic})" if self.statistic else self.label


KINDS = {
    "step_time_s": Kind("step-time-regression", "Step time", "median", brief),
    "samples_per_s": Kind("throughput-regression", "Throughput", "mean", lambda per_s: f"{rate(per_s)} samples/s"),
    "peak_memory_mib": Kind("memory-regression", "Peak memory", None, lambda mib: f"{gib(mib)} GiB"),
    "utilization_pct": Kind("utilization-regression", "Utilisation", "mean", lambda pct: f"{pct:.0f}%"),
}
_INFERENCE_KINDS = KINDS | {
    "step_time_s": replace(KINDS["step_time_s"], label="Batch time"),
    "samples_per_s": replace(KINDS["samples_per_s"], say=lambda per_s: f"{rate(per_s)} items/s"),
}


@dataclass(frozen=True)
class Outcome:
    before: Recording
    after: Recording
    measures: list[Measure]
    changes: list[Change]
    findings: list[Finding]

    @property
    def kinds(self) -> dict[str, Kind]:
        """By a measure's key, in the words of the new run."""
        return _INFERENCE_KINDS if self.after.training and self.after.training.kind == "inference" else KINDS


def compared(before: Recording, after: Recording) -> Outcome:
    outcome = Outcome(before, after, measures(before, after), changes(before, after), [])
    slow_rank = _new_straggler(outcome)
    findings = [*(_finding(measure, outcome, slow_rank) for measure in outcome.measures), *filter(None, [slow_rank])]
    if all(finding.status == "skipped" for finding in findings):
        why = " and ".join(dict.fromkeys(measure.note for measure in outcome.measures))
        findings.append(Finding("baseline", "unknown", "Nothing could be compared", _sentence(why), topic=TOPIC))
    if has_failed(after):  # what a part of the work measures does not show that the whole is as good
        findings = [_run_failed(before, after), *(f for f in findings if f.id != "baseline")]
    if has_failed(before):
        findings.insert(0, _failed("baseline-failed", "unknown", "baseline", before))
    if after.state == "running":
        message = "It is still running, or was killed moments ago. Its figures are of a part of the work."
        findings.append(Finding("run-unfinished", "unknown", "The new run has not finished", message, topic=TOPIC))
    return replace(outcome, findings=ranked(capped(findings, max_lost_gpu_s(after))))


def _run_failed(before: Recording, after: Recording) -> Finding:
    """Every regression has the evidence "before", "after" and "baseline". Here they are how long each run lasted."""
    finding = _failed("run-failed", "fail", "new run", after)
    evidence = {"before": before.duration_s, "after": after.duration_s, "baseline": before.context.task}
    return replace(finding, evidence={**finding.evidence, **evidence})


def _failed(finding_id: str, status: Status, role: str, run: Recording) -> Finding:
    title = f"The {role} {'failed' if run.state == 'failed' else 'was killed'}"
    error = shown_error(run.error)
    ending = f"It ended with {error.rstrip('.')}," if error else "It was last seen"
    message = f"{ending} after {duration(run.duration_s)}. Its figures are of a part of the work."
    action = "`gpucal report` gives its likely cause." if status == "fail" else "Compare with a run that finished."
    return Finding(finding_id, status, title, message, action, evidence={"state": run.state}, topic=TOPIC)


def difference(measure: Measure) -> str:
    """Such as "+25%" or "-18 points"; empty if it cannot be said."""
    if measure.before is None or measure.after is None:
        return ""
    if measure.key == "utilization_pct":
        return f"{round(measure.after - measure.before):+} points"
    return f"{round(100 * (measure.after / measure.before - 1)):+,}%" if measure.before else ""


def shortened(value: str) -> str:
    """A commit or an image's digest, as git and docker show it."""
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,}", r"\1", value)


def _new_straggler(outcome: Outcome) -> Finding | None:
    """A warning only if the run has slowed, and then the measure is charged with the loss."""
    verdicts = {measure.verdict for measure in outcome.measures if measure.key in _SPEEDS}
    old, new = (next(straggler(run), None) for run in (outcome.before, outcome.after))
    if new is None or verdicts == {"unknown"} or _delay_s(old) > _delay_s(new) / 2:
        return None
    new = with_hosts(new, outcome.after)
    before = (
        f"The baseline's straggler cost {brief(_delay_s(old))} a step." if old else "The baseline had no straggler."
    )
    delays = {"before": _delay_s(old), "after": _delay_s(new), "baseline": outcome.before.context.task}
    return replace(
        new,
        id="new-straggler",
        status="warn" if "regressed" in verdicts else "info",
        message=f"{new.message} {before}",
        evidence={**new.evidence, **delays},
        topic=TOPIC,
        lost_gpu_s=None,
    )


def _delay_s(slow_rank: Finding | None) -> float:
    return float(slow_rank.evidence["extra_s"] or 0) if slow_rank else 0.0


def _finding(measure: Measure, outcome: Outcome, slow_rank: Finding | None) -> Finding:
    kind, old, new = outcome.kinds[measure.key], measure.before, measure.after
    status = _STATUSES.get(measure.verdict, "pass")
    evidence: Evidence = {"before": old, "after": new, "baseline": outcome.before.context.task}
    if old is None or new is None or status == "skipped":
        return Finding(kind.id, "skipped", f"{kind.label} was not compared", _sentence(measure.note), topic=TOPIC)
    title = f"{kind.label} {'rose' if new > old else 'fell'} {difference(measure)[1:]}".rstrip()
    remarks = "; ".join(filter(None, (kind.statistic, measure.note)))
    message = f"From {kind.say(old)} to {kind.say(new)}{remarks and f' ({remarks})'}."
    if status != "warn":
        title = f"{kind.label} held" if measure.verdict == "same" else title
        return Finding(kind.id, status, title, message, evidence=evidence, topic=TOPIC)
    if measure.key == "step_time_s":  # the ranks that wait for a straggler do so in a phase that is not to blame
        is_a_wait = _delay_s(slow_rank) > (new - old) / 2
        message += " Most of it is waiting for a straggler." if is_a_wait else _slower_phase(outcome, new - old)
    action = None if slow_rank and not outcome.changes and measure.key in _SPEEDS else _where_to_look(outcome.changes)
    lost_gpu_s = _lost_gpu_s(measure, outcome)
    return Finding(kind.id, status, title, message, action, evidence=evidence, topic=TOPIC, lost_gpu_s=lost_gpu_s)


def _slower_phase(outcome: Outcome, slower_by_s: float) -> str:
    """Phases are means and the step time is a median, so growth that only the means show may be a rare pause."""
    old, new = (run.training.phases_s if run.training else {} for run in (outcome.before, outcome.after))
    growth_s = {phase: new[phase] - old[phase] for phase in _PHASES if phase in old and phase in new}
    phase = max(growth_s, key=growth_s.__getitem__, default=None)
    in_pauses_s = max(sum(growth_s.values()) - slower_by_s, 0)
    if phase is None or len(growth_s) < 2 or growth_s[phase] - in_pauses_s <= slower_by_s / 2:
        return ""
    return f" Most of it is {_PHASES[phase]}: from {brief(old[phase])} to {brief(new[phase])} (mean)."


def _where_to_look(changed: Sequence[Change]) -> str:
    if not changed:
        return "Nothing that was recorded has changed: look at the data, uncommitted edits and the node's other work."
    named = [f"{c.key} {shortened(c.before)} -> {shortened(c.after)}" for c in changed[:_CHANGES_NAMED]]
    more = f" and {len(changed) - len(named)} more" if len(changed) > len(named) else ""
    return f"Start with what changed: {', '.join(named)}{more}."


def _lost_gpu_s(measure: Measure, outcome: Outcome) -> float | None:
    """Step time and throughput tell of one loss, so only the first of them that regressed is charged with it."""
    training, old, new = outcome.after.training, measure.before, measure.after
    first = next(one for one in outcome.measures if one.verdict == "regressed")
    if measure is not first or measure.key not in _SPEEDS or not (training and old and new):
        return None
    gpus = len(task_devices(outcome.after)) or training.set_up.world_size or 1
    return round(gpus * training.count * (training.mean_s or 0) * (1 - min(old, new) / max(old, new)), 3)


def _sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."
