"""The findings on idle lines, and how they sit with the others."""

import json
from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.model.idle_lines import KIND_LABELS, IdleLine
from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Training
from gpucal_flow.result import judge, redacted
from tests.support.idle_runs import BUSY, IDLE, Loop, Run

HALF_IDLE = Run([Loop((1, "download", 100, IDLE), (2, "gpu-wait", 100, BUSY))]).go_on(200).recording()
LINE = IdleLine("zebra.py", 48, "okapi", 'quagga = get("...")', 100, idle_s=100, call="gnu.get", spans_s=[[0, 100]])


def findings(*lines, **changes):
    return judge(replace(HALF_IDLE, idle_lines=list(lines), **changes)).findings


def of_lines(*lines, **changes):
    return [finding for finding in findings(*lines, **changes) if finding.id == "idle-line"]


def test_each_kind_of_wait_has_a_fix_of_its_own():
    found = [of_lines(replace(LINE, kind=kind))[0] for kind in KIND_LABELS]
    assert len({finding.action for finding in found if finding.action}) == len(KIND_LABELS)
    assert {(f.status, f.evidence["file"], f.evidence["line"], f.lost_gpu_s) for f in found} == {
        ("warn", "zebra.py", 48, 100)
    }


@pytest.mark.parametrize(
    ("seconds", "kind", "statuses"), [(19, "cpu", []), (25, "cpu", ["info"]), (25, "import", []), (50, "cpu", ["warn"])]
)
def test_a_line_needs_a_share_of_the_run(seconds, kind, statuses):
    assert [f.status for f in of_lines(replace(LINE, idle_gpu_s=seconds, idle_s=seconds, kind=kind))] == statuses


def test_the_lines_fix_replaces_the_general_one_for_that_time_only():
    def action(*lines):
        return next(finding.action for finding in findings(*lines) if finding.id == "idle-start")

    assert action(LINE) is None
    assert action(replace(LINE, spans_s=[[120, 200]])) == action() is not None


def test_lints_advice_joins_a_line_that_it_concerns():
    training = Training(set_up=SetUp(loader_workers=0, places={"loader_workers": "zebra.py:12"}))
    in_a_loader, elsewhere = of_lines(replace(LINE, kind="decode", waited_for="loader"), LINE, training=training)
    assert "num_workers=4" in in_a_loader.action
    assert "zebra.py:12" in in_a_loader.action
    assert "num_workers" not in elsewhere.action


def test_a_model_that_was_left_on_the_cpu_is_the_cause_and_not_its_line():
    assert of_lines(LINE, training=Training(set_up=SetUp(device="cpu"))) == []


def test_lines_are_stored_and_redaction_removes_every_trace_of_them():
    profile = gc.load(judge(replace(HALF_IDLE, idle_lines=[LINE])).to_dict())
    words = ("zebra", "okapi", "quagga", "gnu.get")
    assert all(word in json.dumps(profile.to_dict()["findings"]) for word in words)
    hidden = redacted(profile)
    assert not any(word in json.dumps(hidden.to_dict()) + hidden.to_html() + str(hidden) for word in words)
