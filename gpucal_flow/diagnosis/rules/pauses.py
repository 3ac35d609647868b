"""One long time in which the GPUs stood still: before the work, amid it, or after it."""

from collections.abc import Iterator

from gpucal_flow.diagnosis.rules import evidence, hangs, idle_lines, regions, stalls
from gpucal_flow.diagnosis.rules.evidence import SETTLED_S, TimeSpan
from gpucal_flow.diagnosis.rules.waste import at_most_idle_s
from gpucal_flow.model.findings import Evidence, Finding
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import EVALUATION
from gpucal_flow.sizing.advice.host_usage import body_end_s
from gpucal_flow.util.wording import duration

# Of the run. Every job loads and saves something.
_MIN_SHARE = 0.2
# An idle GPU is not helped by evaluating less often.
_IDLE_EVALUATION = "Check that evaluation runs on the GPU. Move scoring on the CPU to a later step without a GPU."


def idle_start(recording: Recording) -> Iterator[Finding]:
    idle = evidence.idle_spans(recording)
    if idle and idle[0].start_s < evidence.slack_s(recording) and _is_long(idle[0], recording):
        title = f"No GPU work was done in the first {duration(idle[0].end_s)}"
        action = "Download and prepare in an earlier step without a GPU, or bake what is fetched into the image."
        yield _pause("idle-start", title, action, idle[0], recording)


def idle_tail(recording: Recording) -> Iterator[Finding]:
    idle = evidence.idle_spans(recording)
    if not idle or not evidence.lasts_to_the_end(idle[-1], recording):
        return
    # The saving of a Metaflow step's artifacts has its own rule, and other advice.
    tail = TimeSpan(idle[-1].start_s, min(idle[-1].end_s, body_end_s(recording)))
    if _is_long(tail, recording) and not any(hangs.hang(recording)):
        of_the_body = " of the step's body" if not evidence.lasts_to_the_end(tail, recording) else ""
        title = f"No GPU work was done in the last {duration(tail.length_s)}{of_the_body}"
        action = "Move the uploading and scoring that follow the training to a later step without a GPU."
        yield _pause("idle-tail", title, action, tail, recording)


def idle_middle(recording: Recording) -> Iterator[Finding]:
    """One long wait. Several evenly spaced ones are periodic stalls."""
    longest = max(evidence.inner_idle_spans(recording), key=lambda span: span.length_s, default=None)
    if longest and _is_long(longest, recording) and not _recurs(longest, recording):
        title = f"No GPU work was done for {duration(longest.length_s)}, from {duration(longest.start_s)} in"
        first = "" if regions.around([longest], recording) else "See in the log what ran then. "
        action = f"{first}Move it to a step without a GPU, or overlap it with the GPU's work."
        yield _pause("idle-middle", title, action, longest, recording)


def _recurs(span: TimeSpan, recording: Recording) -> bool:
    """Whether periodic stalls can account for it."""
    lost_s = span.length_s * evidence.gpus_kept_waiting(recording)
    return any((found.lost_gpu_s or 0) >= lost_s for found in stalls.periodic_stalls(recording))


def _is_long(span: TimeSpan, recording: Recording) -> bool:
    return span.length_s >= max(SETTLED_S, _MIN_SHARE * recording.duration_s)


def _pause(name: str, title: str, action: str, span: TimeSpan, recording: Recording) -> Finding:
    # While the work goes on, the share is not yet known.
    is_waste = evidence.is_the_tasks(recording) and recording.state != "running"
    facts: Evidence = {"start_s": span.start_s, "end_s": span.end_s}
    advice = None if idle_lines.is_explained(span, recording) else action
    if region := regions.around([span], recording):
        title, facts["region"] = f"{title}, {regions.during(region)}", region.name
        known = _IDLE_EVALUATION if region.name == EVALUATION else regions.action_for(region.name, recording)
        advice = known or advice
    return Finding(
        name,
        "warn" if is_waste else "info",
        title,
        f"That is {span.length_s / recording.duration_s:.0%} of the run.",
        advice,
        "code",
        evidence=facts,
        topic="usage",
        lost_gpu_s=at_most_idle_s(span.length_s * evidence.gpus_kept_waiting(recording), recording),
    )
