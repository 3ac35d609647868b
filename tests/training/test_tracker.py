import itertools
import threading
import types

import pytest

from gpucal_flow.record.training import Stalls
from gpucal_flow.training.cuda import Allocator, CudaClock
from tests.support import loops


def test_the_first_steps_are_left_out_of_the_times():
    rank = loops.rank(103, lambda step: {"forward": 60} if step < 2 else {})
    assert rank.phases_s == {"data": 0.001, "forward": 0.03, "backward": 0.06, "optimizer": 0.005, "other": 0.001}
    assert (rank.count, rank.first_s, rank.p50_s, rank.stalls) == (103, 60.067, 0.097, None)
    assert rank.samples_per_s == pytest.approx(32 / 0.097, rel=1e-3)


def test_percentiles_are_within_two_percent():
    rank = loops.rank(1003, lambda step: {"forward": step * 37 % 1000 / 1000}, data=0, backward=0, optimizer=0, other=0)
    assert (rank.p50_s, rank.p90_s) == pytest.approx((0.5, 0.9), rel=0.02)


def test_stalls_are_found_with_their_period_and_their_phase():
    rank = loops.rank(500, lambda step: {"other": 2.001} if step % 50 == 49 else {})
    assert rank.stalls == Stalls(10, 20.0, 50, "other")


def test_an_evaluations_batches_are_neither_samples_nor_a_wait():
    loop = loops.Loop()
    for step in range(100):
        for _ in range(40 * (step % 20 == 19)):
            loop.span("data", 0.05, 128)
        loop.step()
    rank = loop.tracker.rank()
    assert (rank.stalls.phase, rank.stalls.every_steps) == ("evaluation", 20)
    assert rank.phases_s["data"] <= 0.001
    assert rank.samples_per_s == pytest.approx(32 / rank.mean_s, rel=1e-3)


def test_a_prefetching_threads_wait_is_not_the_loops():
    loop, counted = loops.Loop(), []
    thread = threading.Thread(target=lambda: counted.append(loop.tracker.enter("data")))
    thread.start()
    thread.join()
    assert counted == [False]


def test_jobs_that_ran_one_after_the_other_are_not_added_up():
    training = loops.job(loops.rank(100, number=0), loops.rank(200, number=1, start_s=50), loops.rank(60, start_s=50))
    assert (training.count, len(training.ranks)) == (200, 3)
    assert training.samples_per_s == pytest.approx(32 / 0.097, rel=1e-3)


class Queue:
    """Stands in for torch.cuda, which needs a GPU: a stream that runs behind the host. It cannot be synchronised."""

    def __init__(self, loop):
        self.loop, self.free_at_s, self.is_capturing, self.events = loop, 0.0, False, 0

    def launch(self, seconds):
        self.free_at_s = max(self.free_at_s, self.loop.now_s) + seconds

    def is_current_stream_capturing(self):
        return self.is_capturing

    def current_stream(self, device):
        return device

    def Event(self, enable_timing):
        self.events += 1
        at_s = max(self.free_at_s, self.loop.now_s)

        def elapsed_time(end):
            assert end.query()
            return 1000 * (end.at_s - at_s)

        done = lambda: self.loop.now_s >= at_s  # noqa: E731
        return types.SimpleNamespace(at_s=at_s, record=lambda stream: None, query=done, elapsed_time=elapsed_time)


def on_a_queue(fetch_s, capturing=False):
    loop = loops.Loop()
    queue, tracker = Queue(loop), loop.tracker
    queue.is_capturing = capturing
    clock = CudaClock(queue, 0, tracker)
    for _ in range(150):
        loop.span("data", fetch_s)
        queue.launch(0.03)
        tracker.enter("backward")
        loop.now_s = queue.free_at_s  # as loss.item() does
        queue.launch(0.06)
        tracker.leave()
        tracker.end_step()
        clock.step_ended()
    return clock.describe(tracker.rank()), queue


@pytest.mark.parametrize(("fetch_s", "exposed_s"), [(0.05, 0), (0.1, 0.04)])
def test_on_a_gpu_only_the_wait_that_its_queue_does_not_hide_counts(fetch_s, exposed_s):
    rank, queue = on_a_queue(fetch_s)
    assert rank.phases_s == pytest.approx({"data": exposed_s, "forward": 0.03, "backward": 0.06, "other": 0})
    assert rank.clock == "cuda"
    assert 0 < queue.events < 150 * 6 / 2


def test_no_event_is_recorded_into_a_cuda_graph():
    rank, queue = on_a_queue(0.05, capturing=True)
    assert (queue.events, rank.phases_s, rank.count) == (0, {}, 150)


def test_the_allocators_peak_survives_the_works_own_reset():
    peaks = itertools.chain([900], itertools.repeat(500))

    def memory_stats(device):
        peak = next(peaks) * 2**20
        return {"allocated_bytes.all.peak": peak, "reserved_bytes.all.peak": peak, "allocated_bytes.all.current": 2**20}

    allocator = Allocator(types.SimpleNamespace(memory_stats=memory_stats))
    for count in range(1, 10_000):
        allocator.step_ended(0, count)
    rank = allocator.describe(loops.rank(5))
    assert (rank.peak_allocated_mib, rank.allocation_retries) == (900, 0)
    assert 16 <= len(rank.allocated_mib) <= 32
