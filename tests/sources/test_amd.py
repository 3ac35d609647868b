"""The AMD source, in a real sampler, over recorded and scripted sysfs trees."""

import json
import os
import shutil

import pytest

import gpucal_flow as gc
from gpucal_flow.sources.amd.smi import parse_smi
from tests.support.captures import CAPTURES, needs_captures
from tests.support.waiting import has_read, problems, until

NODES = "sys/class/kfd/kfd/topology/nodes"
# Made up, after the kernel's documentation: no Instinct card's tree has been recorded.
INSTINCT = {
    "product_name": "AMD Instinct MI300X",
    "gpu_busy_percent": 0,
    "mem_info_vram_total": 196592 * 2**20,
    "mem_info_vram_used": 283 * 2**20,
    "hwmon/hwmon3/temp2_label": "junction",
    "hwmon/hwmon3/temp2_input": 41000,
    "hwmon/hwmon3/temp2_crit": 100000,
    "hwmon/hwmon3/power1_input": 140_000_000,
    "ras/umc_err_count": "ue: 0\nce: 7\n",
    "ras/gfx_err_count": "ue: 0\nce: 1\n",
    "ras/gpu_vram_bad_pages": "",
    "xgmi_error": 0,
}


def card(script, minor, files):
    script.write(f"dev/dri/renderD{minor}", "")
    for name, text in files.items():
        script.write(f"sys/class/drm/renderD{minor}/device/{name}", text)


def instincts(script, count, files=INSTINCT):
    script.write(f"{NODES}/0/properties", "simd_count 0\nlocation_id 0\n")
    for i in range(count):
        properties = f"simd_count 1216\nlocation_id {(i + 3) << 8}\ndrm_render_minor {128 + i}\nunique_id {0xA0 + i}\n"
        script.write(f"{NODES}/{i + 1}/properties", properties + "hive_id 5\ngfx_target_version 90402\n")
        script.write(f"{NODES}/{i + 1}/gpu_id", 1000 + i)
        for peer in set(range(count)) - {i}:
            script.write(f"{NODES}/{i + 1}/io_links/{peer}/properties", f"type 11\nnode_to {peer + 1}\n")
        card(script, 128 + i, files)
    return script


def recorded(name):
    return json.loads((CAPTURES / "amd-sysfs" / f"{name}.json").read_text())


def watched(key="power_w"):
    with gc.profile(interval=0.05) as watch:
        until(watch, has_read(2, key))
    return watch.result


def test_a_healthy_node_is_profiled_and_passes(no_driver):
    instincts(no_driver, 4).write(f"sys/class/kfd/kfd/proc/{os.getpid()}/vram_1001", 200 * 2**20)
    profile = gc.check(min_gpus=4, min_free_memory_gib=190, gpu_name="mi300x", exclusive=True)
    gpu = profile.devices[1]
    assert profile.status == "pass"
    assert (gpu.uuid, gpu.vendor, gpu.pci_bus_id) == ("GPU-00000000000000a1", "amd", "0000:04:00.0")
    assert [gpu.summary[key].max for key in ("power_w", "temperature_c", "task_memory_mib")] == [140, 41, 200]
    assert (gpu.counters["ecc_corrected"].start, gpu.condition.links_up) == (8, 3)
    assert profile.to_dict()["topology"][0] == ["X", "XGMI", "XGMI", "XGMI"]


@pytest.mark.parametrize(
    ("files", "check", "status"),
    [
        ({"ras/umc_err_count": "ue: 2\nce: 0\n"}, "ecc-uncorrected", "warn"),
        (
            {"ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : R\n0x00000002 : 0x00001000 : P\n"},
            "memory-repairs",
            "warn",
        ),
        ({"ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : F\n"}, "memory-repairs", "fail"),
        ({"xgmi_error": 2}, "gpu-links", "warn"),
        ({"hwmon/hwmon3/temp2_input": 104000}, "temperature", "warn"),
    ],
)
def test_faults_are_found(no_driver, files, check, status):
    card(instincts(no_driver, 2), 129, files)
    assert {name: f.status for name, f in problems(gc.check(sustained_s=0)).items()} == {check: status}


def test_a_missing_xgmi_link_and_a_logged_fault_fail(no_driver):
    instincts(no_driver, 3).log("amdgpu 0000:03:00.0: amdgpu: GPU reset(1) failed")
    shutil.rmtree(no_driver.root / NODES / "2/io_links/0")
    found = problems(gc.check(sustained_s=0.5))
    assert [(found[name].status, found[name].subject[-2:]) for name in ("gpu-links", "kernel-log")] == [
        ("fail", "a1"),
        ("fail", "a0"),
    ]


