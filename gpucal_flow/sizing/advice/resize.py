"""What `autosize=True` decided for a task, how that changes its Context, and the words for it."""

import os
from dataclasses import replace
from typing import NamedTuple

from gpucal_flow.model.autosize import Autosize
from gpucal_flow.model.recording import Context
from gpucal_flow.sizing.advice.usage import DOUBTS, LONG_ENOUGH
from gpucal_flow.util.arguments import as_number
from gpucal_flow.util.wording import counted

# Read at a launch, which it must not hold up for long.
_HISTORY_TIMEOUT_S = 5

# Why the written request stands.
OUTCOMES = {
    "too-few-runs": "it needs three good runs with this request, and has {runs}",
    "out-of-memory": "a run outgrew its memory or was killed, so it needs three good runs again, and has {runs}",
    "fits": "its last {good_runs} leave nothing worth cutting",
    "retry": "a retry always gets it, in case the smaller one was too small",
    "no-request": "it names no CPUs and no memory",
    "no-history": "the earlier runs could not be read, or not in time",
    "not-applied": "{not_applied}",
}
NOT_COUNTED = {
    **{str(doubt): words for doubt, words in DOUBTS.items()},
    "short": f"it was too short to show its peak, which takes {LONG_ENOUGH}",
    "other-request": "it had another request, or ran in another way",
    "no-gpu": "it held no GPU",
    "simulated": "it was simulated",
}
_NOT_APPLIED = {
    "metaflow": "only `run` and `resume` can change it; a scheduler fixes a step's resources at deployment",
    "airflow": "the task does not run in a pod whose request gpucal could change",
}


class Resize(NamedTuple):
    outcome: str
    """"resized", or a key of OUTCOMES."""
    runs: int = 0
    cpus: float | None = None
    """None keeps what the user wrote, as it does for `memory_mib`."""
    memory_mib: float | None = None
    not_counted: str | None = None

    def for_attempt(self, *, is_retry: bool) -> "Resize":
        """A killed attempt seldom says why, so any retry goes back to the written request."""
        return Resize("retry", self.runs) if is_retry and self.outcome == "resized" else self


def history_timeout_s() -> float:
    name = "GPUCAL_AUTOSIZE_TIMEOUT"
    return as_number(name, os.environ.get(name) or _HISTORY_TIMEOUT_S, 0, 600)


def resized(context: Context, resize: Resize) -> Context:
    """`context` holds the written request. The result holds the one in force, and the written one in `autosize`."""
    return replace(
        context,
        requested_cpus=resize.cpus or context.requested_cpus,
        requested_memory_mib=resize.memory_mib or context.requested_memory_mib,
        autosize=Autosize(
            resize.outcome, context.requested_cpus, context.requested_memory_mib, resize.runs, resize.not_counted
        ),
    )


def has_less_memory(context: Context) -> bool:
    """Whether autosize gave the task less RAM than the user wrote."""
    written_mib = context.autosize and context.autosize.written_memory_mib
    return (context.requested_memory_mib or 0) < (written_mib or 0)


def announcement(context: Context) -> str:
    """A line for the task's log, before its work."""
    return "gpucal: {}. {}".format(*explain(context))


def explain(context: Context) -> tuple[str, str]:
    """What changed and why, as a title and a message."""
    autosize = context.autosize or Autosize("not-applied")
    good_runs = counted(autosize.runs, "good run")
    if autosize.outcome != "resized":
        why = OUTCOMES.get(autosize.outcome, "for a reason that this release does not know").format(
            runs=autosize.runs,
            good_runs=good_runs,
            not_applied=_NOT_APPLIED.get(context.orchestrator or "", "nothing could change it"),
        )
        if flaw := NOT_COUNTED.get(autosize.not_counted or ""):
            why += f". The last run does not count: {flaw}"
        return "Autosize left the request as it was written", f"{why[0].upper()}{why[1:]}."
    amounts = (
        (autosize.written_cpus, context.requested_cpus, "CPUs from {:g} to {:g}"),
        (autosize.written_memory_mib, context.requested_memory_mib, "memory from {:,.0f} to {:,.0f} MiB"),
    )
    cuts = [words.format(written, now) for written, now, words in amounts if written and now and now < written]
    return (
        f"Autosize cut {' and '.join(cuts) or 'the request'}",
        f"That covers the peaks of its last {good_runs}, with a margin. A retry gets the written request.",
    )
