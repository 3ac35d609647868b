"""The cause of a failure, from an exception's whole chain and from a command's output."""

import builtins
import subprocess
import sys
from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.diagnosis.failure.causes import CAUSES
from gpucal_flow.diagnosis.failure.post_mortem import failure_cause
from gpucal_flow.diagnosis.failure.root_error import MAX_OUTPUT_CHARS, failure_of, failure_of_command
from gpucal_flow.diagnosis.failure.signatures import SIGNATURES
from gpucal_flow.model.conditions import NodeCondition
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Context
from gpucal_flow.result import judge
from tests.support import simulation
from tests.support.failures import HEALTHY, error, failed, of_exception, of_output, printed, raised, torch_oom

GPU_OOM, HOST_OOM, PEER = "gpu-out-of-memory", "host-out-of-memory", "peer-failure"
OOM = torch_oom()
WATCHDOG = (
    "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE, NumelIn=1, "
    "NumelOut=1, Timeout(ms)=600000) ran for 600020 milliseconds before timing out."
)
NCCL = "NCCL error in: NCCLUtils.cpp:77, {}, NCCL version 2.27.3\n{}\nLast error:\n{}"
REMOTE = NCCL.format("remote process exited or there was a network error", "ncclRemoteError: A call failed", "")
SYSTEM = NCCL.format("unhandled system error", "ncclSystemError: System call (e.g. socket, malloc) failed", "{}")
TENSORFLOW = (
    'Graph execution error:\n\nDetected at node dense/MatMul defined at (most recent call last):\n  File "t.py", '
    "line 9, in <module>\n\nOOM when allocating tensor with shape[9,9] and type float on "
    "/job:localhost/replica:0/task:0/device:{}\n\t [[{{{{node dense/MatMul}}}}]]"
)
KV_CACHE = (
    "To serve at least one request with the model's max seq len (131072), (16.00 GiB KV cache is needed, which is "
    "larger than the available KV cache memory (9.10 GiB). Try increasing `gpu_memory_utilization`"
)
CUBLAS = "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
BUS_ERROR = (
    "DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that dataloader's workers are out of "
    "shared memory. Please try to raise your shared memory limit."
)
TIMEOUT = "Step train timed out after 0 hours, 10 minutes, 0 seconds\nStack when the timeout was raised:\n>      {}"
DIST, TF = "torch.distributed.DistBackendError", "tensorflow.python.framework.errors_impl.ResourceExhaustedError"

