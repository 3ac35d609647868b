"""The watchdog's decisions, on a fake clock and over made-up readings and processes."""

from dataclasses import replace

import pytest

from gpucal_flow.model.hang import Collective, Hang, RankState, joined
from gpucal_flow.model.reading import Inventory, Reading
from gpucal_flow.model.recorder import Detail, Recorder
from gpucal_flow.model.recording import Context, Device, Driver, Recording
from gpucal_flow.model.training import Rank, Training
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.result import judge
from gpucal_flow.watchdog import process_activity, stack_requests
from gpucal_flow.watchdog.checks import ProgressCheck
from gpucal_flow.watchdog.evidence import Place
from gpucal_flow.watchdog.gpu_activity import GpuActivity
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.watchdog.verdict import Verdict

WORK = {"utilization_pct": 100, "memory_activity_pct": 40, "power_w": 600, "power_limit_w": 700}
SPIN = WORK | {"memory_activity_pct": 0, "power_w": 120}
IDLE = SPIN | {"utilization_pct": 0, "power_w": 70}
UNREAD = {"power_w": 70}
NO_SUCH_PID = 2**23


def at(line, *inner):
    return (*(Place(f"/usr/lib/python3.11/{file}", 1, name) for file, name in inner), Place("/job/train.py", line, "f"))


ON_A_QUEUE = at(7, ("threading.py", "wait"), ("queue.py", "get"))
AT_A_BARRIER = at(9, ("site-packages/torch/distributed/distributed_c10d.py", "barrier"))


class Job:
    """Each GPU and each process is a function of the time. A process gives its stack, or None if it holds the GIL."""

    root = NO_SUCH_PID - 1

    def __init__(self, monkeypatch, gpus, stacks, use=lambda t_s: {}, steps_until_s=0, assigned=True, **options):
        self.gpus, self.stacks, self.steps_until_s, self.t_s = gpus, stacks, steps_until_s, 0
        self.recorder, self.activity = Recorder(5.0), GpuActivity(5.0)
        devices = [Device(uuid=f"GPU-{n}", index=n, assigned=assigned) for n in range(len(gpus))]
        self.recorder.add(Inventory(Driver("ready" if gpus else "absent"), devices))
        options["stacks"] = options.pop("reads_stacks", True)
        self.check = ProgressCheck(Settings(**options), self.activity, self, includes_root=False)
        monkeypatch.setattr(stack_requests, "ask", lambda pids, *_: {pid: self.answer(pid) for pid in pids})
        monkeypatch.setattr(stack_requests, "force", lambda pids: {p: Answer(at(3), {}, {}, [], True) for p in pids})
        monkeypatch.setattr(process_activity, "_usage", lambda *_: process_activity._Counters(**use(self.t_s)))

    def parents(self):
        return {NO_SUCH_PID + rank: self.root for rank in range(len(self.stacks))}

    def answer(self, pid):
        rank, world = pid - NO_SUCH_PID, len(self.stacks)
        stack = self.stacks[rank](self.t_s)
        return stack and Answer(stack, {}, {"RANK": rank, "WORLD_SIZE": world} if world > 1 else {}, [], False)

    def until(self, end_s):
        while self.t_s < end_s and not self.check.verdict.stopped_on:
            self.t_s += 5
            for number, gpu in enumerate(self.gpus):
                if values := gpu(self.t_s):
                    gaps = {} if "utilization_pct" in values else {"utilization_pct": "not supported"}
                    self.recorder.add(reading := Reading(self.t_s, f"GPU-{number}", values, gaps))
                    self.activity.add(reading)
            if self.t_s % 10 == 0:
                self.check.run(self.recording(Detail(1, ())))
        return self.check.verdict

    def recording(self, detail):
        training = Training(ranks=[Rank(count=1, last_s=min(self.t_s, self.steps_until_s))])
        recording = replace(self.recorder.snapshot(self.t_s, detail), training=training, state="running")
        return replace(recording, hang_after_s=300)

    def finding(self):
        findings = judge(self.check.verdict.added_to(self.recording(Detail()))).findings
        return next((finding for finding in findings if finding.id == "hang"), None)


@pytest.fixture
def job(monkeypatch):
    return lambda *args, **options: Job(monkeypatch, *args, **options)


def always(value):
    return lambda t_s: value


def then(first, at_s, second):
    return lambda t_s: first if t_s <= at_s else second


def a_core(t_s):
    return {"cpu_s": t_s}


def test_a_hang_is_said_when_its_time_is_up_and_not_before(job):
    stuck = job([then(WORK, 100, IDLE)], [always(ON_A_QUEUE)])
    assert not stuck.until(390).is_hung
    assert stuck.until(400).hang.start_s == 100
    assert stuck.finding().evidence == {"start_s": 100, "seconds": 300, "file": "train.py", "line": 7}


