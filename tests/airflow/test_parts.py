"""The joining of a try's parts, and its stored forms, on simulated runs."""

import base64
import json
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

import gpucal_flow as gc
from gpucal_flow.airflow.parts import MAX_EVENTS, joined
from gpucal_flow.airflow.run_view import total_tiles
from gpucal_flow.airflow.stored import document_of, profile_in_state, summary_of
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.recording import Context, Recording
from gpucal_flow.result import Profile, judge, recording_of, report_of, restored, xcom_of
from tests.support.simulation import recording
from tests.support.waiting import problems

TASK = Context("airflow", "d/r/t", 1, requested_gpus=8, price_per_hour=36)


def part(seconds, busy_pct=90, uuid_prefix="", **changes):
    def edit(reading):
        reading.values["utilization_pct"] = busy_pct

    run = recording(seconds=seconds, edit=edit, **{"context": TASK, **changes})
    devices = [replace(device, uuid=uuid_prefix + device.uuid) for device in run.devices]
    return judge(replace(run, devices=devices, context=replace(run.context, requested_gpus=len(devices))))


def stored(profile):
    return restored(json.loads(json.dumps(xcom_of(profile))))


@pytest.mark.parametrize("worker", ["", "another-"])
def test_the_totals_are_the_parts_sums_and_a_days_wait_counts_for_nothing(worker):
    first = part(40, busy_pct=0)
    second = part(360, uuid_prefix=worker, started_at=recording_of(first).started_at + timedelta(days=1))
    whole = stored(joined(stored(first), second))
    gpus = len(first.devices)
    assert (recording_of(whole).duration_s, len(whole.devices)) == (400, gpus)
    assert (whole.totals.held_gpu_s, whole.totals.usd) == (400 * gpus, pytest.approx(4))
    assert whole.totals.idle_gpu_s == pytest.approx((40 + 36) * gpus, rel=0.02)
    assert whole.totals.energy_j == pytest.approx(first.totals.energy_j + second.totals.energy_j)
    assert whole.totals.busy_pct == pytest.approx(81, abs=0.5)
    busy = whole.devices[0].series["utilization_pct"]
    assert (set(busy.between(0, 40)), set(busy.between(40, 400))) == ({0}, {90})
    assert recording_of(whole).started_at == recording_of(first).started_at


def test_usage_is_judged_over_the_whole_and_an_earlier_gpus_fault_stays():
    idle = part(100, busy_pct=0)
    assert "gpu-idle" in problems(idle)
    sick = Profile(recording_of(idle), [*idle.findings, Finding("xid", "fail", subject=idle.devices[0].uuid)])
    found = problems(joined(sick, part(1500)))
    assert ("gpu-idle" in found, found["xid"].status) == (False, "fail")


def test_a_last_part_that_ends_before_the_driver_answers_takes_nothing_away():
    first = part(120)
    blink = judge(Recording(duration_s=0.01, context=TASK))
    whole = joined(stored(first), blink)
    assert (whole.status, whole.totals.held_gpu_s) == (first.status, first.totals.held_gpu_s)
    assert (whole.totals.busy_pct, whole.totals.peak_memory) == (first.totals.busy_pct, first.totals.peak_memory)


def test_a_part_that_fails_fails_the_whole_and_one_that_runs_is_not_taken_for_killed():
    assert joined(part(30), part(5, state="failed", error="KeyError: 1")).status == "fail"
    live = joined(part(30), part(5, state="running", started_at=datetime.now(timezone.utc)))
    assert stored(live).to_dict()["state"] == "running"


def test_a_line_that_idled_in_both_parts_is_charged_for_both():
    def lines(*numbers):
        return [IdleLine("dag.py", number, "work", None, number, spans_s=[[0, 2]]) for number in numbers]

    whole = recording_of(joined(stored(part(30, idle_lines=lines(5, 4))), part(30, idle_lines=lines(4))))
    assert [(line.line, line.idle_gpu_s, line.spans_s) for line in whole.idle_lines] == [
        (4, 8, [[0, 2], [30, 32]]),
        (5, 5, [[0, 2]]),
    ]
    assert len(gc.load(summary_of(xcom_of(judge(whole)))).to_dict()["idle_lines"]) == 2


def test_many_parts_stay_bounded():
    run = recording_of(part(3))
    whole = one = judge(replace(run, devices=run.devices[:1], topology=[]))
    for _ in range(MAX_EVENTS + 5):
        whole = joined(whole, one)
    assert len(recording_of(whole).events) == MAX_EVENTS
    assert whole.totals.held_gpu_s == pytest.approx(3 * (MAX_EVENTS + 6))


@pytest.mark.parametrize("busy_pct", [0, 90])
def test_a_summary_is_small_and_opens_with_the_same_answers(busy_pct):
    profile = part(600, busy_pct)
    summary = summary_of(xcom_of(profile))
    opened = gc.load(json.loads(json.dumps(summary)))
    assert len(json.dumps(summary)) < len(json.dumps(xcom_of(profile))) / 6
    assert (opened.status, opened.recommendation) == (profile.status, profile.recommendation)
    assert (opened.totals.usd, opened.totals.peak_memory) == (profile.totals.usd, profile.totals.peak_memory)
    assert report_of(opened).headline == report_of(profile).headline


@pytest.mark.parametrize("shorten", [dict, summary_of])
@pytest.mark.parametrize(
    ("stored_state", "airflow_state", "state"),
    [
        ("finished", "success", "finished"),
        ("finished", "skipped", "finished"),
        ("finished", "up_for_retry", "failed"),
        ("finished", "awaiting_input", "running"),
        ("running", "deferred", "running"),
        ("running", "failed", "interrupted"),
        ("failed", "success", "failed"),
    ],
)
def test_a_profile_ends_as_airflow_says_but_failed_work_stays_failed(shorten, stored_state, airflow_state, state):
    profile = part(30, state=stored_state)
    ended = profile_in_state(shorten(xcom_of(profile)), airflow_state)
    assert (recording_of(ended).state, ended.totals.usd) == (state, profile.totals.usd)
    assert (ended.status == "fail") == (state in ("failed", "interrupted"))


def test_only_a_profile_is_taken_for_one():
    text = json.dumps({"format": "gpucal.profile"})
    assert document_of(text) == document_of(base64.b64encode(text.encode()).decode()) == json.loads(text)
    for other in (None, 3, "s3://bucket/key", "eyJ", "eyJ\N{DEGREE SIGN}", "[" * 100_000, {"format": []}):
        assert document_of(other) is None


def test_a_runs_totals_leave_simulated_tries_out_and_say_how_many_they_cover():
    tiles = {tile.label: tile for tile in total_tiles([part(100), part(200, simulated=False)])}
    assert (tiles["Cost"].value, tiles["Cost"].note) == ("$2.00", "1 of 2 tries")
