"""One node's profile, on its way into the job's."""

from dataclasses import dataclass

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import Training, peers


@dataclass(frozen=True)
class NodeProfile:
    name: str
    """Its host's, or "node 3" if that is not known."""
    recording: Recording
    findings: list[Finding]
    start_s: float = 0.0
    """In the job's time, once the clocks have been compared."""
    clock_offset_s: float = 0.0

    @property
    def end_s(self) -> float:
        return self.start_s + self.recording.duration_s

    @property
    def training(self) -> Training:
        return self.recording.training or Training()

    @property
    def ranks(self) -> list[int]:
        """The numbers of its ranks, if they are part of a larger group."""
        numbers = {rank.rank for rank in peers(self.training.ranks) if rank.rank is not None}
        numbers |= {state.rank for state in self.recording.hang.ranks} if self.recording.hang else set()
        return sorted(numbers) if (self.world_size or 0) > len(numbers) else []

    @property
    def world_size(self) -> int | None:
        """A job that hangs before its first step shows it only there."""
        return self.training.set_up.world_size or (self.recording.hang.world_size if self.recording.hang else None)
