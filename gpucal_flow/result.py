"""Profile: the public object over a Recording and its findings."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, NamedTuple

from gpucal_flow.diagnosis.failure import post_mortem
from gpucal_flow.diagnosis.rules import diagnose
from gpucal_flow.diagnosis.rules.collectives import with_waiting
from gpucal_flow.diagnosis.rules.conflicts import without_conflicts
from gpucal_flow.diagnosis.rules.too_short import too_short
from gpucal_flow.diagnosis.rules.totals import totals_of
from gpucal_flow.diagnosis.rules.waste import max_lost_gpu_s
from gpucal_flow.health.rules import RUN_RULES, health_findings
from gpucal_flow.model import codec, pickles, sharing
from gpucal_flow.model.findings import Finding, Status, apply_rules, capped, has_failed, ranked, status_of
from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recommendation import Recommendation
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.records import reading_records, step_records
from gpucal_flow.model.totals import Analysis, Totals
from gpucal_flow.report.build import build_report
from gpucal_flow.report.page import framed, inert_json, render_page
from gpucal_flow.report.payload import CARD, FILE, payload, xcom_payload
from gpucal_flow.report.text import summary_lines
from gpucal_flow.report.view import Report
from gpucal_flow.sizing.advice.next_time import fits_ending, recommend
from gpucal_flow.util.errors import describe, needs_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Snapshots come at least every 30 s. The page uses the same figure.
_SILENT_AFTER_S = 150


class Profile:
    """What the GPUs did during one run, and what gpucal makes of it.

    Get one from `gpucal_flow.profile()`, `gpucal_flow.check()` or `gpucal_flow.load()`.
    """

    # Worked out at its first use, unless it was stored.
    _analysis: Analysis | None = None

    def __init__(self, recording: Recording, findings: Sequence[Finding]) -> None:
        self._recording = recording
        self._findings = ranked(findings)
        self._stored: codec.Document | None = None

    @property
    def status(self) -> Status:
        """The worst of "pass", "unknown", "warn" and "fail". Work that failed or was killed is "fail"."""
        return status_of(self._recording, self._findings)

    @property
    def findings(self) -> list[Finding]:
        """Every verdict, the gravest first."""
        return list(self._findings)

    @property
    def devices(self) -> list[Device]:
        """The GPUs that the task could see, each with its `summary`, `series` and `gaps`."""
        return list(self._recording.devices)

    @property
    def totals(self) -> Totals:
        """What the run held, wasted and cost, with its energy, step time and MFU. None is unknown."""
        return _analysis_of(self).totals

    @property
    def recommendation(self) -> Recommendation | None:
        """What to ask for next time. None for a health check, and for a task that held no GPU."""
        return _analysis_of(self).recommendation

    def to_dict(self) -> dict[str, Any]:
        """The stored format: plain JSON types, which `gpucal_flow.load` opens again."""
        if self._stored:
            return copy.deepcopy(self._stored)
        document = codec.encode(*_parts(self))
        return sharing.with_content_id(document) if self._recording.is_check else document

    def to_html(self) -> str:
        """The report as one page that needs no network."""
        return render_page(payload(*_parts(self), FILE))

    def to_records(self) -> list[dict[str, Any]]:
        """A row for each time bucket of each GPU and of the host, ready for `pandas.DataFrame`.

        A metric's column holds the bucket's mean; `<metric>_min` and `<metric>_max` hold its range.
        Each row also names its `orchestrator`, `task`, `attempt`, `user`, `project` and `host`.
        """
        return reading_records(self._recording)

    def to_step_records(self) -> list[dict[str, Any]]:
        """The step times as a row for each training process, ready for `pandas.DataFrame`. Empty without steps.

        A row has the task's identity, `rank`, `gpu`, `steps`, `mean_s`, `p50_s`, `p90_s`, `longest_s`,
        `samples_per_s`, and the mean of each phase as `data_s`, `forward_s` and so on.
        """
        return step_records(self._recording)

    def plot(self) -> "Figure":
        """The charts as a matplotlib figure."""
        with needs_extra("plot", package="matplotlib", purpose="A figure"):
            from gpucal_flow.report.figure import draw_figure
        return draw_figure(self._recording, report_of(self))

    def __getstate__(self) -> codec.Document:
        """Pickled as the stored format, which stays readable when the classes inside it move or change."""
        return self.to_dict()

    def __setstate__(self, state: codec.Document) -> None:
        """Not through `restored`: a copy of a running task's profile is still of a running task."""
        document = pickles.document_of(state)
        self._recording, self._findings = codec.decode(document)
        self._stored, self._analysis = sharing.verified(document), codec.decode_analysis(document)

    def __str__(self) -> str:
        return "\n".join(line for _, line in summary_lines(report_of(self), notes=None))

    def __repr__(self) -> str:
        simulated = ", simulated" if self._recording.simulated else ""
        return f"<Profile {self.status}: {len(self.devices)} GPUs, {self._recording.duration_s:g} s{simulated}>"

    def _repr_html_(self) -> str:
        return framed(render_page(card_of(self)))


