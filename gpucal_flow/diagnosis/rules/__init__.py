"""Is the step using its GPUs well? Pure rules over a Recording, one topic a file."""

from collections.abc import Iterable

from gpucal_flow.diagnosis.rules import (
    autosize,
    hangs,
    idle_lines,
    idleness,
    inference,
    memory,
    pauses,
    phases,
    saturation,
    saving,
    settings,
    stalls,
    waiting,
)
from gpucal_flow.model.findings import Finding, Rule, apply_rules
from gpucal_flow.model.recording import Recording

RULES: tuple[Rule, ...] = (
    phases.input_bound,
    phases.slow_optimizer,
    phases.straggler,
    phases.step_overhead,
    inference.model_reloaded,
    inference.padding_waste,
    inference.batch_of_one,
    inference.autograd_on,
    inference.fp32_inference,
    hangs.hang,
    waiting.waiting_ranks,
    stalls.periodic_stalls,
    pauses.idle_start,
    pauses.idle_middle,
    pauses.idle_tail,
    saving.artifact_saving,
    saturation.cpu_throttled,
    saturation.sms_idle,
    saturation.tensor_cores_idle,
    idleness.gpu_idle,
    idleness.gpu_unused,
    idleness.gpu_underused,
    memory.memory_near_limit,
    memory.memory_leak,
    memory.memory_fragmented,
    memory.memory_underused,
    autosize.autosize,
)


def diagnose(recording: Recording) -> list[Finding]:
    found = apply_rules(RULES, recording)
    if any(finding.id in ("hang", "waiting-ranks") and finding.status == "warn" for finding in found):
        # It would only ask what the GPUs waited for.
        found = [finding for finding in found if finding.id != "gpu-underused"]

    def set_up(recording: Recording) -> list[Finding]:
        return settings.observed_advice(recording, found)

    def idle_line(recording: Recording) -> Iterable[Finding]:
        return idle_lines.idle_line(recording, found)

    found += apply_rules([set_up], recording)
    return [*found, *apply_rules([idle_line], recording)]
