"""GPUs that read busy while they wait in a collective, and light work that must not be taken for that."""

import csv
from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.diagnosis.rules.collectives import with_waiting
from gpucal_flow.diagnosis.rules.waste import waste_of
from gpucal_flow.model.busy import WAITING
from gpucal_flow.model.recorder import Detail, coarsened
from gpucal_flow.model.recording import Context, Host
from gpucal_flow.model.series import Series
from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Rank, Region, Training
from gpucal_flow.result import card_of, judge, recording_of, report_of, xcom_of
from gpucal_flow.runs.ranking import task_spent
from tests.support import nodes, simulation
from tests.support.captures import CAPTURES, needs_captures
from tests.support.nodes import H100, T4, V100, State
from tests.support.waiting import problems

ACTIVITY, LIMIT, USED = "memory_activity_pct", "power_limit_w", "memory_used_mib"
BARE = (ACTIVITY, LIMIT, USED, "name")
EVALUATING = State(97, 420, 25, noise=0.08)


def away(when, rank=0, doing=None, card=H100):
    """One rank does something else at those times, and the others wait for it."""
    return lambda gpu, t_s: card.work if not when(t_s) else (doing or card.idle) if gpu == rank else card.spin


def first_half(t_s):
    return t_s < 300


def a_fifth(t_s):
    return t_s % 100 >= 80


def job(first_s=300.0, last_s=600.0, longest_s=1.0, gpus=8, world_size=None, first_rank=0, regions=()):
    times = {"count": 40, "first_s": first_s, "last_s": last_s} if first_s is not None else {}
    ranks = [Rank(rank=first_rank + gpu, gpu=f"GPU-{gpu}", longest_s=longest_s, **times) for gpu in range(gpus)]
    return Training(ranks=ranks, regions=list(regions), set_up=SetUp(world_size=world_size or gpus), **times)


def the_wait(finding):
    """How many GPUs waited, for which, and for what share of the run."""
    assert finding.id == "waiting-ranks"
    return int(finding.title.split()[0]), finding.evidence.get("culprit_gpus"), round(finding.evidence["share"], 2)


def idle_share(profile):
    waste = waste_of(recording_of(profile))
    return waste.idle_gpu_s / waste.held_gpu_s


def waited(profile):
    return any(WAITING in device.summary for device in profile.devices)


def test_half_a_run_at_a_barrier_is_lost_everywhere_and_rank_0_is_named():
    profile = judge(nodes.recording(away(first_half), training=job()))
    found, report = problems(profile), report_of(profile)
    assert [name for name, finding in found.items() if finding.topic == "usage"] == ["waiting-ranks"]
    assert found["waiting-ranks"].evidence["culprit_ranks"] == "0"
    assert found["waiting-ranks"].lost_gpu_s == pytest.approx(8 * 300, rel=0.01)
    assert "earlier step" in found["waiting-ranks"].action
    assert all(part in report.headline for part in ("7 GPUs", "rank 0", "50%", "$5.00", "$10"))
    tiles = {tile.label: tile for tile in report.tiles}
    assert (tiles["Busy"].value, tiles["Idle"].value) == ("50%", "40.4 GPU-min")
    assert tiles["Cost"].note.startswith("$5.05 of it idle")
    assert [(band.name, band.spans_s) for band in report.bands] == [("waiting for rank 0", [[0, 300]])]
    spent = task_spent("Flow/1/train/2", None, recording_of(profile), profile.findings, profile.totals)
    assert (spent.idle_usd, spent.finding.id) == (pytest.approx(5.05, abs=0.01), "waiting-ranks")


def test_a_stored_profile_and_its_smaller_forms_give_the_same_figures():
    profile = judge(nodes.recording(away(a_fifth), 3000))
    tiles = [[tile.label, tile.value] for tile in report_of(profile).tiles]
    for document in (card_of(profile), xcom_of(profile)):
        assert [[tile["label"], tile["value"]] for tile in document["report"]["tiles"]] == tiles
        assert document["report"]["charts"][0]["metrics"] == [WAITING]
    assert idle_share(gc.load(profile.to_dict())) == pytest.approx(0.21, abs=0.01)