# The exception's class, its message, the cause, and words of the advice.
MESSAGES = [
    ("torch.OutOfMemoryError", OOM, GPU_OOM, "batch size"),
    ("RuntimeError", "The pod was OOMKilled", HOST_OOM, "Ask for more"),
    ("RuntimeError", "The pod was evicted: The node was low on resource: memory.", "evicted", "A retry can help"),
    ("RuntimeError", "The pod was deleted", "evicted", "A retry can help"),
    ("RuntimeError", "The pod exceeded its activeDeadlineSeconds", "timeout", "time limit"),
    ("RuntimeError", "HIP out of memory. Tried to allocate 2.00 GiB", GPU_OOM, "batch size"),
    (
        DIST,
        NCCL.format("unhandled cuda error", "ncclUnhandledCudaError", "Cuda failure 2 'out of memory'"),
        GPU_OOM,
        "",
    ),
    ("jax.errors.JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8GiB.", GPU_OOM, ""),
    (TF, TENSORFLOW.format("GPU:0 by allocator GPU_0_bfc"), GPU_OOM, ""),
    (TF, TENSORFLOW.format("CPU:0 by allocator cpu"), HOST_OOM, ""),
    ("ValueError", KV_CACHE, GPU_OOM, "max_model_len"),
    ("ValueError", "Free memory on device is less than desired GPU memory utilization (0.9)", GPU_OOM, "other process"),
    ("numpy._core._exceptions._ArrayMemoryError", "Unable to allocate 7.28 TiB for an array", HOST_OOM, ""),
    ("RuntimeError", "CUDA error: uncorrectable ECC error encountered", "hardware-fault", "another node"),
    (DIST, WATCHDOG, PEER, "failed first"),
    (DIST, REMOTE, PEER, "A retry can help"),
    (DIST, SYSTEM.format("socketStartConnect: Connect to 192.0.2.1<5> failed"), PEER, "failed first"),
    (DIST, SYSTEM.format("Error while creating shared memory segment /dev/shm/nccl-a"), "shared-memory", "shm-size"),
    (
        DIST,
        NCCL.format("invalid usage", "ncclInvalidUsage: invalid usage", "Duplicate GPU detected"),
        "exception",
        "own",
    ),
    ("RuntimeError", BUS_ERROR, "shared-memory", "shm-size"),
    ("RuntimeError", "unable to write to file </torch_7_1>: No space left on device (28)", "shared-memory", ""),
    ("OSError", "[Errno 28] No space left on device", "disk-full", "disk"),
    ("torch.AcceleratorError", "CUDA error: an illegal memory access was encountered", "kernel-error", "sanitizer"),
    ("RuntimeError", "CUDA error: device-side assert triggered", "kernel-error", "CUDA_LAUNCH_BLOCKING=1"),
    (
        "RuntimeError",
        "CUDA error: no kernel image is available for execution on the device",
        "incompatible-build",
        "arch",
    ),
    (
        "RuntimeError",
        "The NVIDIA driver on your system is too old (found version 11040)",
        "incompatible-build",
        "driver",
    ),
    ("AssertionError", "Torch not compiled with CUDA enabled", "incompatible-build", "CPU only"),
    ("metaflow.plugins.timeout_decorator.TimeoutException", TIMEOUT.format(f"# {OOM}"), "timeout", "time limit"),
    ("airflow.sdk.exceptions.AirflowTaskTimeout", "Timeout, PID: 7", "timeout", "time limit"),
    ("RuntimeError", CUBLAS, "unknown", "free memory"),
    ("RuntimeError", "CUDA error: unspecified launch failure", "unknown", "gpucal check"),
    ("ProcessExitedException", "process 1 terminated with signal SIGKILL", "unknown", "out-of-memory kill"),
    ("ProcessExitedException", "process 1 terminated with signal SIGSEGV", "unknown", "PYTHONFAULTHANDLER"),
    ("RuntimeError", "Engine core initialization failed. See root cause above.", "unknown", "log"),
    ("airflow.sdk.exceptions.AirflowTaskTerminated", "Task received SIGTERM signal", "unknown", "told to stop"),
    ("grpc.RpcError", "RESOURCE_EXHAUSTED: quota for allocations exceeded", "exception", ""),
    ("triton.OutOfResources", "out of resource: shared memory, Required: 131072", "exception", ""),
    ("py4j.Py4JJavaError", "java.lang.OutOfMemoryError: Java heap space", "exception", ""),
    ("KeyError", "'label'", "exception", ""),
    ("RuntimeError", "python train.py failed: CUDA out of memory", GPU_OOM, ""),
    ("RuntimeError", "cmd: sh run.sh gave [Errno 28] No space left on device", "disk-full", ""),
    ("torch.distributed.DistNetworkError", "port: 29500, code: -98, name: EADDRINUSE", "exception", "another port"),
    ("OSError", "[Errno 98] Address already in use", "exception", "another port"),
]


def cause_both_ways(exception):
    """It must be the same under `gc.profile` as for a command that prints it."""
    causes = {finding.evidence["cause"] for finding in (of_exception(exception), of_output(printed(exception)))}
    assert len(causes) == 1, causes
    return causes.pop()


@pytest.mark.parametrize(("kind", "message", "cause", "advice"), MESSAGES, ids=[m[1][-40:] for m in MESSAGES])
def test_each_message_gives_its_cause_from_an_exception_and_from_a_commands_output(kind, message, cause, advice):
    exception = error(kind, message)
    for finding in (of_exception(exception), of_output(printed(exception)), of_output(f"{kind}: {message}\n")):
        assert (finding.status, finding.evidence["cause"], finding.blame) == ("fail", cause, CAUSES[cause].blame)
        assert advice in finding.action


def test_every_row_of_the_table_has_an_example_and_a_known_cause():
    assert {failure_of(error(*row[:2])).root.signature for row in MESSAGES} - {None} == {s.id for s in SIGNATURES}
    assert {signature.cause for signature in SIGNATURES} <= CAUSES.keys()


