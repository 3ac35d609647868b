import json
from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.hang import Collective, Hang, RankState
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.recording import Context
from gpucal_flow.result import judge, recording_of, redacted
from tests.support import jobs, loops, simulation
from tests.support.multinode import node
from tests.support.nodes import H100

WAITS, IS_SLOW = {"backward": 0.11}, {"data": 0.051}


def found(profile, name):
    return next((finding for finding in profile.findings if finding.id == name), None)


def members(profile):
    return {host["name"]: host["member"] for host in profile.to_dict()["hosts"]}


def changed(profile, **changes):
    return judge(replace(recording_of(profile), **changes))


def test_a_job_has_every_host_gpu_and_rank_in_the_jobs_order():
    stored = gc.merge([node(1, phases={}), node(0, phases={})]).to_dict()
    assert [host["name"] for host in stored["hosts"]] == ["gpu-00", "gpu-01"]
    assert stored["host"]["name"] == "gpu-00"
    assert [device["host"] for device in stored["devices"]] == ["gpu-00"] * 2 + ["gpu-01"] * 2
    assert [rank["rank"] for rank in stored["training"]["ranks"]] == [0, 1, 2, 3]
    assert gc.load(json.dumps(stored)).to_dict() == stored


def test_totals_are_the_sums_of_the_nodes_even_if_one_joined_late():
    parts = [node(0, timetable=lambda gpu, t_s: H100.idle if t_s < 20 else H100.work), node(1, late_s=20, seconds=100)]
    totals = gc.merge(parts).totals
    for name in ("held_gpu_s", "idle_gpu_s", "usd"):
        assert getattr(totals, name) == pytest.approx(sum(getattr(part.totals, name) for part in parts))


def test_a_gpu_that_two_processes_watched_counts_once_and_so_does_a_profile_given_twice(tmp_path):
    one = node(0)
    (path := tmp_path / "one.json").write_text(json.dumps(one.to_dict()))
    second_process = changed(one, context=Context(task="worker.py", price_per_hour=30))
    for again in (one, path, second_process):
        totals = gc.merge([one, again, node(1)]).totals
        assert (totals.held_gpu_s, totals.usd) == pytest.approx((4 * 120, 2.0))


def test_two_machines_of_one_name_are_two_nodes_and_two_tasks_of_one_machine_are_one():
    def part(index, address, **options):
        recording = recording_of(node(index, gpus=1, **options))
        devices = [replace(device, pci_bus_id=address) for device in recording.devices]
        return judge(replace(recording, devices=devices, host=replace(recording.host, name="trainer")))

    assert list(members(gc.merge([part(0, "1A"), part(1, "1B")]))) == ["trainer"]
    for clock_s in (0, 200):
        job = gc.merge([part(0, "1A"), part(1, "1A", clock_s=clock_s)])
        assert [device.label for device in job.devices] == ["trainer GPU 0", "trainer (2) GPU 0"]
        assert job.totals.held_gpu_s == 240
    assert "trainer" not in json.dumps(redacted(job).to_dict())


def test_a_fault_of_a_gpu_that_two_pods_saw_is_listed_once():
    one = simulation.profile("lost-gpu")
    other = changed(one, host=replace(recording_of(one).host, name="pod-b"))
    faults = [
        sorted((f.id, f.subject) for f in p.findings if f.status == "fail") for p in (one, gc.merge([one, other]))
    ]
    assert faults[0] == faults[1] != []


def test_each_record_names_its_own_host():
    host = recording_of(jobs.job()).host
    job = gc.merge([node(i, gpus=1, phases={}, host=replace(host, name=f"gpu-0{i}")) for i in (0, 1)])
    rows = {(row["subject"], row["host"]) for row in job.to_records()}
    assert rows == {("GPU-0-0", "gpu-00"), ("GPU-1-0", "gpu-01"), ("host", "gpu-00"), ("host", "gpu-01")}
    assert [(row["rank"], row["host"]) for row in job.to_step_records()] == [(0, "gpu-00"), (1, "gpu-01")]


def test_another_tasks_gpus_are_left_out():
    shared = recording_of(node(0))
    shared = judge(replace(shared, devices=[shared.devices[0], replace(shared.devices[1], assigned=False)]))
    assert [device.label for device in gc.merge([shared, node(1)]).devices] == [
        *("gpu-00 GPU 0", "gpu-01 GPU 0", "gpu-01 GPU 1")
    ]


@pytest.mark.parametrize("clock_s", [0, -45, 7200])
def test_a_straggler_is_found_across_nodes_and_its_host_named(clock_s):
    parts = [node(i, of=3, gpus=1, phases=IS_SLOW if i == 2 else WAITS, clock_s=clock_s * (i == 2)) for i in range(3)]
    assert not any(found(part, "straggler") for part in parts)
    job = gc.merge(parts)
    straggler = found(job, "straggler")
    assert (straggler.evidence["rank"], straggler.evidence["hosts"]) == (2, "gpu-02")
    assert "gpu-02" in straggler.title
    assert members(job)["gpu-02"]["clock_offset_s"] == pytest.approx(clock_s, abs=0.1)
    assert job.to_dict()["duration_s"] == pytest.approx(120, abs=0.1)


