"""Says on the card what `autosize=True` did to the task's request."""

from collections.abc import Iterator

from gpucal_flow.model.findings import Evidence, Finding
from gpucal_flow.model.recording import Recording
from gpucal_flow.sizing.advice.resize import explain


def autosize(recording: Recording) -> Iterator[Finding]:
    if (record := recording.context.autosize) is not None:
        evidence: Evidence = {"outcome": record.outcome, "runs": record.runs}
        yield Finding("autosize", "info", *explain(recording.context), evidence=evidence, topic="usage")
