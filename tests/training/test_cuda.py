"""The CUDA clock and the allocator's figures, over a stand-in for torch.cuda. tests/gpu has the real one."""

import contextlib
import gc
import itertools
import os
import types
import weakref

import pytest

from gpucal_flow.training.cuda import Allocator, CudaClock
from gpucal_flow.training.process import Follower
from tests.support import loops


class Queue:
    """Stands in for torch.cuda: the stream "main" runs behind the host, and others are idle. None can be waited for."""

    def __init__(self, loop):
        self.loop, self.free_at_s, self.is_capturing, self.events = loop, 0.0, False, 0
        self.stream, self.current_device, self.alive = "main", 0, weakref.WeakSet()

    def launch(self, seconds):
        self.free_at_s = max(self.free_at_s, self.loop.now_s) + seconds

    def is_current_stream_capturing(self):
        return self.is_capturing

    def current_stream(self, device):
        return self.stream

    @contextlib.contextmanager
    def device(self, device):
        before, self.current_device = self.current_device, device
        yield
        self.current_device = before

    def Event(self, enable_timing):
        self.events += 1
        self.alive.add(event := Event(self))
        return event


class Event:
    def __init__(self, queue):
        self.queue = queue

    def record(self, stream):
        self.at_s = max(self.queue.free_at_s if stream == "main" else 0, self.queue.loop.now_s)

    def query(self):
        assert not self.queue.is_capturing, "a query breaks a capture"
        return self.queue.loop.now_s >= self.at_s

    def elapsed_time(self, end):
        assert end.query()
        assert self.queue.current_device == 1, "an older torch would start CUDA on the current device"
        return 1000 * (end.at_s - self.at_s)


def on_a_queue(fetch_s, capturing=False, fetch_on="main"):
    loop = loops.Loop()
    queue, tracker = Queue(loop), loop.tracker
    queue.is_capturing = capturing
    clock = CudaClock(queue, 1, tracker)
    while tracker.count < 150 or not (capturing or queue.alive):
        queue.stream = fetch_on
        loop.span("data", fetch_s)
        queue.stream = "main"
        queue.launch(0.03)
        tracker.enter("backward")
        loop.now_s = queue.free_at_s  # as loss.item() does
        queue.launch(0.06)
        tracker.leave("backward")
        tracker.end_step()
        clock.step_ended()
    return clock.describe(tracker.rank()), queue, clock


@pytest.mark.parametrize("fetch_on", ["main", "a prefetcher's stream"])
@pytest.mark.parametrize(("fetch_s", "exposed_s"), [(0.05, 0), (0.1, 0.04)])
def test_on_a_gpu_only_the_wait_that_its_queue_does_not_hide_counts(fetch_s, exposed_s, fetch_on):
    rank, queue, _ = on_a_queue(fetch_s, fetch_on=fetch_on)
    assert rank.phases_s == pytest.approx({"data": exposed_s, "forward": 0.03, "backward": 0.06, "other": 0})
    assert rank.clock == "cuda"
    assert 0 < queue.events < 150 * 6 / 2


def test_no_event_is_recorded_into_a_cuda_graph():
    rank, queue, _ = on_a_queue(0.05, capturing=True)
    assert (queue.events, rank.phases_s, rank.count) == (0, {}, 150)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_fork_frees_no_event_and_the_end_of_a_watch_leaves_none_for_a_later_one(tmp_path):
    """torch aborts a forked process that frees an event, and a loader forks its workers at each epoch."""
    pytest.importorskip("torch")
    follower = Follower(tmp_path, 0, follows_torch=True, is_child=False)
    follower.start()
    _, queue, follower._hooks._cuda_clock = on_a_queue(0.05)
    held = len(queue.alive)
    if not (child := os.fork()):
        del follower
        gc.collect()
        os._exit(0 if len(queue.alive) == held else 1)
    follower.stop()
    assert (os.waitpid(child, 0)[1], len(queue.alive)) == (0, 0)
    assert held


def stats(peak_mib):
    figures = {"all": {"peak": peak_mib * 2**20, "current": 2**20}}
    return {"allocated_bytes": figures, "reserved_bytes": figures}


def test_the_allocators_peak_survives_the_works_own_reset():
    peaks = itertools.chain([900], itertools.repeat(500))
    allocator = Allocator(types.SimpleNamespace(memory_stats_as_nested_dict=lambda device: stats(next(peaks))))
    for count in range(1, 10_000):
        allocator.step_ended(0, count)
    rank = allocator.describe(loops.rank(5))
    assert (rank.peak_allocated_mib, rank.allocation_retries) == (900, 0)
    assert 16 <= len(rank.allocated_mib) <= 32


def test_an_allocator_that_keeps_no_figures_leaves_them_unknown():
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    allocator = Allocator(types.SimpleNamespace(memory_stats_as_nested_dict=refuse))
    allocator.step_ended(0, 10)
    assert allocator.describe(loops.rank(5)).peak_allocated_mib is None
