"""What the watchdog has found so far."""

from dataclasses import dataclass, field, replace

from gpucal_flow.diagnosis.rules.hangs import standing_hang
from gpucal_flow.model.hang import Hang, Stack
from gpucal_flow.model.recording import Recording
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.util.wording import duration

STOPPED_EXIT_CODE = 124  # as timeout(1)'s
_WHY = {"hang": "it made no progress for {}", "idle": "its GPUs were idle for {}"}


class WorkStoppedError(RuntimeError):
    """Raised by a block or a task that `stop_on` has ended. The message says why."""


@dataclass(frozen=True)
class Verdict:
    hang: Hang | None = None
    stacks: list[Stack] = field(default_factory=list)
    stopped_on: str | None = None
    stop_message: str | None = None

    @property
    def is_hung(self) -> bool:
        return self.hang is not None and self.hang.end_s is None

    @property
    def is_stuck(self) -> bool:
        """Whether it is hung with no sign of work, so that `stop_on` may end it."""
        return self.is_hung and not (self.hang and self.hang.is_busy)

    def stopping(self, reason: str, seconds: float) -> "Verdict":
        message = f'stop_on="{reason}" stopped the work: {_WHY[reason].format(duration(seconds))}'
        return replace(self, stopped_on=reason, stop_message=message)

    def added_to(self, recording: Recording) -> Recording:
        """Of a hang that the work got over, only its times are kept."""
        recording = replace(recording, hang=self.hang, stacks=self.stacks, stopped_on=self.stopped_on)
        if self.hang is None or standing_hang(recording):
            return recording
        end_s = recording.duration_s if self.hang.end_s is None else self.hang.end_s
        return replace(recording, hang=Hang(self.hang.start_s, end_s), stacks=[])


def shortest_timeout_s(settings: Settings) -> float:
    """The shortest time after which there may be something to say."""
    return min(settings.hang_after_s, settings.idle_after_s) if "idle" in settings.stop_on else settings.hang_after_s
