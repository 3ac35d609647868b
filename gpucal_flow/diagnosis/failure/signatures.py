"""Known error messages, and the cause that each points to. To teach gpucal another, add a row."""

from typing import NamedTuple

from gpucal_flow.health.rules.verdicts import HARDWARE_ERROR


class Signature(NamedTuple):
    id: str
    """Stored as `root_error.signature`."""
    cause: str
    pattern: str
    """Searched for in an error's type and message, and never in a traceback's source lines."""
    action: str | None = None
    """In place of the cause's own advice."""
    is_symptom: bool = False
    """It follows from another process's error, which explains more if it can be found."""


_FIND_THE_KERNEL = "CUDA reports it at a later call: run with CUDA_LAUNCH_BLOCKING=1 to get the line that launched it"

# The first row that matches decides.
SIGNATURES = (
    Signature("uncorrectable-error", "hardware-fault", f"{HARDWARE_ERROR}|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE"),
    # Our own words for what a pod's status says.
    Signature("pod-oom-killed", "host-out-of-memory", r"\bThe pod was OOMKilled"),
    Signature("pod-evicted", "evicted", r"\bThe pod was evicted"),
    Signature("pod-deleted", "evicted", r"\bThe pod was deleted"),
    Signature("pod-deadline", "timeout", r"\bThe pod exceeded its activeDeadlineSeconds"),
    Signature(
        "vllm-kv-cache",
        "gpu-out-of-memory",
        r"(?i:larger than the (available KV cache memory|maximum number of tokens that can be stored in KV cache))"
        r"|No available memory for the cache blocks",
        "Lower vLLM's max_model_len, or raise its gpu_memory_utilization or tensor_parallel_size.",
    ),
    Signature(
        "vllm-free-memory",
        "gpu-out-of-memory",
        r"is less than desired GPU memory utilization",
        "Stop the other processes on this GPU, or lower vLLM's gpu_memory_utilization.",
    ),
    # TensorFlow and XLA use the same words for the host's memory as for a GPU's.
    Signature(
        "framework-host-memory",
        "host-out-of-memory",
        r"OOM when allocating tensor.{0,300}(device:CPU:|by allocator (mkl)?cpu)|DefaultCPUAllocator: ",
    ),
    Signature(
        "cuda-out-of-memory",
        "gpu-out-of-memory",
        r"(?i:\b(CUDA|HIP)[\w :']{0,40}[ ']out of memory)|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED|(torch|cuda|cuda\.memory)\.OutOfMemoryError",
    ),
    Signature(
        "xla-out-of-memory",
        "gpu-out-of-memory",
        r"(?i:RESOURCE[_ ]?EXHAUSTED.{0,200}(\bOOM\b|out of memory|(failed|trying) to allocate))"
        r"|OOM when allocating tensor|failed to allocate memory\s+\[\[",
    ),
    Signature(
        "shm-full",
        "shared-memory",
        r"(insufficient|out of) shared memory( \(shm\)|\. Please)|DataLoader worker .{0,30}killed by signal: Bus error"
        r"|(unable to (write to|resize) file|unable to allocate shared memory\(shm\) for file) </torch_"
        r"|(Error while creating shared memory segment|failed to extend) /dev/shm/nccl",
    ),
    Signature(
        "memory-error",
        "host-out-of-memory",
        r"\b(_Array|Arrow)?MemoryError(:|$)|Cannot allocate memory|std::bad_alloc|Detected \d+ oom[-_]kill event"
        r"|killed due to the node running low on memory",
    ),
    Signature(
        "no-kernel-image",
        "incompatible-build",
        r"no kernel image is available|CUDA_ERROR_NO_BINARY_FOR_GPU|(CUDA|HIP) error: invalid device function",
    ),
    Signature(
        "old-driver",
        "incompatible-build",
        r"driver version is insufficient for CUDA runtime|NVIDIA driver on your system is too old"
        r"|PTX was compiled with an unsupported toolchain",
        "Install a build for an older CUDA, or update the node's driver.",
    ),
    Signature(
        "cpu-build",
        "incompatible-build",
        r"Torch not compiled with CUDA enabled",
        "Install a build of PyTorch with CUDA; this one is for the CPU only.",
    ),
    Signature(
        "device-side-assert",
        "kernel-error",
        r"device-side assert triggered|CUDA_ERROR_ASSERT|, thread: \[\d+,\d+,\d+\] Assertion ",
        f"Look for an index or a label that is out of range. {_FIND_THE_KERNEL}, or run that batch on the CPU.",
    ),
    Signature(
        "illegal-access",
        "kernel-error",
        r"an illegal memory access was encountered|CUDA error: misaligned address|CUDA_ERROR_ILLEGAL_ADDRESS",
        f"{_FIND_THE_KERNEL}, and under compute-sanitizer to get the kernel.",
    ),
    Signature("no-space", "disk-full", r"\[Errno (28|122)\] |No space left on device \(os error 28\)"),
    # The readings decide: a handle needs memory outside PyTorch's allocator.
    Signature(
        "library-not-initialized",
        "unknown",
        r"CU(BLAS|DNN)_STATUS_NOT_INITIALIZED|CUSOLVER_STATUS_INTERNAL_ERROR.{0,30}cusolverDnCreate",
        "Check the GPU's free memory at that moment, then that the CUDA libraries match the framework's build.",
    ),
    Signature("task-timeout", "timeout", r"Step \w+ timed out after \d+ hours|\bAirflowTaskTimeout\b"),
    Signature(
        "sigkill",
        "unknown",
        r"Root Cause \(first[^=]{0,500}?exitcode +: -9\b|(with signal|died with <Signals\.) ?SIGKILL|by signal: Killed"
        r"|exit (code|status) (137|-9)\b|exits with return code = -9\b",
        "Look for an out-of-memory kill, an eviction or a preemption in the node's and the scheduler's logs.",
    ),
    Signature(
        "segfault",
        "unknown",
        r"Root Cause \(first[^=]{0,500}?exitcode +: -11\b|(with signal|died with <Signals\.) ?SIGSEGV"
        r"|Segmentation fault|exit (code|status) 139\b",
        "Native code crashed. Run with PYTHONFAULTHANDLER=1 to get the Python line that called it.",
    ),
    Signature(
        "nccl-invalid-usage",
        "exception",
        r"ncclInvalid(Usage|Argument)|Duplicate GPU detected",
        "Check that each rank has a GPU of its own, and run with NCCL_DEBUG=WARN for NCCL's reason.",
    ),
    Signature(
        "port-in-use",
        "exception",
        r"\bEADDRINUSE\b|[Aa]ddress already in use",
        "Another process listens on that port. Use another port: for PyTorch, set MASTER_PORT or --master-port.",
    ),
    Signature(
        "collective-timeout",
        "peer-failure",
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (send|recv) operation"
        r"|ProcessGroupNCCL's watchdog got stuck",
        "Look at the rank that failed first, or that never reached this collective: those that report it only "
        "waited. If it recurs at the same step, the ranks disagree on their collectives.",
        is_symptom=True,
    ),
    Signature(
        "peer-lost",
        "peer-failure",
        r"nccl(Remote|System)Error|NCCL error.{0,200}(remote process exited|unhandled system error)"
        r"|NCCL communicator was aborted|gloo/transport.{0,200}(Connection (closed|reset)|Read error|Broken pipe)"
        r"|\bDist(Network|Store)Error\b|\bRendezvous(Connection|Timeout)Error\b",
        is_symptom=True,
    ),
    # These come from the code, the driver and the hardware alike.
    Signature(
        "cuda-error",
        "unknown",
        r"\b(CUDA|HIP|cuDNN|NCCL) error\b|\bCUDA_ERROR_[A-Z]|CUDA (unknown error|driver initialization failed)"
        r"|Unexpected error from cudaGetDeviceCount",
        "Run with CUDA_LAUNCH_BLOCKING=1 to get the call that failed, and run `gpucal check` on this node.",
    ),
    Signature(
        "stopped",
        "unknown",
        r"Root Cause \(first[^=]{0,500}?exitcode +: -(15|2)\b|(with signal|died with <Signals\.) ?SIG(TERM|INT)"
        r"|\b(KeyboardInterrupt|AirflowTaskTerminated|SignalException)\b|exit (code|status) (130|143)\b",
        "It was told to stop: by a person, a time limit or a preemption. The scheduler's log says which.",
        is_symptom=True,
    ),
    Signature(
        "child-failed",
        "unknown",
        r"\b(ChildFailedError|CalledProcessError|ProcessExitedException|BrokenProcessPool|EngineDeadError)\b"
        r"|\bSystemExit(: -?\d+)?$"  # with a message, it is the work's own error
        r"|Root Cause \(first observed|Engine (core initialization failed|process failed to start)"
        r"|WorkerProc initialization failed|(DataLoader worker .{0,80}|Pin memory thread )exited unexpectedly"
        r"|\bexit code -?\d+",
        "The error itself is in the log of the process that failed.",
        is_symptom=True,
    ),
)
BY_ID = {signature.id: signature for signature in SIGNATURES}
