"""Which failures does retry_by_cause give up on?"""

from dataclasses import replace

import pytest

from gpucal_flow.diagnosis.failure.retries import RetryVerdict, job_verdict, retry_verdict
from gpucal_flow.model.conditions import NodeCondition
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Context, Event
from gpucal_flow.result import judge
from gpucal_flow.sizing.advice.resize import Resize, resized
from tests.support import simulation

OOM = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
WRITTEN = Context("metaflow", requested_cpus=8, requested_memory_mib=32768)


def verdict(error, scenario="healthy", **changes):
    recording = replace(simulation.recording(scenario), **{"state": "failed", "error": error, **changes})
    action, _, avoid_node = retry_verdict(recording, judge(recording).findings)
    return f"{action} elsewhere" if avoid_node else action


@pytest.mark.parametrize(
    ("error", "scenario", "expected"),
    [
        (OOM, "healthy", "stop"),
        ("MemoryError", "healthy", "stop"),
        ("RuntimeError: CUDA error: device-side assert triggered", "healthy", "stop"),
        ("RuntimeError: CUDA error: no kernel image is available", "healthy", "stop"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "healthy", "stop"),
        (OOM, "lost-gpu", "retry elsewhere"),
        ("RuntimeError: uncorrectable ECC error encountered", "healthy", "retry elsewhere"),
        ("DistBackendError: NCCL error: ncclRemoteError", "healthy", "retry"),
        ("The pod was evicted: node shutdown", "healthy", "retry"),
        ("ConnectionError: the bucket did not answer", "healthy", "default"),
        ("exit code 137", "healthy", "default"),
        ("exit code 1", "memory-near-limit", "default"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", "memory-near-limit", "default"),
        ("ValueError: Free memory on device is less than desired GPU memory utilization", "healthy", "default"),
    ],
)
def test_only_a_failure_that_is_sure_to_repeat_stops_the_retries(error, scenario, expected):
    assert verdict(error, scenario) == expected


@pytest.mark.parametrize(
    ("error", "resize", "expected"),
    [
        ("MemoryError", Resize("resized", 3, memory_mib=4096), "retry"),
        ("The pod was OOMKilled", Resize("resized", 3, memory_mib=4096), "retry"),
        ("MemoryError", Resize("resized", 3, cpus=2), "stop"),
        ("MemoryError", Resize("retry"), "stop"),
        (OOM, Resize("resized", 3, memory_mib=4096), "stop"),
    ],
)
def test_running_out_of_memory_is_retried_only_if_the_next_try_has_more_of_it(error, resize, expected):
    assert verdict(error, context=resized(WRITTEN, resize)) == expected


@pytest.mark.parametrize(
    ("error", "state", "expected"),
    [
        (None, "interrupted", "stop"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "failed", "stop"),
        ("ConnectionError: the bucket did not answer", "failed", "default"),
    ],
)
def test_a_kill_in_the_cgroup_stops_the_retries_only_if_a_process_of_this_task_died(error, state, expected):
    host = replace(simulation.recording().host, condition=NodeCondition(oom_kills=1))
    assert verdict(error, state=state, host=host) == expected


@pytest.mark.parametrize(
    ("error", "state", "expected"),
    [
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "failed", "stop"),
        ("RuntimeError: CUDA error: unspecified launch failure", "failed", "stop"),
        ("ConnectionError: the bucket did not answer", "failed", "default"),
        ("DistBackendError: NCCL error: ncclRemoteError", "failed", "default"),
        (None, "interrupted", "default"),
    ],
)
def test_an_xid_of_the_codes_stops_the_retries_only_if_the_error_is_cudas(error, state, expected):
    assert verdict(error, state=state, events=[Event(10, "xid", "Xid 31", "GPU-simulated-0", 31)]) == expected


def test_any_nodes_bad_hardware_is_retried_and_otherwise_any_nodes_sure_failure_stops_the_job():
    peer, sure, broken = RetryVerdict("retry", ""), RetryVerdict("stop", ""), RetryVerdict("retry", "", True)
    assert [job_verdict(nodes) for nodes in ([peer, sure], [sure, peer, broken], [peer])] == [sure, broken, peer]


def test_a_gate_that_found_bad_hardware_is_retried_on_another_node():
    check = replace(simulation.recording(), criteria=Criteria(level="passive"))
    assert retry_verdict(check, [Finding("xid", "fail", blame="hardware")]).avoid_node
    assert retry_verdict(check, [Finding("gpu-count", "fail", blame="environment")]).action == "default"
