"""Which line is charged with the GPUs' idle time, on a fake clock."""

import itertools
import pickle

import pytest

from gpucal_flow.result import judge
from gpucal_flow.workload.activities import Activity
from gpucal_flow.workload.blame import Window
from gpucal_flow.workload.child_samples import Delivery
from gpucal_flow.workload.frames import UserLine
from gpucal_flow.workload.idle_account import MAX_SPANS, MAX_STORED_LINES, IdleAccount, worst_lines
from gpucal_flow.workload.stack_sampler import Sample
from tests.support.idle_runs import BUSY, IDLE, Loop, Run, Stage

WAIT = "gpu-wait"
ALWAYS_BUSY, ALWAYS_IDLE = Loop((9, WAIT, 1, BUSY)), Loop((1, "download", 1, IDLE))
# The stages of a loop. One line is to blame for all the idle time.
LOOPS = {
    "a longer wait": [(1, "cpu", 0.004, IDLE), (2, WAIT, 0.012, BUSY)],
    "overlapped work before": [(1, "decode", 0.05, BUSY), (2, WAIT, 0.02, BUSY), (3, "save", 0.03, IDLE)],
    "overlapped work after": [(1, "cpu", 0.025, IDLE), (2, "disk", 0.05, BUSY), (3, WAIT, 0.02, BUSY)],
    "a wait with no name": [(1, "cpu", 0.03, IDLE), (2, "cpu", 0.07, BUSY)],
    "the same, of equal length": [(1, "tokenize", 0.05, IDLE), (2, "sleep", 0.05, BUSY)],
    "launches and a copy": [(1, "loader", 0.04, IDLE), (2, "copy", 0.01, BUSY), (3, "launch", 0.06, BUSY)],
    "partly overlapped": [(1, "decode", 0.03, BUSY), (1, "decode", 0.05, IDLE), (2, "launch", 0.02, BUSY)],
    "slow, and like its neighbour": [(1, "sleep", 1.3, IDLE), (2, "sleep", 1.3, BUSY)],
    "a read-back": [(1, "cpu", 0.02, IDLE), (2, "read-back", 0.06, BUSY)],
    "a collective": [(1, "cpu", 0.02, IDLE), (2, "collective", 0.06, BUSY)],
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_idle_time_goes_to_its_line_and_not_to_waits_or_overlapped_work(name):
    found, truth_s = Run([loop := Loop(*LOOPS[name])]).go_on(60).idle_gpu_s(), loop.idle_until_s(60)
    assert found.pop(next(line for line, *_, is_idle in LOOPS[name] if is_idle)) == pytest.approx(truth_s, rel=0.15)
    assert sum(found.values()) < 0.15 * truth_s


def test_a_program_that_is_no_loop_has_its_lines_where_they_fell():
    phases = Loop((1, "download", 10.3, IDLE), (2, "cpu", 20.4, BUSY), (3, "save", 5.5, IDLE), (4, "cpu", 99, BUSY))
    first, second = Run([phases]).go_on(50).recording().idle_lines
    assert (first.line, first.kind, second.line, second.kind) == (1, "download", 3, "save")
    assert (first.idle_gpu_s, second.idle_gpu_s) == pytest.approx((10.3, 5.5), abs=0.6)
    assert [*first.spans_s, *second.spans_s] == [pytest.approx(span, abs=2) for span in ([0, 10.3], [30.7, 36.2])]


def test_launches_get_the_idle_time_that_nothing_else_explains():
    loop = Loop((1, "loader", 0.005, IDLE), (2, "launch", 0.045, IDLE), (2, "launch", 0.05, BUSY))
    assert Run([loop]).go_on(40).idle_gpu_s() == pytest.approx({2: 18, 1: 2}, abs=1)


@pytest.mark.parametrize(("is_late", "idle_s"), [(True, 24), (False, 14)])
def test_idle_time_within_a_wait_is_the_lines_before_it_only_if_the_samples_came_late(is_late, idle_s):
    loop = Loop((1, "cpu", 0.0023, IDLE), (2, WAIT, 0.0017, IDLE, is_late), (2, WAIT, 0.006, BUSY))
    assert Run([loop]).go_on(60).idle_gpu_s() == pytest.approx({1: idle_s}, rel=0.15)


def test_a_wait_for_the_gpu_is_never_charged_but_a_copy_from_an_idle_gpu_is():
    assert Run([Loop((1, WAIT, 1, IDLE))]).go_on(10).idle_gpu_s() == {}
    (line,) = Run([Loop((1, "read-back", 1, IDLE))]).go_on(10).recording().idle_lines
    assert line.kind == "copy"


def test_making_a_list_beside_an_idle_gpu_is_cpu_work_and_no_copy():
    converting = Activity("read-back", (1,), UserLine("/nowhere/flow.py", 1, "work", "rows.tolist"))
    account = IdleAccount()
    account.add(Window(0, 5, 1.0, {converting: 5}, 100), 0)
    account.settle()
    assert [line.kind for line in worst_lines([(account, 1)], 1)] == ["cpu"]


@pytest.mark.parametrize(("kind", "idle_pct"), [("cpu", 20), ("sleep", 30), ("subprocess", 20), ("subprocess", 70)])
def test_the_one_call_that_keeps_a_gpu_working_is_not_blamed_for_its_gaps(kind, idle_pct):
    loop = Loop((1, kind, idle_pct / 1000, IDLE), (1, kind, (100 - idle_pct) / 1000, BUSY))
    assert Run([loop]).go_on(30).idle_gpu_s() == {}


def test_python_that_outlasts_the_kernels_that_it_overlaps_is_blamed():
    loop = Loop((1, "cpu", 0.07, BUSY), (1, "cpu", 0.025, IDLE), (2, "launch", 0.005, BUSY))
    assert Run([loop]).go_on(60).idle_gpu_s()[1] == pytest.approx(15, rel=0.25)


def test_a_reading_of_the_moment_blames_only_what_ran_at_that_moment():
    loop = Loop((1, "sleep", 0.6, BUSY), (2, "sleep", 0.7, IDLE), (1, "sleep", 0.7, BUSY))
    found = Run([loop], reading_s=0.01).go_on(40).idle_gpu_s()
    assert found[2] > 14 > 1 > found.get(1, 0)


def test_a_pause_that_ended_before_sampling_began_is_not_the_next_lines():
    run = Run([Loop((1, "cpu", 9.9, BUSY), (2, "save", 1.1, IDLE), (3, "tokenize", 99, BUSY))])
    assert 3 not in run.go_on(11).go_on(9).idle_gpu_s()


def test_a_commands_first_line_gets_the_time_before_its_first_sample_but_not_before_its_start():
    run = Run([ALWAYS_IDLE], {((1,), None): Loop((None, "subprocess", 1, IDLE)), ((2, 1), None): ALWAYS_IDLE})
    run.ledger.processes.add(Delivery([2, 1], None, [Sample(2, 2, ())]))
    assert run.go_on(4, silent=[2]).go_on(4).idle_gpu_s() == pytest.approx({1: 6}, abs=0.3)


def test_nothing_is_sampled_or_charged_while_the_gpus_are_busy():
    run = Run([Loop((1, "cpu", 0.095, BUSY), (2, "cpu", 0.005, IDLE))]).go_on(100)
    assert (run.sampled_s, run.idle_gpu_s()) == (1, {})


def test_sampling_ends_soon_after_a_pause_and_stays_on_for_pauses_that_recur():
    assert Run([Loop((1, "download", 10, IDLE), (2, WAIT, 999, BUSY))]).go_on(100).sampled_s < 15
    often = Run([Loop((2, WAIT, 9, BUSY), (1, "save", 1.2, IDLE))]).go_on(204)
    assert often.idle_gpu_s() == pytest.approx({1: 24}, rel=0.2)


def test_ranks_at_one_line_count_each_gpu_once_and_share_its_cost():
    ranks = {((10 + rank, 1), gpu): ALWAYS_IDLE for rank, gpu in enumerate(("0", "1", "1", None))}
    run = Run([ALWAYS_IDLE] * 2, {((1,), None): Loop((None, "subprocess", 1, IDLE)), **ranks}).go_on(36)
    profile = judge(recording := run.recording(price_per_hour=10))
    (line,) = recording.idle_lines
    assert (line.idle_gpu_s, line.idle_s, line.idle_usd) == pytest.approx((72, 36, 0.1), rel=0.05)
    assert line.idle_gpu_s <= profile.totals.idle_gpu_s


def test_a_rank_answers_for_its_own_gpu_alone():
    overlapped = Loop((2, "cpu", 1, BUSY))
    run = Run([overlapped, ALWAYS_IDLE], {((10, 1), "0"): overlapped, ((11, 1), "GPU-1"): ALWAYS_IDLE}).go_on(20)
    assert run.idle_gpu_s() == pytest.approx({1: 20}, rel=0.1)


def test_a_rank_that_waits_for_another_passes_its_idle_time_on():
    barrier = Loop((2, "collective", 1, IDLE))
    run = Run([ALWAYS_IDLE, barrier], {((10, 1), "0"): ALWAYS_IDLE, ((11, 1), "1"): barrier}).go_on(20)
    assert run.idle_gpu_s() == pytest.approx({1: 40}, rel=0.1)


def test_no_line_is_blamed_for_a_gpu_that_is_left_unused():
    assert Run([Loop((1, "cpu", 1, BUSY)), ALWAYS_IDLE]).go_on(20).idle_gpu_s() == {}
    starved = Loop(*LOOPS["a longer wait"])
    assert Run([starved, ALWAYS_IDLE]).go_on(40).idle_gpu_s() == pytest.approx({1: 10}, rel=0.15)


def test_a_wait_for_workers_is_charged_to_what_they_do():
    main = Loop((5, "loader", 0.06, IDLE), (6, WAIT, 0.04, BUSY))
    worker = Loop((20, "decode", 0.03, IDLE), (21, "cpu", 0.01, IDLE), (None, "loader", 0.01, IDLE))
    helper = Loop((None, "download", 1, IDLE))
    processes = {((1,), None): main, ((2, 1), None): worker, ((3, 1), None): worker, ((4, 1), None): helper}
    processes[(5, 99), None] = helper  # a daemon
    lines = Run([main], processes).go_on(50).recording().idle_lines
    assert [(line.line, line.waited_at, line.waited_for) for line in lines] == [
        (20, "flow.py:5", "loader"),
        (21, "flow.py:5", "loader"),
    ]
    assert [line.idle_gpu_s for line in lines] == pytest.approx([22.5, 7.5], rel=0.15)


def test_a_child_that_held_the_gil_for_minutes_is_waited_for():
    run = Run([ALWAYS_IDLE], {((2, 1), None): ALWAYS_IDLE}).go_on(5).go_on(200, silent=[2])
    run.ledger.processes.add(Delivery([2, 1], None, [Sample(5, 205, (Stage(7, "cpu", 1, IDLE).activity,))]))
    assert run.go_on(5).idle_gpu_s() == pytest.approx({7: 200, 1: 10}, rel=0.1)


def test_memory_is_bounded_whatever_the_number_of_lines():
    class EverNew(Loop):
        lines = itertools.count(2)

        def at(self, t_s):
            return Stage(1 if t_s % 7 < 1 else next(self.lines), "cpu", 1, IDLE)

    def size():
        return len(pickle.dumps([run.ledger._accounts, run.ledger._polls, run.ledger.processes]))

    run = Run([EverNew((1, "cpu", 1, IDLE))]).go_on(200)
    early = size()
    lines = run.go_on(1000).recording().idle_lines
    assert size() < 1.5 * early
    assert (lines[0].line, len(lines[0].spans_s)) == (1, MAX_SPANS)
    assert len(lines) <= MAX_STORED_LINES
