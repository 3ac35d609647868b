"""Work that has stopped for good: in a collective, or with nothing running at all.

Where a watchdog followed the work, its verdict stands, and the readings only add to it. A log, an older profile and a
run outside Linux have the readings alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from gpucal_flow.diagnosis.rules import evidence, regions
from gpucal_flow.diagnosis.rules.evidence import HANG_S, TimeSpan
from gpucal_flow.diagnosis.rules.waits import Wait, wait_in, whole_waits
from gpucal_flow.diagnosis.rules.waste import at_most_idle_s
from gpucal_flow.model.busy import IDLE_PCT
from gpucal_flow.model.findings import Evidence, Finding
from gpucal_flow.model.hang import Hang
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.sizing.advice.host_usage import body_end_s
from gpucal_flow.util.wording import duration

# Where steps are known, the silence must dwarf the longest too.
_HANG_STEPS = 5
_QUIET_CORES, _QUIET_MIB_S = 0.05, 0.1
# More than logging writes.
_ACTIVE_DISK_MIB_S = 1.0
# After a collective times out, a launcher gives its workers 30 s to exit.
_EXIT_S = 60.0


def hang(recording: Recording) -> Iterator[Finding]:
    if standing := standing_hang(recording):
        yield _observed(standing, recording)
    elif recording.hang_after_s is None:
        yield from _inferred(recording)


def standing_hang(recording: Recording) -> Hang | None:
    """The watchdog's hang, unless the work got over it. Moving only to fail, as on a timeout, is not that."""
    hang = recording.hang
    if hang is None or evidence.has_succeeded(recording):
        return None
    if hang.end_s is None:
        return hang
    has_stepped = bool(recording.training and (recording.training.last_s or 0) > ((hang.start_s or 0) + hang.end_s) / 2)
    is_recent = body_end_s(recording) - hang.end_s <= min(_EXIT_S, recording.hang_after_s or _EXIT_S)
    return hang if recording.state == "failed" and is_recent and not has_stepped else None


def _observed(hang: Hang, recording: Recording) -> Finding:
    from gpucal_flow.diagnosis.rules.hang_text import described  # other tasks do not pay for the import

    found = hung_collective(recording)
    text = described(hang, recording.stacks, (_why(found[1]), found[1].culprit_evidence) if found else None)
    if hang.start_s is None:
        title = f"The job hung{text.waits_for}"
        return Finding("hang", "warn", title, text.message, text.action, evidence=text.evidence, topic="usage")
    span = TimeSpan(hang.start_s, hang.end_s or recording.duration_s)
    finding = _hang(span, text.message, text.action, {"start_s": hang.start_s, **text.evidence}, recording)
    return replace(finding, title=finding.title + text.waits_for)


def _inferred(recording: Recording) -> Iterator[Finding]:
    if found := hung_collective(recording):
        span, wait = found
        action = f"{_how_to_debug(wait, recording)} A shorter timeout for init_process_group ends a hang sooner."
        yield _hang(span, _why(wait), action, wait.culprit_evidence, recording)
        return
    min_s, training = _min_hang_s(recording), evidence.timed_training(recording)
    if min_s and training and training.last_s and _is_all_quiet(recording, recording.duration_s - min_s):
        why = f"No step has ended since step {training.count:,}, and nothing else is at work."
        yield _hang(TimeSpan(training.last_s, recording.duration_s), why, _how_to_debug(None, recording), {}, recording)


def hung_collective(recording: Recording) -> tuple[TimeSpan, Wait] | None:
    """A wait that has not ended, unless it is for a rank that is at work, on its GPU or on files."""
    if recording.hang_after_s is not None:
        hang = standing_hang(recording)
        span = TimeSpan(hang.start_s or 0, hang.end_s or recording.duration_s) if hang else None
        wait = span and wait_in(recording, span)
        return (span, wait) if span and wait else None
    spans, min_s = whole_waits(recording), _min_hang_s(recording)
    if not spans or not min_s or spans[-1].length_s < min_s or not evidence.may_be_a_hang(spans[-1], recording):
        return None
    if _is_using_the_disk(recording, recording.duration_s - HANG_S):
        return None
    wait = wait_in(recording, spans[-1])
    return (spans[-1], wait) if wait and (not wait.culprits or wait.culprits_idled) else None


def _min_hang_s(recording: Recording) -> float | None:
    """How long a hang must have lasted. None if the run or its steps rule one out."""
    training = recording.training
    longest_s = max((rank.longest_s or 0 for rank in training.ranks), default=0) if training else 0
    min_s = max(HANG_S, _HANG_STEPS * longest_s)
    since_s = body_end_s(recording) - ((training and training.last_s) or 0)
    return None if since_s < min_s or evidence.has_succeeded(recording) else min_s


def _why(wait: Wait) -> str:
    why = f"{wait.signs}, as when a collective waits for a peer."
    if wait.culprits:
        return f"{why} The wait seems to be for {wait.culprit_names}, which did no GPU work meanwhile."
    if wait.is_whole_job:
        return f"{why} Every rank is in one, so they called different collectives or cannot reach each other."
    return f"{why} No GPU here stands apart, so that peer may be on another node."


def _how_to_debug(wait: Wait | None, recording: Recording) -> str:
    whom = wait.culprit_process if wait and wait.culprits else "each rank"
    if recording.state == "running":
        return f"Run py-spy dump on {whom} to see whether it is stuck or only slow, and where."
    return f"Read the end of the log of {whom}. For its stack next time, call faulthandler.dump_traceback_later."


def _hang(span: TimeSpan, why: str, action: str, culprits: Evidence, recording: Recording) -> Finding:
    region = regions.around([span], recording)
    return Finding(
        "hang",
        "warn",
        f"The work seems to have hung for {duration(span.length_s)}{f', {regions.during(region)}' if region else ''}",
        why,
        action,
        evidence={"seconds": round(span.length_s, 1), **culprits},
        topic="usage",
        lost_gpu_s=at_most_idle_s(span.length_s * max(len(task_devices(recording)), 1), recording),
    )


def _is_using_the_disk(recording: Recording, from_s: float) -> bool:
    series = (one for key, one in recording.host.series.items() if key.startswith("disk_"))
    return any(median(one.between(from_s, recording.duration_s) or [0]) >= _ACTIVE_DISK_MIB_S for one in series)


def _is_all_quiet(recording: Recording, from_s: float) -> bool:
    host = recording.host
    quiet = [(device, "utilization_pct", IDLE_PCT) for device in task_devices(recording)]
    rates = [key for key in host.series if key.endswith("_mib_s")]
    for subject, key, limit in (*quiet, (host, "cpu_cores", _QUIET_CORES), *((host, r, _QUIET_MIB_S) for r in rates)):
        values = subject.series[key].between(from_s, recording.duration_s) if key in subject.series else []
        if not values or median(values) >= limit:
            return False
    return True
