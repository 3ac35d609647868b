"""Whose a Slurm job is and what it was given, from the variables that sbatch and srun set."""

from collections.abc import Mapping
from dataclasses import replace

from gpucal_flow.model.recording import Context
from gpucal_flow.util.errors import one_line

# Longer than this is not Slurm's.
_MAX_DIGITS = 12


def with_slurm_request(context: Context, environment: Mapping[str, str]) -> Context:
    """An orchestrator's own request comes first. The GPUs are known from the variable that assigns them."""
    if context.orchestrator or "SLURM_JOB_ID" not in environment:
        return context
    user, account = (one_line(environment.get(f"SLURM_JOB_{name}", "")) or None for name in ("USER", "ACCOUNT"))
    context = replace(context, user=user, project=account)

    def count(name: str) -> int:
        text = environment.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else 0

    if (nodes := count("STEP_NUM_NODES")) > 1:  # under srun
        job = one_line(environment["SLURM_JOB_ID"])
        context = replace(context, job_id=job, node_index=count("NODEID"), node_count=nodes)
    visible = environment.get("CUDA_VISIBLE_DEVICES", environment.get("ROCR_VISIBLE_DEVICES"))
    if visible is not None and visible.count(",") + 1 < count("GPUS_ON_NODE"):
        return context  # the job's script shares its GPUs out among several commands
    tasks = max(count("NTASKS"), count("JOB_NUM_NODES"), 1)
    return replace(
        context,
        scheduler="slurm",
        task_count=tasks,
        requested_cpus=count("CPUS_PER_TASK") or (count("CPUS_ON_NODE") if tasks == 1 else 0) or None,
        requested_memory_mib=count("MEM_PER_NODE") or count("MEM_PER_CPU") * count("CPUS_ON_NODE") or None,
    )