def step(message=OOM):
    raise RuntimeError(message)


def from_cause():
    raise ValueError("training failed") from raised(step)


def from_clean_up():
    try:
        step()
    finally:
        {}["checkpoint"]


def in_a_note():
    exception = ValueError("training failed")
    exception.add_note(f"worker 2 said: {OOM}")
    raise exception


def in_a_group():
    inner = builtins.ExceptionGroup("inner", [raised(from_cause)])
    raise builtins.ExceptionGroup("workers", [KeyError("a"), inner, raised(lambda: step("other"))])


def caught_and_done_with():
    try:
        step()
    except RuntimeError as caught:
        assert "CUDA out of memory" in str(caught)  # noqa: PT017
    {"CUDA out of memory": 1}["label"]


def retried_in_the_handler():
    try:
        step()
    except RuntimeError:
        step("the labels are missing")


def disowned():
    try:
        step()
    except RuntimeError:
        raise ValueError("no such shard") from None


NEEDS_311 = pytest.mark.skipif(sys.version_info < (3, 11), reason="notes and groups came with Python 3.11")


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (from_cause, GPU_OOM),
        (from_clean_up, GPU_OOM),
        pytest.param(in_a_note, GPU_OOM, marks=NEEDS_311),
        pytest.param(in_a_group, GPU_OOM, marks=NEEDS_311),
        (caught_and_done_with, "exception"),
        (retried_in_the_handler, "exception"),
        (disowned, "exception"),
    ],
)
def test_the_whole_chain_is_read_and_an_error_that_was_handled_is_no_cause(work, cause):
    assert cause_both_ways(raised(work)) == cause


def test_the_underlying_error_is_quoted_and_stored_as_one_line():
    profile = failed(failure_of(raised(from_cause)))
    stored = profile.to_dict()
    assert (stored["error"], stored["root_error"]["signature"]) == ("ValueError: training failed", "cuda-out-of-memory")
    assert len(stored["root_error"]["text"]) == 300
    assert 'The underlying error was "RuntimeError: CUDA out of memory.' in profile.findings[0].message


def test_a_chain_that_loops_or_cannot_be_printed_still_gives_a_failure():
    class Hostile(Exception):
        __notes__ = 7

        def __str__(self):
            raise TypeError

    first, second = KeyError("a"), RuntimeError(OOM)
    first.__cause__, second.__cause__ = second, first
    assert failure_of(first).root.signature == "cuda-out-of-memory"
    assert failure_of(Hostile()).error == "Hostile"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (f"raise RuntimeError({OOM!r})", GPU_OOM),
        (f"{{{OOM!r}: 1}}['label']", "exception"),
        (f"import os; os._exit(3)  # {OOM}", "unknown"),
    ],
    ids=["its error", "another error", "no error"],
)
def test_a_real_childs_captured_output_is_read_and_its_command_line_is_not(code, cause):
    exception = raised(lambda: subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, check=True))
    assert of_exception(exception).evidence["cause"] == cause


def ranked(rank, exception):
    return "".join(f"[rank{rank}]: {line}\n" for line in printed(exception).splitlines())


def launcher(exit_code, other_exit_code=-15):
    entry = "[0]:\n  rank      : {} (local_rank: 0)\n  exitcode  : {} (pid: 7)\n  traceback : N/A\n"
    root = f"Root Cause (first observed failure):\n{entry.format(1, exit_code)}"
    message = f"\n=====\ntrain.py FAILED\n-----\nFailures:\n{entry.format(0, other_exit_code)}-----\n{root}====="
    return printed(error("torch.distributed.elastic.multiprocessing.errors.ChildFailedError", message))