# For the adapters. These are functions so that Profile offers users only what the docs name.


def judge(recording: Recording, earlier: Sequence[Finding] = ()) -> Profile:
    """Apply the rules of a run. `earlier` findings, such as a gate's, stay unless the run has more to say."""
    recording = with_waiting(recording)
    own = [*health_findings(RUN_RULES, recording), *diagnose(recording)]
    own = capped([*own, *apply_rules([too_short], recording)], max_lost_gpu_s(recording))
    judged = {finding.id for finding in own}
    faulted = {(finding.id, finding.subject) for finding in own if finding.status in ("warn", "fail")}
    kept = (f for f in earlier if f.id not in judged or (f.status == "warn" and (f.id, f.subject) not in faulted))
    return _with_cause(recording, [*own, *kept])


def with_failure_cause(recording: Recording, findings: Sequence[Finding]) -> Profile:
    """For a killed task's last snapshot, whose findings were made while it ran."""
    findings = [finding for finding in findings if finding.topic != "failure"]
    if has_failed(recording) and not recording.hang:  # an inferred hang's advice is to inspect processes that are gone
        findings = [replace(finding, action=None) if finding.id == "hang" else finding for finding in findings]
    return _with_cause(recording, findings)


def _with_cause(recording: Recording, findings: Sequence[Finding]) -> Profile:
    def failure_cause(recording: Recording) -> list[Finding]:
        return post_mortem.failure_cause(recording, findings)

    return Profile(recording, without_conflicts([*findings, *apply_rules([failure_cause], recording)]))


def with_advice_of(node: Recording, job: Recording, findings: Sequence[Finding]) -> Profile:
    """A job's profile. Its totals are the job's, but a request is made for one node."""
    profile = Profile(job, findings)
    analysis = _analyse(node, findings, totals_of(job, findings))
    if advice := analysis.recommendation:
        analysis = replace(analysis, recommendation=replace(advice, message=f"{advice.message} That is for each node."))
    profile._analysis = analysis
    return profile


def restored(document: codec.Document) -> Profile:
    """A stored profile, with its figures as stored. A killed task's gets the cause and the advice of its ending."""
    recording, findings = codec.decode(document)
    lacks_a_cause = recording.state == "interrupted" and not any(f.id == "failure-cause" for f in findings)
    if lacks_a_cause or _fell_silent(recording):
        profile = with_failure_cause(replace(recording, state="interrupted"), findings)
    else:
        profile = Profile(recording, findings)
        # A result with a content id is written again as it was read. Keys added since would change the id.
        profile._stored = sharing.verified(document)
    stored = codec.decode_analysis(document)
    advice = stored and stored.recommendation
    if not stored or "recommendation" not in document or (advice and not fits_ending(advice, profile._recording)):
        # Through the codec, which refuses readings so absurd that their figures could not be opened again.
        worked_out = _analyse(profile._recording, profile._findings, stored.totals if stored else None)
        stored = codec.decode_analysis(to_plain(worked_out))
    profile._analysis = stored
    return profile


def _fell_silent(recording: Recording) -> bool:
    if recording.state != "running" or recording.started_at is None:
        return False
    age_s = (datetime.now(timezone.utc) - recording.started_at).total_seconds() - recording.duration_s
    return age_s > _SILENT_AFTER_S


def _analyse(recording: Recording, findings: Sequence[Finding], totals: Totals | None = None) -> Analysis:
    """The totals, unless they are given, and the recommendation. A fault here must not cost the readings."""
    try:
        totals = totals or totals_of(recording, findings)
        return Analysis(totals, recommend(recording, findings))
    except Exception as error:  # noqa: BLE001
        return Analysis(replace(totals or Totals(), gap=describe(error)))


def _analysis_of(profile: Profile) -> Analysis:
    profile._analysis = profile._analysis or _analyse(profile._recording, profile._findings)
    return profile._analysis


def _parts(profile: Profile) -> tuple[Recording, list[Finding], Analysis]:
    return profile._recording, profile._findings, _analysis_of(profile)


def with_totals(profile: Profile, totals: Totals) -> Profile:
    """The same run, with totals that its Recording alone cannot give, such as the sums of a task's parts."""
    counted = Profile(profile._recording, profile._findings)
    counted._analysis = _analyse(profile._recording, profile._findings, totals)
    return counted


def redacted(profile: Profile) -> Profile:
    document = sharing.redacted(codec.encode(*_parts(profile)))
    hidden = Profile(*codec.decode(document))
    hidden._analysis = codec.decode_analysis(document)
    return hidden


def recording_of(profile: Profile) -> Recording:
    return profile._recording


def report_of(profile: Profile) -> Report:
    return build_report(*_parts(profile))


def card_of(profile: Profile) -> codec.Document:
    return payload(*_parts(profile), CARD)


class CardText(NamedTuple):
    json: str
    is_live: bool


def card_text_of(profile: Profile) -> CardText:
    return CardText(inert_json(card_of(profile)), profile._recording.state == "running")


def xcom_of(profile: Profile) -> codec.Document:
    return xcom_payload(*_parts(profile))