@pytest.mark.parametrize(("seconds", "is_explained"), [(45, True), (300, False)])
def test_nodes_that_idled_for_a_straggler_get_no_advice_of_their_own(seconds, is_explained):
    """The steps, 30 s of them, account for most of the shorter run's idle time."""
    idle = {"gpus": 1, "seconds": seconds, "timetable": lambda gpu, t_s: H100.idle}
    waiting = node(0, phases={"backward": 0.16}, **idle)
    job = gc.merge([waiting, node(1, gpus=1, seconds=seconds, phases={"data": 0.101})])
    assert found(waiting, "gpu-idle")
    assert found(job, "straggler")
    assert (found(job, "gpu-idle") is None) == is_explained


def test_equal_nodes_have_no_straggler_and_no_warning():
    job = gc.merge([node(i, phases={}, late_s=8 * i, seconds=120 - 8 * i) for i in range(2)])
    assert [finding.id for finding in job.findings if finding.status in ("warn", "fail")] == []
    assert members(job)["gpu-01"]["start_s"] == 8


def pausing(state, until_s=300):
    return lambda gpu, t_s: state if 200 <= t_s < until_s else H100.work


@pytest.mark.parametrize("second", [{}, {"clock_s": 90}, {"interval_s": 2.0}, {"late_s": 50, "seconds": 550}])
def test_gpus_that_wait_for_another_node_name_it(second):
    waiting = node(0, seconds=600, timetable=pausing(H100.spin))
    job = gc.merge([waiting, node(1, **{"seconds": 600, "timetable": pausing(H100.idle), **second})])
    finding = found(job, "waiting-ranks")
    assert "gpu-01" in finding.title
    assert finding.evidence["seconds"] == pytest.approx(100, abs=4)


def test_a_hang_names_the_node_that_the_others_wait_for():
    def part(index):
        timetable = pausing(H100.idle if index == 1 else H100.spin, until_s=1e9)
        return node(index, of=3, seconds=900, timetable=timetable, phases={}, state="running")

    hang = found(gc.merge([part(index) for index in range(3)]), "hang")
    assert (hang.evidence["culprit_ranks"], hang.evidence["hosts"]) == ("2,3", "gpu-01")


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"seconds": 900, "state": "running"}, "went on with other work"),
        ({"seconds": 200}, "had ended"),
        ({"seconds": 490, "state": "running"}, None),  # its watchdog was not yet due
        ({"seconds": 502, "state": "failed"}, None),
    ],
)
def test_a_hang_names_the_node_that_recorded_none(other, why):
    hang = Hang(200, ranks=[RankState(0, [Collective("all_reduce", "0", 7)])], world_size=2)
    waiting = node(0, gpus=1, seconds=900, state="running", hang=hang, hang_after_s=300)
    finding = found(gc.merge([waiting, node(1, gpus=1, hang_after_s=300, **other)]), "hang")
    assert finding.evidence.get("hosts") == (why and "gpu-01")
    assert (why or "Not seen") in finding.message


def test_a_node_that_fell_silent_before_another_ended_is_not_green():
    assert gc.merge([node(0), node(1, seconds=100, state="running")]).status == "unknown"
    assert gc.merge([node(0, seconds=100), node(1, state="running")]).status == "pass"


def test_a_node_without_a_profile_is_shown_and_the_job_is_not_green():
    by_ranks = gc.merge([node(0, of=3, phases={}), node(2, of=3, phases={})])
    by_count = gc.merge([node(i, context=Context(job_id="7", node_index=i, node_count=3)) for i in (0, 2)])
    for job in (by_ranks, by_count):
        assert members(job)["node 1"]["state"] == "missing"
        assert found(job, "node-missing").status == job.status == "warn"


def test_the_node_that_was_killed_first_gives_the_cause():
    peer = node(0, state="failed", error="RuntimeError: Connection closed by peer")
    job = gc.merge([peer, node(1, seconds=100, state="interrupted")])
    assert {name: member["state"] for name, member in members(job).items()} == {
        "gpu-00": "failed",
        "gpu-01": "interrupted",
    }
    assert job.status == "fail"
    assert [f.evidence["hosts"] for f in job.findings if f.id == "failure-cause"] == ["gpu-01"]


def test_what_every_node_found_is_said_once():
    parts = [node(i, timetable=lambda gpu, t_s: H100.idle if gpu else H100.work) for i in range(3)]
    (unused,) = [finding for finding in gc.merge(parts).findings if finding.id == "gpu-unused"]
    assert unused.lost_gpu_s == 3 * 120