HANDLED, OWN, LOST = printed(RuntimeError(OOM)), printed(KeyError("label")), error(DIST, REMOTE)
ABORT = f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {WATCHDOG}\nframe #0: a\n"
ENGINE = "".join(
    f"\x1b[1;36m(EngineCore_DP0 pid=9)\x1b[0;0m ERROR 06-26 09:27:15 [core.py:519] {line}\n"
    for line in printed(ValueError(KV_CACHE)).splitlines()
)
LOGGED = "ERROR:root:batch 64 is too large\n"
ASSERT = "CUDA error: device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
OUTPUTS = {
    "a logged traceback that was survived": (f"{LOGGED}{HANDLED}accuracy below threshold\n", "unknown"),
    "a logged traceback at the end": (LOGGED + HANDLED, GPU_OOM),
    "a logged traceback that is raised again": (f"{LOGGED}{HANDLED}{HANDLED}bye\n", GPU_OOM),
    "a logged message of several lines": (LOGGED + printed(RuntimeError(ASSERT)), "kernel-error"),
    "a logged traceback and the launcher's": (f"{LOGGED}{HANDLED}ERROR:torch:failed\n{launcher(1)}", GPU_OOM),
    "nothing": ("", "unknown"),
    "a usage message": ("usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --x\n", "unknown"),
    "a C program": ("step 1\nCUDA error: out of memory\nmake: *** [train] Error 1\n", GPU_OOM),
    "after a progress bar": (f" 10%|#  | 1/10\r 20%|## | 2/10{HANDLED}", GPU_OOM),
    "a warning": (f"UserWarning: {OOM}\nno such file\n", "unknown"),
    "a recovery": ("CUDA out of memory, retrying with batch size 8\nno such file\n", "unknown"),
    "a line long before the end": (f"{OOM}\n" + "step\n" * 20, "unknown"),
    "a logged traceback long before the end": (HANDLED + "step\n" * 50, "unknown"),
    "a logged traceback before another": (f"{HANDLED}step\n{OWN}", "exception"),
    "a logged line before another error": (f"{OOM}\n{OWN}", "exception"),
    "a logged traceback and a recovery": (f"{HANDLED}WARNING: retrying with batch size 8\n", "unknown"),
    "a logged traceback before a printed error": (f"{HANDLED}step\nValueError: no shard\n", "exception"),
    "W&B's summary at exit": (HANDLED + "wandb: loss 0.1\n" * 50, GPU_OOM),
    "noise at exit": (f"{HANDLED}Exception ignored in: <function __del__>\n{OWN}", GPU_OOM),
    "one rank's OOM": (ranked(1, RuntimeError(OOM)) + ranked(0, LOST) + launcher(1), GPU_OOM),
    "one rank's own error": (ranked(1, KeyError("label")) + ranked(0, LOST) + launcher(1), "exception"),
    "ranks without prefixes": (HANDLED + printed(LOST) + launcher(1), GPU_OOM),
    "a rank's handled OOM": (HANDLED + ranked(1, KeyError("label")) + launcher(1), "exception"),
    "a peer on another node": (ranked(0, LOST) + launcher(1), PEER),
    "the watchdog's abort": (ABORT * 2 + launcher(-6), PEER),
    "a rank that the launcher had to kill": (ranked(1, RuntimeError(OOM)) + launcher(1, -9), GPU_OOM),
    "a killed rank": (HANDLED + ranked(0, LOST) + launcher(-9), "unknown"),
    "vLLM's engine": (ENGINE + printed(RuntimeError("Engine core initialization failed. See above")), GPU_OOM),
    "beyond the limit": (HANDLED + " " * MAX_OUTPUT_CHARS, "unknown"),
}


@pytest.mark.parametrize("case", OUTPUTS)
def test_only_the_error_that_ended_a_command_counts(case):
    output, cause = OUTPUTS[case]
    assert of_output(output).evidence["cause"] == cause


def test_no_evidence_blames_nobody_and_what_a_killed_command_printed_is_none():
    for finding in (of_output(""), of_output(HANDLED, 137), of_exception(SystemExit(2))):
        assert (finding.evidence["cause"], finding.blame) == ("unknown", None)
        assert finding.title.endswith("the cause is unknown")
    assert (failure_of_command(0, HANDLED), failure_of(SystemExit(0))) == (None, None)


def test_a_killed_rank_is_named_and_is_host_memory_only_with_evidence():
    output = ranked(0, LOST) + launcher(-9)
    finding = of_output(output)
    assert (finding.title, finding.evidence["rank"]) == ("The task was killed; the cause is unknown", 1)
    for evidence in ({"condition": NodeCondition(oom_kills=1)}, {"memory_limit_mib": 21_000}):
        recording = replace(HEALTHY, host=replace(HEALTHY.host, **evidence))
        assert of_output(output, 1, recording).evidence["cause"] == HOST_OOM