def test_a_gpu_that_leaves_kfd_is_lost(no_driver):
    instincts(no_driver, 2)
    with gc.profile(interval=0.05) as watch:
        until(watch, has_read())
        shutil.rmtree(no_driver.root / NODES / "2")
        assert until(watch, lambda profile: problems(profile).get("device-lost")).subject.endswith("a1")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "3,1"}, ["a3", "a1"]),
        ({"ROCR_VISIBLE_DEVICES": "3,1", "HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, ["a1"]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, ["a2", "a3"]),
        ({"CUDA_VISIBLE_DEVICES": "2,9,0"}, ["a2"]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000000A2"}, ["a2"]),
        ({"HIP_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_rocms_visibility_rules(no_driver, monkeypatch, variables, expected):
    instincts(no_driver, 4)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [device.uuid[-2:] for device in gc.check(sustained_s=0).devices] == expected


def test_in_a_container_only_the_granted_gpus_count(no_driver):
    instincts(no_driver, 3)
    for minor in (128, 130):
        (no_driver.root / f"dev/dri/renderD{minor}").unlink()
    assert [(device.index, device.uuid[-2:]) for device in watched().devices] == [(0, "a1")]


@pytest.fixture
def tool(tmp_path, monkeypatch):
    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n{script}\n")
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


def test_the_vendor_is_chosen_by_the_devices_found_not_by_the_tools_installed(driver, tool, tmp_path, capfd):
    tool("rocm-smi", "echo 'WARNING: no AMD GPUs'; echo '{}'")
    driver.write(f"{NODES}/0/properties", "simd_count 0\n")
    assert watched().devices[0].vendor == "nvidia"
    assert (not (tmp_path / "asked").exists(), capfd.readouterr()) == (True, ("", ""))


def test_a_hung_amd_smi_gives_way_to_rocm_smi_whose_warning_is_skipped(no_driver, tool):
    instincts(no_driver, 1, {name: text for name, text in INSTINCT.items() if name != "product_name"})
    tool("amd-smi", "exec sleep 600")
    tool(
        "rocm-smi", """echo '[warn] low power'; echo '{"card0": {"PCI Bus": "0000:03:00.0", "Card Series": "Named"}}'"""
    )
    assert watched().devices[0].name == "Named"


@pytest.mark.parametrize("size", [{"value": 196592, "unit": "MB"}, "196592 MB"])
@pytest.mark.parametrize("wrap", [lambda gpus: gpus, lambda gpus: {"gpu_data": gpus}])
def test_amd_smis_shapes(size, wrap):
    gpus = [
        {"gpu": 0, "asic": {"market_name": "MI300X"}, "bus": {"bdf": "0000:0C:00.0"}, "vram": {"size": size}},
        {"bus": "N/A"},
    ]
    assert parse_smi(json.dumps(wrap(gpus))) == {"0000:0c:00.0": ("MI300X", 196592)}


@needs_captures
def test_real_rocm_smi_output():
    cards = {path.stem: parse_smi(path.read_text()) for path in (CAPTURES / "rocm-smi").glob("*.json")}
    assert all(cards.values())
    assert cards["mi100_rocm602"]["0000:83:00.0"] == ("Arcturus GL-XL [Instinct MI100]", 32752)


@needs_captures
@pytest.mark.parametrize("name", ["rx6900xt", "rx7700s", "rx7900xtx", "rx9070xt", "strixpoint", "vega56"])
def test_real_cards_are_read_and_pass(no_driver, name):
    files = {path.split("/device/")[1]: text for path, text in recorded(f"drm-{name}").items()}
    instincts(no_driver, 1, files)
    profile = gc.check(sustained_s=0, skip="gpu-busy")
    (gpu,) = profile.devices

    def figure(ending):
        return next(int(text) for path, text in files.items() if path.endswith(ending))

    assert gpu.summary["utilization_pct"].max == figure("gpu_busy_percent")
    assert gpu.summary["power_w"].max == pytest.approx(figure("power1_average") / 1e6)
    assert gpu.summary["temperature_c"].max == figure("temp1_input" if name == "strixpoint" else "temp2_input") / 1000
    if name == "strixpoint":  # its 512 MiB carve-out is nearly full, and its real memory is the host's
        assert gpu.summary["memory_used_mib"].max < gpu.memory_total_mib / 2
    elif "mem_info_vram_total" in files:
        assert gpu.memory_total_mib == figure("mem_info_vram_total") // 2**20
    else:
        assert "memory_used_mib" in gpu.gaps
    assert [f for f in problems(profile).values() if f.id != "power-limit"] == []


@needs_captures
@pytest.mark.parametrize(("name", "gpus", "cards"), [("mi210", 8, 8), ("mi308", 32, 8), ("mi300-cpx", 63, 8)])
def test_real_kfd_topologies(no_driver, name, gpus, cards):
    for path, text in recorded(f"kfd-{name}").items():
        no_driver.write(f"sys/class/kfd/kfd/topology/{path}", text)
    for minor in range(128, 192):
        card(no_driver, minor, INSTINCT)
    profile = gc.check(sustained_s=0)
    assert len({device.uuid for device in profile.devices}) == gpus
    assert len({device.parent_uuid or device.uuid for device in profile.devices}) == cards
    assert ("utilization_pct" in profile.devices[0].gaps) is (gpus > cards)
    assert profile.to_dict()["topology"][0][1] == "XGMI"
    assert profile.status == "pass"
