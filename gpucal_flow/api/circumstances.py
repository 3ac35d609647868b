"""What only the work's own process knows of a run. It pickles, so that the sampler can judge the run too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from gpucal_flow.api.result import Profile, judge
from gpucal_flow.record.criteria import Criteria
from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Context, Recording, State
from gpucal_flow.record.training import Training
from gpucal_flow.training.merge import merged

_T = TypeVar("_T")


@dataclass(frozen=True)
class Gate:
    """What a run keeps of the check before it."""

    criteria: Criteria
    findings: list[Finding]
    simulated: bool


@dataclass(frozen=True)
class Circumstances:
    state: State
    error: str | None
    context: Context
    software: dict[str, str]
    training: list[Training]
    """Of each process."""
    gate: Gate | None

    def judge(self, recording: Recording) -> Profile:
        recording = replace(
            recording,
            state=self.state,
            error=self.error,
            context=self.context,
            software=self.software,
            training=merged(self.training, recording.duration_s),
        )
        if self.gate is None:
            return judge(recording)
        # The gate's thresholds and skipped checks hold for the run too.
        criteria = replace(self.gate.criteria, level=None)
        return judge(replace(recording, criteria=criteria, simulated=self.gate.simulated), self.gate.findings)

    def draw(self, draw: Callable[[Profile], _T], recording: Recording) -> _T:
        return draw(self.judge(recording))
