"""Whole jobs on rung 3, in real time, with the scripted driver reading the scripted GPUs."""

import json
import sys
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.diagnosis.rules.waste import waste_of
from gpucal_flow.result import recording_of
from tests.support.driver import H100, uuid_of
from tests.support.flows import Flow
from tests.support.scripted_gpu import anywhere, readings
from tests.support.scripted_gpu.beneath_torch import beneath_torch
from tests.support.scripted_gpu.device import ScriptedGpu
from tests.support.scripted_gpu.loop import Job
from tests.support.waiting import free_port, has_read, problems, until

GIB = 2**30
RANKS = """
import json, os, time, torch
from tests.support.scripted_gpu import anywhere, loop
gpu, ranks = anywhere.gpu, torch.distributed
gpu.allocator.allocate(20 * 2**30)
ranks.init_process_group("gloo")
job, began_s = loop.Job.on(gpu, 0.1, 0.2, 0.03), time.monotonic()
if ranks.get_rank() == 0:
    time.sleep(20)  # it prepares the data
with gpu.collective():
    ranks.barrier()
waited_s = time.monotonic() - began_s
for _ in loop.loader(60):
    job.step()
gpu.synchronize()
json.dump({"waited_s": waited_s, "kernel_s": gpu.kernel_s}, open(f"rank{ranks.get_rank()}.json", "w"))
"""


def test_the_drivers_readings_follow_the_queue_and_a_full_cache_is_no_full_gpu(h100s):
    gpu = ScriptedGpu(readings=readings.Readings(*readings.connect(h100s.gpus(1, H100), 0)), uuid=uuid_of(0))
    with beneath_torch(gpu), gc.profile(interval=0.1) as watch:
        for gib in (23, 24, 30):  # each is too large for the blocks that are cached
            gpu.allocator.free(gpu.allocator.allocate(gib * GIB))
        job = Job.on(gpu, 100, 200, 30, host_share=0)
        job.step()
        until(watch, has_read(20))
        until(watch, lambda profile: profile.devices[0].summary["utilization_pct"].last == 100)
    summary, training = watch.result.devices[0].summary, recording_of(watch.result).training
    last = [summary[key].last for key in ("memory_used_mib", "memory_activity_pct", "power_w")]
    assert last == pytest.approx([77 * 1024 + readings.CONTEXT_MIB, 45, 572], abs=1)
    assert (training.peak_allocated_mib, training.peak_reserved_mib) == (30 * 1024, 77 * 1024)
    assert ("memory-near-limit" not in problems(watch.result), gpu.waits) == (True, 0)


@pytest.mark.slow
def test_ranks_that_spin_at_a_barrier_lose_that_time_and_rank_0_is_named(h100s, gpucal, tmp_path, monkeypatch):
    for name, value in (anywhere.environment(h100s, 4) | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    (tmp_path / "job.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    done = gpucal("run", "--out", "p.json", "--", sys.executable, *torchrun, f"--master-port={free_port()}", "job.py")
    assert done.returncode == 0, done.stderr
    print(done.stderr)
    profile, truths = gc.load(tmp_path / "p.json"), [json.loads(one.read_text()) for one in tmp_path.glob("rank*.json")]
    waste, finding = waste_of(recording_of(profile)), problems(profile)["waiting-ranks"]
    useful_s = sum(truth["kernel_s"] for truth in truths)
    assert waste.idle_gpu_s / waste.held_gpu_s == pytest.approx(1 - useful_s / waste.held_gpu_s, abs=0.05)
    assert finding.evidence["culprit_ranks"] == "0"
    assert recording_of(profile).training.p50_s == pytest.approx(0.33, rel=0.05)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_lora_examples_card_agrees_with_its_own_timers(h100s, tmp_path):
    """The GPU is scripted to be slower than this CPU, so that the host runs ahead of it."""
    flow = Flow(tmp_path, "")
    flow.environment |= anywhere.environment(h100s.gpus(1, H100), flops_per_s=8e9)
    source = (Path(__file__).parents[2] / "examples/lora_flow.py").read_text().replace("LoraFlow", "F")
    (tmp_path / "flow.py").write_text(source)
    print(flow.run("run", "--steps=60", "--every=15", "--batch=1", "--tokens=32"))
    shares, stored = flow.ask("[run.data.shares, gc.load(run.data.trained_in).to_dict()]")
    (tmp_path / "profile.json").write_text(json.dumps(stored))
    training = stored["training"]
    assert {name: card for name, (_, card) in shares.items()} == {
        name: pytest.approx(timed, abs=0.05) for name, (timed, _) in shares.items()
    }
    assert (training["count"], training["clock"], training["set_up"]["lora"]) == (60, "cuda", True)
    assert {region["name"]: region["count"] for region in training["regions"]} == {"evaluation": 4, "checkpoint": 4}