@pytest.mark.parametrize("without", [(), (LIMIT,), (ACTIVITY,), ("name",), BARE], ids=str)
@pytest.mark.parametrize(("card", "gpus"), [(H100, 8), (V100, 2)], ids=["8 H100s", "2 V100s"])
def test_a_log_names_the_gpu_whatever_columns_it_lacks(tmp_path, card, gpus, without):
    log = nodes.write_log(tmp_path / "gpu.csv", away(first_half, 1, card=card), 600, gpus, card, without)
    profile = gc.load(log)
    assert (profile.findings[0].id, profile.findings[0].status) == ("waiting-ranks", "warn")
    assert "waited for GPU 1 for 50%" in profile.findings[0].title
    assert "culprit_ranks" not in profile.findings[0].evidence
    assert idle_share(profile) == pytest.approx(0.5, abs=0.02)


def test_a_t4_spins_at_over_half_of_its_limit():
    assert idle_share(judge(nodes.recording(away(first_half, card=T4), gpus=4, card=T4))) == pytest.approx(
        0.5, abs=0.02
    )


def test_ranks_are_named_by_their_number_in_the_job():
    two_away = lambda gpu, t_s: away(first_half, 1 if gpu < 4 else 6)(gpu, t_s)  # noqa: E731
    finding = judge(nodes.recording(two_away, training=job(world_size=16, first_rank=8))).findings[0]
    assert (finding.evidence["culprit_ranks"], finding.evidence["culprit_gpus"]) == ("9,14", "1,6")


def test_a_rank_that_evaluates_alone_is_waited_for_and_its_own_time_is_not_lost():
    finding = judge(nodes.recording(away(a_fifth, doing=EVALUATING), training=job(1, 580, 21))).findings[0]
    assert (finding.id, finding.evidence["culprit_ranks"]) == ("waiting-ranks", "0")
    assert finding.lost_gpu_s == pytest.approx(7 * 120, rel=0.02)
    assert "among all the ranks" in finding.action


def test_a_rank_that_saves_alone_gets_the_advice_for_checkpoints():
    saves = Region("checkpoint", 6, 120, [[t_s, t_s + 20] for t_s in range(80, 600, 100)])
    found = problems(judge(nodes.recording(away(a_fifth), training=job(1, 580, regions=[saves]))))
    assert found["waiting-ranks"].lost_gpu_s == pytest.approx(8 * 120, rel=0.02)
    assert found["waiting-ranks"].action == found["periodic-stalls"].action
    assert "Save less often" in found["waiting-ranks"].action


@pytest.mark.parametrize("without", [(), BARE], ids=str)
def test_when_every_gpu_spins_the_culprit_is_on_another_node(without):
    profile = judge(nodes.recording(away(first_half, rank=None), without=without))
    assert the_wait(profile.findings[0]) == (8, None, 0.5)
    assert "another node" in profile.findings[0].message
    assert profile.findings[0].blame is None


def test_a_job_with_no_other_node_is_not_sent_to_one():
    assert "node" not in judge(nodes.recording(away(first_half, rank=None), training=job())).findings[0].message


def test_a_gpu_outside_the_job_is_not_blamed():
    for unused in (H100.idle, H100.idle._replace(memory_used_mib=0)):
        timetable = lambda gpu, t_s, unused=unused: unused if gpu == 3 else away(first_half, None)(gpu, t_s)  # noqa: E731
        found = problems(judge(nodes.recording(timetable, gpus=4)))
        assert found["waiting-ranks"].title.startswith("3 GPUs waited in a collective")
        assert found["gpu-unused"].subject == "GPU-3"