def test_a_line_that_idled_several_nodes_is_listed_once_with_their_sum():
    def line(number, idle_gpu_s):
        return IdleLine("train.py", number, "main", "load()", idle_gpu_s, idle_usd=idle_gpu_s / 10, spans_s=[[0, 5]])

    first = node(0, idle_lines=[line(9, 30), line(4, 20)])
    lines = gc.merge([first, node(1, idle_lines=[line(4, 25)], late_s=10, seconds=110)]).to_dict()["idle_lines"]
    assert [(one["line"], one["idle_gpu_s"], one["idle_usd"]) for one in lines] == [(4, 45, 4.5), (9, 30, 3)]
    assert lines[0]["spans_s"] == [[10, 15]]


def test_the_request_is_one_nodes_and_suits_the_peak_of_each():
    def part(index, **use):
        recording = recording_of(jobs.job(**use))
        devices = [replace(device, uuid=f"GPU-{index}") for device in recording.devices]
        return changed(jobs.job(**use), devices=devices, host=replace(recording.host, name=f"gpu-{index}"))

    parts = [part(0, cpus=9, ram_gib=5), part(1, cpus=1, ram_gib=50)]
    advice = gc.merge(parts).recommendation
    assert (advice.gpus, advice.cpus) == (1, parts[0].recommendation.cpus)
    assert advice.memory_mib == parts[1].recommendation.memory_mib
    choice = gc.pick(gc.merge(parts)).to_dict()
    assert choice["gpus"] == 1
    assert all((one["ram_gib"] or 50) >= 50 for one in choice["candidates"])
    assert any("each of the job's 2 nodes" in note for note in choice["notes"])


def metaflow(task, **more):
    return {"context": Context("metaflow", task, **{"attempt": 0, **more})}


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {"simulated": True}, "simulated"),
        ({}, {"clock_s": 3600}, "58 min after"),
        ({}, {"clock_s": 130, "host": recording_of(node(0)).host}, "10 s after"),
        ({"phases": {}}, {"phases": {"forward": 0.05}, "clock_s": 3600}, "58 min after"),
        ({"phases": {}}, {"phases": {}, "of": 4}, "world sizes"),
        ({"phases": {}}, {"training": recording_of(node(0, phases={})).training}, "rank 0 is in two"),
        (metaflow("F/1/train/2"), metaflow("F/2/train/3"), "runs or steps"),
        (metaflow("F/1/train/2"), metaflow("F/1/train/2", attempt=1), "attempts"),
        ({"context": Context(job_id="7")}, {"context": Context(job_id="8")}, "jobs"),
        ({}, {"criteria": Criteria(level="passive")}, "health check"),
    ],
)
def test_profiles_that_do_not_belong_together_are_refused_with_the_reason(first, second, reason):
    with pytest.raises(gc.GpucalError, match=reason):
        gc.merge([node(0, **first), node(1, **second)])


@pytest.mark.parametrize(("given", "reason"), [([], "no profiles"), ("a.json", "a list"), ([3], "a int")])
def test_what_is_no_list_of_profiles_is_refused(given, reason):
    with pytest.raises(gc.GpucalError, match=reason):
        gc.merge(given)


def test_the_command_joins_several_files(gpucal, tmp_path):
    for index, phases in enumerate((WAITS, IS_SLOW)):
        (tmp_path / f"{index}.json").write_text(json.dumps(node(index, phases=phases).to_dict()))
    shown = gpucal("report", "0.json", "1.json", "--html", "job.html")
    assert "(on gpu-01)" in shown.stdout, shown.stderr
    assert len(gc.load(tmp_path / "job.html").devices) == 4
    assert "gpu-01" not in gpucal("report", "0.json", "1.json", "--redact", "--json").stdout


def test_a_comparison_names_a_new_straggler_and_its_host_and_blames_no_phase_of_those_that_wait():
    even, uneven = (gc.merge([node(0, phases=a), node(1, phases=b)]) for a, b in (({}, {}), (WAITS, IS_SLOW)))
    comparison = gc.compare(even, uneven)
    slow = found(comparison, "new-straggler")
    assert (slow in comparison.regressions, slow.evidence["hosts"], slow.evidence["rank"]) == (True, "gpu-01", 2)
    assert (slow.evidence["before"], slow.evidence["after"], slow.lost_gpu_s) == (0, pytest.approx(0.05), None)
    assert ("gpu-01" in str(comparison), "backward" in str(comparison)) == (True, False)
    assert not any(found(gc.compare(uneven, new), "new-straggler") for new in (uneven, even))


def test_a_new_straggler_is_no_regression_in_a_run_that_is_no_slower_and_on_one_node_has_no_host():
    one = node(0, of=1, phases=WAITS)
    ranks = [loops.rank(number=0, start_s=30, **WAITS), loops.rank(number=1, start_s=30, **IS_SLOW)]
    ranks = [replace(rank, gpu=f"GPU-0-{rank.rank}") for rank in ranks]
    comparison = gc.compare(one, changed(one, training=loops.job(*ranks, world_size=2)))
    slow = found(comparison, "new-straggler")
    assert (comparison.status, slow.status, slow.evidence["rank"]) == ("pass", "info", 1)
    assert "hosts" not in slow.evidence
