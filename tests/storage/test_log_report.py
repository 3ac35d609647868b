"""A log's report claims only what a log can show."""

import shutil
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.result import report_of

LOGS = Path(__file__).with_name("logs")


def health_tile(profile):
    return next(tile for tile in report_of(profile).tiles if tile.label == "Health")


def test_it_vouches_neither_for_the_driver_nor_for_the_gpus_health():
    profile = gc.load(LOGS / "smi-loop-table.log")
    passed = {finding.id for finding in profile.findings if finding.status == "pass"}
    assert {"log", "ecc-uncorrected"} <= passed
    assert passed.isdisjoint({"driver", "device-lost", "xid", "hardware-slowdown"})
    assert (profile.status, health_tile(profile).value) == ("pass", "not checked")
    assert "in the log" in report_of(profile).headline
    unchecked = [finding.message for finding in profile.findings if finding.optional]
    assert unchecked
    assert all(message.endswith("not in the log.") for message in unchecked)


@pytest.mark.parametrize(("every_s", "polls", "offers"), [(60, 3, False), (3600, 4, False), (60, 30, True)])
def test_readings_too_few_for_a_diagnosis_offer_no_cheaper_gpu(tmp_path, every_s, polls, offers):
    rows = "".join(f"{poll * every_s}, 0, NVIDIA L40S, 80, 9000\n" for poll in range(polls))
    (tmp_path / "log").write_text("time, index, name, utilization.gpu, memory.used\n" + rows)
    assert bool(gc.load(tmp_path / "log").to_dict()["recommendation"]["cheaper_gpu"]) == offers


def test_a_fault_that_it_does_show_is_the_verdict(tmp_path):
    (tmp_path / "log").write_text((LOGS / "late-polls.csv").read_text() + "GPU0: GPU is lost\n")
    assert health_tile(gc.load(tmp_path / "log")).value == "fail"


def test_a_gap_and_an_ambiguity_are_said_and_never_blamed_on_the_node(tmp_path):
    (tmp_path / "log").write_text("time, index, power.draw\n" + "".join(f"{t}, 0, 9\n" for t in (0, 1, 2, 600, 601)))
    profile = gc.load(tmp_path / "log")
    assert (profile.status, "The log has gaps of 10 min" in str(profile)) == ("pass", True)
    (tmp_path / "log").write_text("time, power.draw\n" + "".join(f"{t}.00{n}, 9\n" for t in range(9) for n in (1, 3)))
    profile = gc.load(tmp_path / "log")
    assert (profile.status, profile.findings[0].id) == ("unknown", "log-ambiguous")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dmon.log", {"interval": 2}),
        ("late-polls.csv", {"columns": ["timestamp", "index", "-", "-", "-", "power.draw"]}),
    ],
)
def test_its_snippet_loads_it_again(tmp_path, name, options):
    profile = gc.load(shutil.copy(LOGS / name, tmp_path / "it's here.log"), **options)
    names = {}
    exec(next(section.code for section in report_of(profile).folded if section.title == "Load this profile"), names)
    assert names["profile"].devices == profile.devices
