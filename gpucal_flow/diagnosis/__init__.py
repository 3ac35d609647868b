"""Is the step using its GPUs well? Pure rules over a Recording, one topic a file."""

from gpucal_flow.diagnosis import idleness, memory
from gpucal_flow.record.findings import Rule

RULES: tuple[Rule, ...] = (idleness.gpu_idle, idleness.gpu_unused, memory.memory_near_limit)
