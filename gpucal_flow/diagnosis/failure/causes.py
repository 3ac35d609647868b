"""The causes of a failure: whose fault each is, whether a retry can help, and what to do."""

from typing import NamedTuple

from gpucal_flow.model.findings import Blame


class Cause(NamedTuple):
    because: str
    blame: Blame | None
    retry_helps: str
    """One of "yes", "elsewhere", "no" and "unknown"."""
    action: str


RETRY_ADVICE = {
    "yes": "A retry can help.",
    "elsewhere": "A retry can help, on another node.",
    "no": "A retry will not help.",
}

# The keys are stored as the finding's `cause`.
CAUSES = {
    "lost-gpu": Cause("a GPU was lost", "hardware", "elsewhere", ""),
    "hardware-fault": Cause("of a hardware fault", "hardware", "elsewhere", ""),
    "passing-fault": Cause("of a transient fault in a GPU", "hardware", "yes", ""),
    "gpu-out-of-memory": Cause("the GPU ran out of memory", "code", "no", "Lower the batch size, or use a larger GPU."),
    "host-out-of-memory": Cause(
        "the host ran out of memory", "code", "no", "Ask for more, or use fewer loader workers."
    ),
    "shared-memory": Cause("shared memory (/dev/shm) was full", "environment", "no", ""),
    "disk-full": Cause(
        "a disk was full", "environment", "unknown", "Ask for more disk space, or keep fewer checkpoints and caches."
    ),
    "incompatible-build": Cause(
        "its software was not built for this GPU or driver",
        "environment",
        "no",
        "Install a build for this GPU's architecture, or add it to TORCH_CUDA_ARCH_LIST and rebuild the extension.",
    ),
    "application-xid": Cause("of a bug in GPU code", "code", "no", "Find the kernel with CUDA_LAUNCH_BLOCKING=1."),
    "kernel-error": Cause("of a bug in GPU code", "code", "no", ""),
    "node-setup": Cause("CUDA could not start on this node", "environment", "elsewhere", ""),
    "peer-failure": Cause(
        "another rank or the network failed",
        "environment",
        "yes",
        "Look at the rank that failed first, perhaps on another node. NCCL_DEBUG=WARN logs network errors.",
    ),
    "evicted": Cause(
        "its pod was evicted or deleted",
        "environment",
        "yes",
        "The pod's events say why. Give the task retries, and have it resume from a checkpoint.",
    ),
    "hang": Cause(
        "it hung",
        None,
        "unknown",
        "Its log shows where it last was. Give init_process_group a short timeout, so that a hung collective raises.",
    ),
    "idle": Cause(
        "its GPUs were idle",
        "code",
        "unknown",
        "Move what it was doing to a step without GPUs. If that wait is expected, raise idle_after_s.",
    ),
    "timeout": Cause(
        "it timed out",
        None,
        "unknown",
        "See in its log where it was. If it was still making progress, raise the time limit.",
    ),
    "exception": Cause("of its own error", "code", "no", "A retry helps only if that error is transient."),
    "unknown": Cause("", None, "unknown", "See the task's log."),
}
