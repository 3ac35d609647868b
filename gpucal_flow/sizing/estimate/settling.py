"""Decides when a job has shown its step time and its peak. Flat readings prove nothing: an idle GPU has them too."""

from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import Training, peers
from gpucal_flow.util.wording import counted

# A peak that has risen by less than this has not risen.
_SAME_PEAK = 1.01
# The peak must hold for the later half of the steps, and long enough for several of the driver's readings.
_HOLD_S, _HOLD_READINGS = 3.0, 3


class Settling:
    def __init__(self, least_steps: int) -> None:
        self._least_steps = least_steps
        self._peaks_mib: dict[str, float] = {}
        self._steps = self._rose_at_step = 0
        self._rose_at_s = self._stepped_at_s = 0.0

    def missing(self, recording: Recording, *, has_ended: bool = False) -> str | None:
        """What is still awaited, or None. It must see a snapshot every so often, in order."""
        training = recording.training or Training()
        if training.inference and not training.inference.has_marked_steps:  # it may be a training's first validation
            return "no optimizer step has completed; to calibrate an inference, call gc.step() after each batch"
        self._follow(recording, training)
        if not self._steps:
            return training.gap or "no optimizer step has completed"
        if self._steps < self._least_steps or training.p50_s is None:
            return f"only {counted(self._steps, 'step')} of {self._least_steps} completed"
        if recording.driver.state == "starting":
            return "the GPU's driver has not answered"
        # Up to the last step seen, so that a job which has stopped stepping gains nothing by waiting.
        held_s = self._stepped_at_s - self._rose_at_s
        is_brief = held_s < max(_HOLD_S, _HOLD_READINGS * (recording.interval_s or 0)) and not has_ended
        if is_brief or 2 * self._rose_at_step > self._steps:
            return f"memory has not settled in {counted(self._steps, 'step')}"
        return None

    def _follow(self, recording: Recording, training: Training) -> None:
        if not self._steps:  # the wait for the first step does not count
            self._rose_at_s = recording.duration_s
        steps = min(rank.count for rank in peers(training.ranks)) if training.ranks else training.count
        if steps > self._steps:
            self._stepped_at_s = recording.duration_s
        self._steps = steps
        peaks_mib = _peaks_mib(recording, training)
        if any(peak > _SAME_PEAK * self._peaks_mib.get(name, 0) for name, peak in peaks_mib.items()):
            self._peaks_mib, self._rose_at_step, self._rose_at_s = peaks_mib, steps, recording.duration_s


def _peaks_mib(recording: Recording, training: Training) -> dict[str, float]:
    """torch's own figures are exact, and leave a neighbour out. Without them, the driver's."""
    if training.peak_allocated_mib:
        return {"allocated": training.peak_allocated_mib, "reserved": training.peak_reserved_mib or 0}
    return {d.uuid: used.max for d in task_devices(recording) if (used := d.summary.get("memory_used_mib"))}
