"""`pytest -m gpu`: the real driver, with nvidia-smi and torch as witnesses."""

import json
import subprocess
import time

import pytest

import gpucal_flow as gc
from tests.support.waiting import has_read, problems, until

pytestmark = pytest.mark.gpu


def nvidia_smi(uuid, *fields):
    command = ["nvidia-smi", "-i", uuid, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return [cell.strip() for cell in subprocess.check_output(command, text=True).split(",")]


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch cannot use a GPU")
    return module


def test_what_a_gpu_is_and_does_agrees_with_nvidia_smi():
    with gc.profile(interval=0.2) as watch:
        until(watch, has_read(5))
    for gpu in watch.result.devices:
        if gpu.mig_index is not None:
            continue
        name, address, driver = nvidia_smi(gpu.uuid, "name", "pci.bus_id", "driver_version")
        assert (gpu.name, gpu.pci_bus_id, watch.result.to_dict()["driver"]["version"]) == (name, address, driver)
        total, used, temperature = map(float, nvidia_smi(gpu.uuid, "memory.total", "memory.used", "temperature.gpu"))
        assert gpu.memory_total_mib == pytest.approx(total, abs=1)
        assert gpu.summary["memory_used_mib"].last == pytest.approx(used, abs=64)
        assert gpu.summary["temperature_c"].last == pytest.approx(temperature, abs=5)
        if "power_limit_w" in gpu.summary:
            assert gpu.summary["power_limit_w"].last == pytest.approx(
                float(*nvidia_smi(gpu.uuid, "enforced.power.limit"))
            )
    assert watch.result.to_dict()["events"] == []


def test_the_gpus_are_those_that_torch_sees(torch):
    with gc.profile() as watch:
        until(watch, has_read())
    theirs = {str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())}
    assert {gpu.uuid[4:] for gpu in watch.result.devices} == theirs


def test_a_real_load_reads_as_busy_and_its_memory_and_energy_add_up(torch):
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    with gc.profile(interval=0.5) as watch:
        until(watch, has_read(2))
        held = torch.empty(2 * 2**30, dtype=torch.uint8, device="cuda")
        deadline = time.monotonic() + 15
        while time.monotonic() < deadline:
            (matrix @ matrix).sum().item()
    del held
    gpu = next(gpu for gpu in watch.result.devices if str(torch.cuda.get_device_properties(0).uuid) in gpu.uuid)
    memory, power = gpu.summary["memory_used_mib"], gpu.summary["power_w"]
    assert memory.max - memory.min >= 2048
    assert gpu.energy_j == pytest.approx(power.mean * power.covered_s, rel=0.2)
    if gpu.mig_index is None:
        assert gpu.summary["utilization_pct"].p50 > 85
    if "tensor_activity_pct" in gpu.summary:
        assert gpu.summary["tensor_activity_pct"].p50 > 30
    assert problems(watch.result).keys() <= {"gpu-unused"}


def test_doctor_times_the_real_calls(gpucal):
    found = json.loads(gpucal("doctor", "--json").stdout)
    print(found["call_s"], [device["gaps"] for device in found["devices"]])
    assert (found["driver"]["state"], found["simulated"]) == ("ready", False)
    assert found["call_s"]["memory"] > 0


@pytest.mark.parametrize("level", ["passive", "smoke", "burn"])
def test_each_check_level_passes_on_a_sound_gpu(gpucal, torch, level):
    """This process's own CUDA context, if it has one by now, is the only other user."""
    done = gpucal("check", "--level", level, "--json", "--set", "burn_s=20", "--set", "allow_processes=python*,pytest")
    profile = gc.load(done.stdout)
    print(profile, [(device.condition, device.probe) for device in profile.devices])
    assert [f for f in problems(profile).values() if f.status != "warn" or f.blame == "hardware"] == []
    assert all((device.probe is None) is (level == "passive") for device in profile.devices)