def test_cublas_that_cannot_start_is_judged_by_the_readings():
    full = of_exception(RuntimeError(CUBLAS), simulation.recording("memory-near-limit"))
    empty = of_exception(RuntimeError(CUBLAS), simulation.recording("idle"))
    assert (full.evidence["cause"], empty.evidence["cause"]) == (GPU_OOM, "unknown")
    assert all("often means that no GPU memory" in finding.message for finding in (full, empty))


def test_a_node_on_which_cuda_cannot_start_explains_only_an_error_of_cudas():
    def cause(error):
        prohibited = Finding("compute-mode", "fail", "GPU 0 accepts no work", blame="environment")
        return failure_cause(replace(HEALTHY, state="failed", error=error), [prohibited])[0].evidence["cause"]

    assert cause("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable") == "node-setup"
    assert cause("KeyError: 'label'") == "unknown"


def test_fragmentation_comes_first_only_if_the_request_would_have_fitted():
    finding = of_exception(RuntimeError(torch_oom("2.00 GiB", "48.00 GiB", "29.00 GiB")))
    assert (finding.evidence["cause"], finding.evidence["fragmented_mib"]) == (GPU_OOM, 29 * 1024)
    assert ("expandable_segments" in finding.action, "larger GPU" in finding.action) == (True, False)
    assert "fragmented_mib" not in of_exception(RuntimeError(torch_oom("64.00 GiB", "48.00 GiB", "29.00 GiB"))).evidence


@pytest.mark.parametrize(("orchestrator", "words"), [("metaflow", "shared_memory"), ("airflow", "emptyDir")])
def test_shared_memory_is_enlarged_in_the_orchestrators_words(orchestrator, words):
    recording = replace(HEALTHY, context=Context(orchestrator), host=replace(HEALTHY.host, shm_total_mib=64))
    finding = of_exception(RuntimeError(BUS_ERROR), recording)
    assert (finding.blame, words in finding.action, "64 MiB" in finding.message) == ("environment", True, True)


def hung(**changes):
    def spin(reading):
        spinning = {"utilization_pct": 100, "power_w": 120, "sm_activity_pct": 9}
        spinning |= {"memory_activity_pct": 0, "dram_activity_pct": 0}
        if reading.t_s > 200:
            reading.values.update({key: value for key, value in spinning.items() if key in reading.values})

    return simulation.recording("healthy", 720, 5, edit=spin, **changes)


def test_a_task_that_was_killed_while_it_hung_has_no_process_to_inspect():
    live = judge(hung(state="running"))
    killed = gc.load(live.to_dict() | {"started_at": "2020-01-01T00:00:00Z"})
    assert killed.findings[0].title == "The task was killed, most likely because it hung"
    assert ("py-spy" in str(live), "py-spy" in str(killed)) == (True, False)


def test_a_hung_step_that_metaflow_times_out_hung_and_has_no_process_to_inspect():
    from metaflow.plugins.timeout_decorator import TimeoutDecorator

    decorator = TimeoutDecorator({"minutes": 12})
    decorator.step_name, decorator.logger = "train", lambda message: None
    timeout = raised(lambda: decorator._sigalrm_handler(14, None))
    findings = failed(failure_of(timeout), hung()).findings
    assert (findings[0].evidence["cause"], findings[0].blame) == ("hang", None)
    assert findings[0].title.endswith("it hung, and timed out")
    assert not any("py-spy" in (finding.action or "") for finding in findings)


def test_a_kill_is_read_after_a_command_line_that_is_not_stored():
    line = "[12:00:00] [ERROR] [launch.py:325] ['/usr/bin/python', '-u', 'train.py'] exits with return code = -9\n"
    root = failure_of_command(247, line).root
    assert root.signature == "sigkill"
    assert "train.py" not in root.text


def test_an_exit_with_a_message_is_the_works_own_error():
    finding = of_exception(SystemExit("bad config"))
    assert finding.evidence["cause"] == "exception"
    assert "log of the process" not in finding.action
