"""The watchdog's decisions, on a fake clock and over made-up readings and processes."""

import json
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
from gpucal_flow.watchdog.checks import ProgressCheck, news
from gpucal_flow.watchdog.evidence import Place
from gpucal_flow.watchdog.gpu_activity import GpuActivity
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.watchdog.verdict import Verdict
from gpucal_flow.watchdog.waiting import is_parked
from gpucal_flow.workload.boot.gpucal_stacks import WITH_COLLECTIVES

WORK = {"utilization_pct": 100, "memory_activity_pct": 40, "power_w": 600, "power_limit_w": 700}
SPIN = WORK | {"memory_activity_pct": 0, "power_w": 120}
IDLE = SPIN | {"utilization_pct": 0, "power_w": 70}
LIGHT = WORK | {"utilization_pct": 80}
UNREAD = {"power_w": 70}
NO_SUCH_PID = 2**23


def at(line, *inner):
    return (*(Place(f"/usr/lib/python3.11/{file}", 1, name) for file, name in inner), Place("/job/train.py", line, "f"))


ON_A_QUEUE = at(7, ("threading.py", "wait"), ("queue.py", "get"))
AT_A_BARRIER = at(9, ("site-packages/torch/distributed/distributed_c10d.py", "barrier"))


class Job:
    """Each GPU and each process is a function of the time. A process gives its stack, or None if it holds the GIL.

    `pending` gives, for the ranks that have one, the number of the collective that each has not completed.
    """

    root = NO_SUCH_PID - 1

    def __init__(self, monkeypatch, gpus, stacks, use=lambda t_s: {}, steps_until_s=0, assigned=True, **options):
        self.gpus, self.stacks, self.steps_until_s, self.t_s = gpus, stacks, steps_until_s, 0
        self.recorder, self.activity = Recorder(5.0), GpuActivity(5.0)
        devices = [Device(uuid=f"GPU-{n}", index=n, assigned=assigned) for n in range(len(gpus))]
        self.recorder.add(Inventory(Driver("ready" if gpus else "absent"), devices))
        self.pending, self.asked = options.pop("pending", {}), []
        uses = use if isinstance(use, list) else [use] * len(stacks)
        options["stacks"] = options.pop("reads_stacks", True)
        self.check = ProgressCheck(Settings(**options), self.activity, self, includes_root=False)
        monkeypatch.setattr(stack_requests, "ask", self.ask)
        monkeypatch.setattr(stack_requests, "force", lambda pids: {p: Answer(at(3), {}, {}, [], True) for p in pids})
        monkeypatch.setattr(
            process_activity, "_usage", lambda pid, _: process_activity._Counters(**uses[pid - NO_SUCH_PID](self.t_s))
        )

    def parents(self):
        return {NO_SUCH_PID + rank: self.root for rank in range(len(self.stacks))}

    def ask(self, pids, timeout_s, request=None):
        answers = {pid: self.answer(pid) for pid in pids}
        self.asked += [request] * bool(answers)
        for rank, seq in self.pending.items():
            if request and (answer := answers.get(NO_SUCH_PID + rank)):
                entry = {"profiling_name": "nccl:all_reduce", "collective_seq_id": seq(self.t_s)}
                dump = {"entries": [entry], "pg_config": {"0": {"ranks": str(list(range(len(self.stacks))))}}}
                answer.flight_records.append(json.dumps(dump).encode())
        return answers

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


def asleep(t_s):
    return {"main_thread_wakes": 1}