def test_ranks_that_take_turns_have_no_culprit():
    finding = judge(nodes.recording(lambda gpu, t_s: away(a_fifth, t_s // 100 % 4)(gpu, t_s), 800, 4)).findings[0]
    assert (finding.id, "culprit_gpus" in finding.evidence) == ("waiting-ranks", False)
    assert "equal work" in finding.action


def test_a_lone_gpu_waits_only_if_it_is_known_to_have_peers():
    alone = nodes.recording(away(first_half, rank=None), gpus=1)
    assert not waited(judge(alone))
    assert idle_share(judge(replace(alone, training=job(gpus=1, world_size=4)))) == pytest.approx(0.5, abs=0.02)


def test_waits_shorter_than_a_reading_show_in_the_peers():
    slow, waiting = State(60, 390, 24, noise=0.02), State(100, 405, 24, noise=0.02)
    profile = judge(nodes.recording(lambda gpu, t_s: slow if gpu == 2 else waiting, 200, 4))
    assert the_wait(profile.findings[0]) == (3, "2", 0.4)
    assert idle_share(profile) == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize(
    ("rank", "doing", "without", "dips"),
    [
        (0, None, (), False),
        (0, EVALUATING, (), False),
        (None, None, (), False),
        (0, None, BARE, False),
        (0, EVALUATING, BARE, False),
        (0, None, (), True),
    ],
    ids=["saves", "evaluates", "another node", "saves, bare", "evaluates, bare", "and all idle now and then"],
)
def test_waits_much_shorter_than_a_bucket_are_still_counted(rank, doing, without, dips):
    def timetable(gpu, t_s):
        return H100.idle if dips and t_s % 100 < 4 else away(a_fifth, rank, doing)(gpu, t_s)

    whole = nodes.recording(timetable, 4000, 4, interval_s=4, without=without)
    coarse = coarsened(whole, Detail(16))
    assert coarse.devices[0].series["power_w"].step_s == 256
    finding = problems(judge(coarse))["waiting-ranks"]
    assert finding.evidence["share"] == pytest.approx(0.2, abs=0.03)
    assert finding.evidence.get("culprit_gpus") == (None if rank is None else "0")
    assert idle_share(judge(coarse)) == pytest.approx(idle_share(judge(whole)), abs=0.03)


def test_where_a_bucket_holds_idleness_and_lighter_work_too_the_estimate_is_low_and_the_rank_is_right():
    def timetable(gpu, t_s):
        return H100.idle if t_s % 100 < 4 else away(a_fifth, doing=EVALUATING)(gpu, t_s)

    finding = judge(coarsened(nodes.recording(timetable, 4000, 4, interval_s=4), Detail(16))).findings[0]
    assert (0.1 <= finding.evidence["share"] <= 0.2, finding.evidence["culprit_gpus"]) == (True, "0")


def test_a_short_wait_is_counted_and_only_noted():
    profile = judge(nodes.recording(away(lambda t_s: t_s < 30)))
    assert (problems(profile)["waiting-ranks"].status, profile.status) == ("info", "pass")
    assert "busy 94% of the time" in report_of(profile).headline


def test_the_simulated_scenario_gets_no_advice_that_contradicts_it():
    found = problems(simulation.profile("waiting-ranks", 80))
    assert list(found) == ["waiting-ranks"]
    assert the_wait(found["waiting-ranks"]) == (7, "0", 0.5)


def from_the_start(rank=3, card=H100):
    nothing_yet = card.idle._replace(memory_used_mib=0)
    return lambda gpu, t_s: nothing_yet if t_s < 20 else card.idle if gpu == rank else card.spin


@pytest.mark.parametrize(("card", "gpus"), [(H100, 8), (T4, 4), (V100, 2)])
def test_a_hang_in_the_first_collective_names_the_rank(card, gpus):
    run = nodes.recording(from_the_start(1, card), 400, gpus, card, state="running", training=job(None, gpus=gpus))
    profile = judge(run)
    assert [name for name, finding in problems(profile).items() if finding.topic == "usage"] == ["hang"]
    assert profile.findings[0].evidence == {"seconds": 380, "culprit_ranks": "1", "culprit_gpus": "1"}
    assert "py-spy dump on rank 1" in profile.findings[0].action
    assert idle_share(profile) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("rank", "without"), [(3, ()), (3, BARE), (None, ()), (None, (LIMIT, "name"))], ids=str)
def test_a_log_can_end_on_a_hang_in_the_first_collective(tmp_path, rank, without):
    profile = gc.load(nodes.write_log(tmp_path / "gpu.csv", from_the_start(rank), 400, without=without))
    assert list(problems(profile)) == ["hang"]
    assert profile.findings[0].evidence.get("culprit_gpus") == (rank and "3")
    assert profile.findings[0].action.startswith("Read the end of the log")


def test_low_sm_activity_in_a_hang_does_not_ask_for_a_larger_batch():
    def edit(reading):
        state = from_the_start()(int(reading.subject[-1]), reading.t_s)
        reading.values.update(zip(State._fields[:4], state, strict=False), dram_activity_pct=0, sm_activity_pct=2)

    profile = simulation.profile(
        "healthy", 400, 4, edit, state="running", context=Context("metaflow", requested_gpus=4)
    )
    assert list(problems(profile)) == ["hang"]
    assert "no less than it had" in report_of(profile).next_time.sentence


@pytest.mark.parametrize("state", ["failed", "interrupted"])
def test_a_dead_task_is_not_to_be_attached_to(state):
    def timetable(gpu, t_s):
        return H100.idle if state == "failed" and t_s > 770 else away(lambda t_s: t_s > 170)(gpu, t_s)

    found = problems(judge(nodes.recording(timetable, 800, 2, state=state, training=job(1, 170, gpus=2))))
    assert (found["hang"].evidence["culprit_ranks"], "waiting-ranks" in found) == ("0", False)
    assert "py-spy" not in (found["hang"].action or "")


@pytest.mark.parametrize(
    ("timetable", "state"),
    [
        (away(lambda t_s: t_s > 200, doing=EVALUATING), "running"),
        (away(lambda t_s: t_s > 200), "finished"),
        (away(lambda t_s: 100 < t_s < 580), "running"),
        (away(lambda t_s: t_s > 400), "running"),
    ],
    ids=["its peer is at work", "it finished", "it went on", "not for long"],
)
def test_a_wait_that_is_no_hang(timetable, state):
    found = problems(judge(nodes.recording(timetable, gpus=2, state=state)))
    assert ("hang" in found, found["waiting-ranks"].status) == (False, "warn")


def test_a_hang_ends_with_the_steps_body_and_not_with_the_saving_of_its_artifacts():
    saving = Region("saving artifacts", 1, 200, [[400, 600]])
    run = nodes.recording(lambda gpu, t_s: from_the_start(0)(gpu, t_s) if t_s < 400 else H100.idle, 600, 2)
    assert problems(judge(replace(run, saving=saving, state="failed")))["hang"].evidence["seconds"] == 380
    assert "hang" not in problems(judge(replace(run, saving=saving, state="running")))


def test_a_rank_that_is_still_writing_files_has_not_hung():
    run = nodes.recording(from_the_start(0), 400, 2, state="running")
    downloading = Host(series={"disk_write_mib_s": Series(100, *[[80.0] * 4] * 3)})
    assert list(problems(judge(replace(run, host=downloading)))) == ["waiting-ranks"]


COMPUTE_BOUND, SMALL_MODEL = State(100, 420, 0), State(100, 130, 8, noise=0.02)
NOT_WAITING = {
    "a compute-bound kernel": (lambda gpu, t_s: COMPUTE_BOUND, H100),
    "the same, after heavier work": (lambda gpu, t_s: H100.work if t_s < 200 else COMPUTE_BOUND, H100),
    "the same, beside an idle GPU": (lambda gpu, t_s: COMPUTE_BOUND if gpu else H100.idle, H100),
    "a T4 at its limit": (lambda gpu, t_s: State(100, 69, 1) if gpu and t_s > 20 else T4.idle, T4),
    "a capped card": (lambda gpu, t_s: State(100, 199, 1) if t_s > 20 else H100.idle, H100._replace(limit_w=200)),
    "a small model": (lambda gpu, t_s: SMALL_MODEL if t_s > 20 else H100.idle, H100),
    "a small model on one GPU": (lambda gpu, t_s: H100.idle if gpu else SMALL_MODEL, H100),
    "small models beside a large one": (lambda gpu, t_s: SMALL_MODEL if gpu else H100.work, H100),
    "light, uneven work after heavy": (
        lambda gpu, t_s: H100.work if t_s < 200 else State(100, 140, 9, noise=0.3),
        H100,
    ),
    "power that lags each burst": (
        lambda gpu, t_s: H100.idle if t_s % 10 < 4 else State(100, 115, 40) if t_s % 10 < 6 else H100.work,
        H100,
    ),
    "one GPU has less to do": (lambda gpu, t_s: H100.work if gpu else State(60, 390, 24), H100),
}


@pytest.mark.parametrize("name", NOT_WAITING)
def test_work_that_is_not_waiting(name):
    timetable, card = NOT_WAITING[name]
    for without in ((), (LIMIT,), (ACTIVITY,), BARE):
        run = nodes.recording(timetable, 600, 4, card, 2, without, state="running")
        for points in (1024, 16):
            assert with_waiting(form := coarsened(run, Detail(points))) is form, (without, points)


def test_what_only_memory_or_sm_activity_can_tell_from_a_spin():
    assert not waited(judge(nodes.recording(lambda gpu, t_s: H100.work if t_s < 200 else SMALL_MODEL, state="running")))
    nothing_loaded = State(100, 110, 0, memory_used_mib=0)
    assert not waited(judge(nodes.recording(lambda gpu, t_s: H100.work if t_s < 200 else nothing_loaded, gpus=2)))

    def all_sms_work(reading):
        reading.values["sm_activity_pct"] = 90

    assert not waited(simulation.profile("waiting-ranks", 80, edit=all_sms_work))


def test_steps_that_go_on_show_that_it_is_work():
    run = nodes.recording(lambda gpu, t_s: H100.work if t_s < 100 else H100.spin, gpus=2, state="running")
    assert waited(judge(run))
    assert not waited(judge(replace(run, training=job(100, 600, gpus=2))))


def test_work_that_always_read_like_a_spin_and_then_finished_was_work():
    assert not waited(judge(nodes.recording(lambda gpu, t_s: H100.spin if gpu else H100.idle, gpus=4)))


@needs_captures
def test_no_real_series_has_a_wait():
    plato = "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,temperature.gpu,power.draw"
    paths = sorted((CAPTURES / "timeseries").glob("*.csv"))
    assert len(paths) >= 5
    for path in paths:
        profile = gc.load(path, columns=plato if "plato" in path.name else None)
        assert not waited(profile), path.name
        for points in (256, 64, 16):  # as a longer run's buckets would be, and as if it were known to have peers
            run = replace(
                coarsened(recording_of(profile), Detail(points)), training=Training(set_up=SetUp(world_size=8))
            )
            assert with_waiting(run) is run, (path.name, points)


@needs_captures
def test_no_recorded_gpu_would_be_taken_to_wait_if_its_reading_lasted():
    columns = (
        "utilization.gpu [%]",
        "power.draw [W]",
        "utilization.memory [%]",
        "memory.used [MiB]",
        "power.limit [W]",
    )
    rows = []
    for path in (CAPTURES / "nvidia-smi-recordings").glob("*"):
        lines = path.read_text().splitlines()
        for at in (at for at, line in enumerate(lines) if line.startswith("timestamp, driver_version")):
            rows += csv.DictReader(lines[at : at + 2], skipinitialspace=True)
    figures = [[row[name].split()[0] for name in columns] for row in rows]
    fully_busy = [[float(cell) for cell in row] for row in figures if row[0] == "100"]
    assert len(fully_busy) >= 3  # an H100, an H200, and the L40S with nothing on it
    for *state, limit_w in fully_busy:
        run = nodes.recording(lambda gpu, t_s, now=State(*state): now, 400, 2, H100._replace(limit_w=limit_w), 4)  # noqa: B008
        assert not waited(judge(replace(run, state="running")))