@pytest.mark.parametrize(
    "case",
    [
        {"gpus": [always(WORK)]},
        {"gpus": [always(IDLE), always(WORK)]},
        {"gpus": [lambda t_s: IDLE if t_s % 200 != 5 else WORK]},
        {"gpus": [always(SPIN)], "stacks": [always(at(7))]},
        {"gpus": [always(UNREAD)], "stacks": [always(at(7))]},
        {"gpus": [then(WORK, 50, None)], "stacks": [always(at(7))]},
        {"steps_until_s": 9999},
        {"stacks": [lambda t_s: at(t_s // 10 % 2)]},
        {"stacks": [lambda t_s: None if t_s % 100 else at(7)], "use": a_core},
        {"use": a_core},
        {"use": lambda t_s: {"ended_childrens_cpu_s": t_s}},
        {"use": lambda t_s: {"moved_bytes": t_s * 2**20}},
        {"use": lambda t_s: {"resident_bytes": t_s * 2**20}},
        {"use": lambda t_s: {"main_thread_read_bytes": t_s}},
        {"stacks": [always(at(7, ("socket.py", "readinto")))], "use": lambda t_s: {"main_thread_wakes": t_s}},
        {"stacks": [always(at(7))], "use": lambda t_s: {"main_thread_written_bytes": t_s}},
        {"stacks": [always(at(7))], "use": lambda t_s: {"main_thread_written_bytes": t_s}, "reads_stacks": False},
        {"gpus": [always(IDLE), always(SPIN)], "stacks": [lambda t_s: at(t_s // 10 % 3), always(AT_A_BARRIER)]},
    ],
    ids=[
        *("one long kernel", "one GPU of two", "seldom bursts", "light work", "MIG", "readings stop", "steps"),
        *("a stack that moves", "long calls that return", "one compiled call", "a compiler", "a checkpoint"),
        *("loading", "slow requests", "a slow download", "progress lines", "and no stacks", "a rank that prepares"),
    ],
)
def test_healthy_long_work_is_never_a_hang(job, case):
    healthy = job(**{"gpus": [always(IDLE)], "stacks": [always(ON_A_QUEUE)]} | case, stop_on=("hang",))
    assert (healthy.until(1000), healthy.finding()) == (Verdict(), None)


@pytest.mark.parametrize(
    "case",
    [
        {"gpus": []},
        {"gpus": [always(UNREAD)]},
        {"stacks": [lambda t_s: at(8) if t_s % 100 == 0 else ON_A_QUEUE]},
        {"use": lambda t_s: {"cpu_s": t_s / 50, "moved_bytes": 2000 * t_s}},
        {"stacks": [always(None)], "use": a_core},
        {"gpus": [then(WORK, 20, SPIN)], "use": a_core},
        {"gpus": [always(SPIN)]},
        {"use": lambda t_s: {"main_thread_wakes": t_s}},
        {"stacks": [always(at(7, ("socket.py", "readinto")))]},
        {"stacks": [always(at(7)), always(AT_A_BARRIER)], "use": lambda t_s: {"main_thread_written_bytes": t_s}},
    ],
    ids=[
        *("no GPU", "MIG", "a wait that polls", "a heartbeat", "the GIL", "a peer on another node"),
        *("on a queue beside a spin", "a queue with a timeout", "a silent socket", "a rank that logs its wait"),
    ],
)
def test_work_that_stands_still_is_a_hang(job, case):
    stuck = job(**{"gpus": [always(IDLE)], "stacks": [always(ON_A_QUEUE)]} | case, stop_on=("hang",))
    assert (stuck.until(1000).stopped_on, stuck.t_s <= 330) == ("hang", True)


def test_ranks_that_spin_at_100_percent_before_any_step_wait_for_the_one_that_is_elsewhere(job):
    stacks = [always(AT_A_BARRIER), always(AT_A_BARRIER), always(ON_A_QUEUE)]
    stuck = job([always(SPIN), always(SPIN), always(IDLE)], stacks, a_core)
    assert [(stack.ranks, stack.users_frame.line) for stack in stuck.until(310).stacks] == [([2], 7), ([0, 1], 9)]
    assert stuck.finding().evidence.items() >= {"culprit_ranks": "2", "line": 7}.items()


def test_a_node_gives_the_jobs_others_time_to_record_the_hang_before_it_stops(job):
    node = job([always(IDLE)], [always(AT_A_BARRIER)], stop_on=("hang",))
    node.answer = lambda pid: Answer(AT_A_BARRIER, {}, {"RANK": 0, "WORLD_SIZE": 2}, [], False)
    assert (node.until(310).is_hung, node.check.verdict.stopped_on) == (True, None)
    assert node.until(330).stopped_on == "hang"


def test_time_in_which_the_job_was_frozen_does_not_count(job):
    frozen = job([], [always(ON_A_QUEUE)])
    frozen.until(100)
    frozen.t_s += 3600
    assert not frozen.until(3750).is_hung
    assert frozen.until(4000).is_hung


def test_a_process_with_a_fifth_of_a_core_is_at_work_however_often_it_is_looked_at(job):
    starved = job([], [always(at(7))], use=lambda t_s: {"cpu_s": round(t_s / 5, 2)})
    activity, moved_s = process_activity.ProcessActivity(starved, False, True), []
    for tenth in range(20):
        starved.t_s = tenth / 10
        moved_s.append(activity.look(starved.t_s, 0, gpus_spin=False))
    assert max(moved_s) >= 1.5


def test_a_pause_that_ends_leaves_no_finding_and_no_stacks(job):
    saving = job([then(IDLE, 400, WORK)], [always(ON_A_QUEUE)])
    assert saving.until(400).is_hung
    recording = saving.until(500).added_to(saving.recording(Detail()))
    assert (recording.hang, recording.stacks, saving.finding()) == (Hang(0, 410), [], None)


@pytest.mark.parametrize(
    ("state", "end_s", "last_step_s", "stands"),
    [
        ("running", None, 100, True),
        ("finished", None, 100, False),
        ("failed", 970, 100, True),
        ("failed", 970, 990, False),
        ("failed", 500, 100, False),
        ("running", 990, 100, False),
    ],
)
def test_a_hang_stands_unless_the_work_got_over_it(state, end_s, last_step_s, stands):
    training = Training(last_s=last_step_s)
    recording = Recording(state=state, duration_s=1000, hang_after_s=300, hang=Hang(100, end_s), training=training)
    assert any(finding.id == "hang" for finding in judge(recording).findings) is stands


def test_a_longer_hang_after_s_silences_the_readings_too(job):
    spinning = job([then(WORK, 100, SPIN)] * 2, [always(AT_A_BARRIER)] * 2, hang_after_s=3600)
    spinning.until(1000)
    assert spinning.finding() is None
    unwatched = replace(spinning.recording(Detail()), hang_after_s=None)
    assert "hang" in [finding.id for finding in judge(unwatched).findings]


def test_the_culprit_of_one_node_is_found_from_the_waits_of_another():
    waits = [Collective("all_reduce", "0", 5)]
    here = Hang(
        10, ranks=[RankState(rank, waits, {"0": 4}) for rank in (0, 1)], groups={"0": [0, 1, 2, 3]}, world_size=4
    )
    there = Hang(12, ranks=[RankState(2, waits, {"0": 4}), RankState(3)], world_size=4)

    def finding(hang):
        findings = judge(Recording(state="running", duration_s=400, hang_after_s=300, hang=hang)).findings
        return next(finding for finding in findings if finding.id == "hang")

    assert ("culprit_ranks" in finding(here).evidence, "ranks 2, 3" in finding(here).message) == (False, True)
    assert finding(joined([here, there])).evidence["culprit_ranks"] == "3"


def idle_job(job, gpus, **options):
    return job(gpus, [lambda t_s: at(t_s // 10 % 2)], stop_on=("idle",), idle_after_s=600, **options)


def test_idle_gpus_stop_work_that_is_moving_and_its_stacks_are_kept(job):
    idle = idle_job(job, [then(WORK, 100, IDLE), always(IDLE)])
    verdict = idle.until(2000)
    assert (verdict.stopped_on, idle.t_s, verdict.hang, len(verdict.stacks)) == ("idle", 710, None, 1)


@pytest.mark.parametrize(
    "gpus",
    [
        [],
        [always(UNREAD)],
        [always(IDLE), always(UNREAD)],
        [then(IDLE, 300, None)],
        [lambda t_s: IDLE if t_s % 500 else UNREAD],
        [lambda t_s: IDLE if t_s % 500 > 60 else None],
        [lambda t_s: IDLE if t_s % 500 != 5 else IDLE | {"utilization_pct": (2, 0, 60)}],
        [always(IDLE | {"utilization_pct": -1})],
        [always(IDLE), always(WORK)],
    ],
    ids=["none", "unread", "one unread", "lost", "errors", "gaps", "bursts", "nonsense", "one works"],
)
def test_only_unbroken_readings_of_idleness_are_idleness(job, gpus):
    assert idle_job(job, gpus).until(2000).stopped_on is None


def test_a_gpu_that_is_not_known_to_be_the_tasks_is_not_its_idleness(job):
    shared = idle_job(job, [always(IDLE)] * 2, assigned=False)
    assert shared.until(1000).stopped_on is None
    for requested, idle_s in ((1, 0), (2, 995)):
        recording = replace(shared.recording(Detail()), context=Context(requested_gpus=requested))
        assert shared.activity.idle_s(recording) == idle_s