def looping(t_s):
    return at(20 + t_s // 10 % 7)


def test_a_hang_is_said_when_its_time_is_up_and_not_before(job):
    stuck = job([then(WORK, 100, IDLE)], [then(at(7), 100, ON_A_QUEUE)], steps_until_s=100)
    assert not stuck.until(390).is_hung
    assert stuck.until(400).hang.start_s == 100
    assert stuck.finding().evidence == {"start_s": 100, "seconds": 300, "file": "train.py", "line": 7}


@pytest.mark.parametrize(
    "case",
    [
        {"gpus": [always(WORK)], "stacks": [always(at(7))]},
        {"gpus": [always(IDLE), always(WORK)], "stacks": [always(at(7))]},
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
        {"gpus": [always(WORK)], "stacks": [looping]},
        {"gpus": [always(WORK)], "use": a_core},
        {"gpus": [always(WORK)], "stacks": [always(ON_A_QUEUE), always(at(7))]},
        {"gpus": [always(WORK)], "stacks": [always(ON_A_QUEUE), always(None)]},
        {"gpus": [always(WORK)], "reads_stacks": False},
        {"gpus": [lambda t_s: IDLE if t_s % 10 else WORK]},
        {"gpus": [always(WORK)], "stacks": [always(AT_A_BARRIER)] * 2, "use": lambda t_s: {"main_thread_wakes": t_s}},
        {"gpus": [always(WORK)], "stacks": [always(AT_A_BARRIER)] * 2, "use": lambda t_s: asleep(0) | a_core(t_s)},
        {"stacks": [always(AT_A_BARRIER), looping], "pending": {0: lambda t_s: t_s // 200}},
        {"stacks": [looping, looping], "pending": {0: always(5)}},
        {"stacks": [always(AT_A_BARRIER), looping, looping], "pending": {0: always(5)}},
        {"stacks": [always(AT_A_BARRIER), looping], "pending": {0: always(5)}, "steps_until_s": 9999},
    ],
    ids=[
        *("one long kernel", "one GPU of two", "seldom bursts", "light work", "MIG", "readings stop", "steps"),
        *("a stack that moves", "long calls that return", "one compiled call", "a compiler", "a checkpoint"),
        *("loading", "slow requests", "a slow download", "progress lines", "and no stacks", "a rank that prepares"),
        *("kernels without steps", "native threads", "one process of two on a queue", "one of two is unheard"),
        *("a busy GPU and no stacks", "frequent bursts", "a loop of collectives that wakes", "one that spins"),
        *("slow collectives", "an asynchronous collective", "one rank of three is early", "a rank that validates"),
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


@pytest.mark.parametrize("reading", [LIGHT, WORK])
@pytest.mark.parametrize(
    ("case", "culprits"),
    [
        ({"stacks": [always(ON_A_QUEUE)]}, None),
        ({"stacks": [always(ON_A_QUEUE)], "use": lambda t_s: {"main_thread_wakes": t_s // 5}}, None),
        ({"stacks": [always(AT_A_BARRIER), always(at(7))], "use": asleep}, "1"),
        ({"stacks": [always(at(8)), always(at(7))], "use": [a_core, asleep], "pending": {0: always(5)}}, "1"),
        ({"stacks": [always(at(8)), always(None)], "use": a_core, "pending": {0: always(5)}}, "1"),
        ({"stacks": [always(AT_A_BARRIER)] * 2, "use": a_core, "pending": dict.fromkeys((0, 1), always(5))}, None),
    ],
    ids=["a queue", "a DataLoader's wait", "asleep in a barrier", "NCCL", "the GIL", "all in one collective"],
)
def test_what_the_processes_show_outranks_a_reading_of_work(job, reading, case, culprits):
    stuck = job([always(reading)], **case, stop_on=("hang",))
    assert not stuck.until(300).is_hung
    assert (stuck.until(370).stopped_on, stuck.finding().evidence.get("culprit_ranks")) == ("hang", culprits)


ON_A_SOCKET = ("socket.py", "readinto")
IN_A_POOL = at(0, ON_A_SOCKET, ("concurrent/futures/thread.py", "_worker"))[:-1]


@pytest.mark.parametrize(
    ("main", "thread", "wakes", "is_hung"),
    [
        (ON_A_QUEUE, always(at(3, ON_A_SOCKET)), int, False),
        (ON_A_QUEUE, always(IN_A_POOL), int, False),
        (ON_A_QUEUE, always(IN_A_POOL), always(7), True),
        (ON_A_QUEUE, always(at(0, ON_A_SOCKET)[:-1]), int, True),
        (ON_A_QUEUE, lambda t_s: at(3) if t_s % 100 else at(3, ON_A_SOCKET), int, True),
        (at(7), always(IN_A_POOL), int, True),
    ],
    ids=["the user's", "a library's pool", "stalled", "a library's listener", "a heartbeat", "not waited for"],
)
def test_requests_on_threads_are_progress_while_the_main_thread_waits(job, monkeypatch, main, thread, wakes, is_hung):
    task = job([always(IDLE)], [always(main)])
    task.answer = lambda pid: Answer(main, {1: thread(task.t_s)}, {}, [], False, native_ids={1: 11})
    monkeypatch.setattr(process_activity, "_wakes", lambda pid, tid: wakes(task.t_s))
    assert task.until(400).is_hung is is_hung


@pytest.mark.parametrize(("line", "is_hung"), [("return self._sock.recv(size)", False), ("time.sleep(1)", True)])
def test_a_client_that_calls_recv_itself_is_receiving_when_it_wakes(job, tmp_path, line, is_hung):
    (source := tmp_path / "client.py").write_text(line)
    stack = (Place(str(source), 1, "read"), *at(7))
    assert job([], [always(stack)], lambda t_s: {"main_thread_wakes": t_s}).until(400).is_hung is is_hung


def test_a_rank_that_polls_while_its_peers_wait_is_the_culprit(job):
    stacks, pending = [always(at(8)), looping, always(at(8))], dict.fromkeys((0, 2), always(5))
    stuck = job([always(SPIN)], stacks, [a_core, asleep, a_core], pending=pending, stop_on=("hang",))
    assert (stuck.until(360).stopped_on, stuck.finding().evidence["culprit_ranks"]) == ("hang", "1")


@pytest.mark.parametrize(
    ("reading", "stack", "use"),
    [
        (SPIN, always(at(7)), lambda t_s: {"moved_bytes": t_s * 2**20}),
        (SPIN, looping, a_core),
        (WORK, always(at(7)), a_core),
        (WORK, looping, asleep),
        (UNREAD, looping, asleep),
    ],
    ids=["a checkpoint", "tokenising", "a long kernel", "evaluating", "evaluating on MIG"],
)
def test_a_rank_that_works_while_its_peers_wait_is_named_and_spared_and_withdrawn(job, reading, stack, use):
    stacks = [lambda t_s: AT_A_BARRIER if t_s <= 1000 else looping(t_s), stack]
    slow = job([always(reading)], stacks, [a_core, use], pending={0: always(5)}, stop_on=("hang",))
    assert (slow.until(1000).hang.is_busy, slow.check.verdict.stopped_on) == (True, None)
    assert (slow.finding().evidence["culprit_ranks"], "only be slow" in slow.finding().message) == ("1", True)
    assert (slow.until(1100).stopped_on, slow.finding()) == (None, None)


def test_a_wait_ends_when_the_rank_goes_on_to_another_collective(job):
    stacks = [then(at(8), 400, at(9)), looping]
    slow = job([], stacks, asleep, pending={0: then(5, 400, 6)})
    assert (slow.until(400).is_hung, slow.until(430).is_hung, slow.until(800).is_hung) == (True, False, True)


def test_a_checkpoint_that_stalls_is_a_new_hang_and_is_stopped(job):
    stacks, use = [always(AT_A_BARRIER), then(at(6), 400, at(7))], lambda t_s: {"moved_bytes": min(t_s, 500) * 2**20}
    stalled = job([], stacks, use, pending={0: always(5)}, stop_on=("hang",))
    before, after = stalled.until(790), stalled.until(800)
    assert (before.hang.is_busy, after.stopped_on, after.hang.start_s) == (True, "hang", 500)
    assert "    train.py:7 in f" in news(before, after, stalled.recording(Detail()))


@pytest.mark.parametrize(
    "case",
    [
        {"stacks": [always(ON_A_QUEUE)], "use": lambda t_s: {"main_thread_wakes": 10 * t_s}},
        {"stacks": [always(at(7))] * 2, "use": a_core, "pending": dict.fromkeys((0, 1), always(5))},
    ],
    ids=["a wait that paces kernels", "a collective behind a long kernel"],
)
def test_a_wait_that_may_be_feeding_a_busy_gpu_is_never_stopped(job, case):
    assert job([always(WORK)], **case, stop_on=("hang",)).until(1000).stopped_on is None


def test_steps_cost_no_look_and_work_without_them_few(job):
    busy = job([always(WORK)], [always(at(7))] * 2, steps_until_s=600, pending={0: lambda t_s: t_s})
    busy.until(640)
    assert busy.asked == []
    busy.until(1200)
    assert 0 < busy.asked.count(WITH_COLLECTIVES) <= 12
    assert busy.check.wait_s >= 45


@pytest.mark.parametrize(
    ("inner", "line", "parked"),
    [
        ([("selectors.py", "select"), ("multiprocessing/connection.py", "wait")], "", True),
        ([("concurrent/futures/thread.py", "_worker")], "", True),
        ([], "with self._lock:  # why", True),
        ([], "has_it = gate.acquire(timeout=5)", True),
        ([], "data = os.read(pipe, 1)", True),
        ([], "torch.cuda.synchronize()", False),
        ([], "with lock: loss.item()", False),
        ([], "with block:", False),
        ([("selectors.py", "select"), ("asyncio/base_events.py", "_run_once")], "", False),
        ([("threading.py", "run")], "", False),
        ([("site-packages/torch/cuda/__init__.py", "synchronize"), ("threading.py", "run")], "", False),
    ],
)
def test_only_a_wait_for_a_thread_or_a_process_is_parked(tmp_path, inner, line, parked):
    (source := tmp_path / "train.py").write_text(f"    {line}\n")
    assert is_parked([*at(1, *inner)[:-1], Place(str(source), 1, "f")]) is parked


def test_ranks_that_spin_at_100_percent_before_any_step_wait_for_the_one_that_is_elsewhere(job):
    stacks = [always(AT_A_BARRIER), always(AT_A_BARRIER), always(ON_A_QUEUE)]
    stuck = job([always(SPIN), always(SPIN), always(IDLE)], stacks, a_core)
    assert [(stack.ranks, stack.users_frame.line) for stack in stuck.until(310).stacks] == [([2], 7), ([0, 1], 9)]
    assert stuck.finding().evidence.items() >= {"culprit_ranks": "2", "line": 7}.items()


@pytest.mark.parametrize(("stop_on", "state"), [(("hang",), "failed"), ((), "interrupted")], ids=["stopped", "killed"])
def test_a_hang_that_ended_the_work_lends_its_action_to_the_headline(job, stop_on, state):
    stacks = [always(AT_A_BARRIER), always(ON_A_QUEUE)]
    stuck = job([always(SPIN), always(IDLE)], stacks, a_core, stop_on=stop_on)
    recording = stuck.until(340).added_to(stuck.recording(Detail()))
    headline = judge(replace(recording, state=state)).findings[0]
    assert (headline.evidence["cause"], "keeps rank 1 from the collective" in headline.action) == ("hang", True)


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
    activity = process_activity.ProcessActivity(starved, False, True)
    for tenth in range(20):
        starved.t_s = tenth / 10
        activity.look(starved.t_s, 0, gpus_spin=False)
    assert activity.signs.work_s >= 1.5


def test_a_pause_that_ends_leaves_no_finding_and_no_stacks(job):
    saving = job([then(IDLE, 400, WORK)], [then(ON_A_QUEUE, 400, at(8))])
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
