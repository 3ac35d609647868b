"""The dispatcher never looks inside a profile, so words stand for them here."""

import threading
import time

import pytest

from gpucal_flow.sinks import dispatcher
from gpucal_flow.sinks.dispatcher import Dispatcher, Snapshot, refresh_wait_s
from tests.support.waiting import wait_for


class FakeSink:
    def __init__(self, name, delivery="parallel", is_live=False, before=lambda: None):
        self.name, self.delivery, self.is_live, self.before = name, delivery, is_live, before
        self.written = []

    def write(self, profile):
        self.before()
        self.thread = threading.current_thread()
        self.written.append(profile)


class Rig:
    def __init__(self, *sinks):
        self.revision, self.judged, self.warnings = 0, 0, []
        self.dispatcher = Dispatcher(sinks, lambda: Snapshot(self.revision, self.judge), self.warnings.append)

    def judge(self):
        self.judged += 1
        return f"live {self.revision}"

    def refresh(self, *answering):
        self.dispatcher.refresh()
        dispatcher._join([writer for writer in self.dispatcher._writers if writer.sink in answering], 60)


def raising(error):
    def before():
        raise error

    return before


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_refreshes_come_every_5_s_at_first_and_never_slower_than_30_s():
    assert [refresh_wait_s(elapsed_s) for elapsed_s in (2, 30, 90, 180, 604_800)] == [5, 5, 15, 30, 30]


def test_once_started_it_refreshes_by_itself():
    rig = Rig(card := FakeSink("card", is_live=True))
    rig.dispatcher.start()
    wait_for(lambda: card.written)
    rig.dispatcher.finish("final")
    assert card.written == ["live 0", "final"]


def test_one_snapshot_is_judged_for_all_live_sinks_and_none_when_nothing_changed():
    sinks = [FakeSink("a", is_live=True), FakeSink("b", is_live=True), FakeSink("c")]
    rig = Rig(*sinks)
    for rig.revision in (0, 0, 1):
        rig.refresh(*sinks)
    assert (rig.judged, [sink.written for sink in sinks]) == (2, [["live 0", "live 1"], ["live 0", "live 1"], []])


def test_an_unchanged_run_is_still_written_before_a_page_takes_it_for_killed(monkeypatch):
    rig = Rig(card := FakeSink("card", is_live=True))
    rig.refresh(card)
    monkeypatch.setattr(dispatcher, "MAX_REFRESH_S", 0)
    rig.refresh(card)
    assert card.written == ["live 0"] * 2


def test_a_failing_sink_is_retried_and_costs_one_warning():
    rig = Rig(card := FakeSink("the card", is_live=True, before=raising(OSError("disk full"))))
    rig.refresh(card)
    rig.refresh(card)
    card.before = lambda: None
    rig.refresh(card)
    assert card.written == ["live 0"]
    assert rig.warnings == ["could not write the card; the work is not affected (OSError: disk full)"]


@pytest.mark.parametrize(
    ("delivery", "error"), [("parallel", SystemExit(1)), ("ordered", KeyError("k")), ("inline", OSError("full"))]
)
def test_a_sink_that_raises_costs_only_its_own_output(delivery, error):
    others = [FakeSink(kind, kind) for kind in ("parallel", "ordered", "inline")]
    rig = Rig(FakeSink("bad", delivery, before=raising(error)), *others)
    rig.dispatcher.finish("final")
    assert ([sink.written for sink in others], len(rig.warnings)) == ([["final"]] * 3, 1)


def test_a_blocked_sink_holds_up_no_other_and_gets_the_final_profile_last(release):
    stuck, card = FakeSink("stuck", is_live=True, before=release.wait), FakeSink("card", is_live=True)
    rig = Rig(stuck, card, FakeSink("releases it", before=release.set))
    for rig.revision in range(3):
        rig.refresh(card)
    rig.dispatcher.finish("final")
    rig.dispatcher.flush()
    assert (stuck.written, card.written) == (["live 0", "final"], ["live 0", "live 1", "live 2", "final"])


def test_blocked_sinks_share_one_timeout_and_leave_some_for_those_after_them(monkeypatch, release):
    waits_s, join = [], dispatcher._join

    def on_a_fake_clock(writers, timeout_s):
        stuck = [writer for writer in writers if writer.sink.name == "stuck"]
        assert timeout_s >= 1 or not writers
        join([writer for writer in writers if writer not in stuck], 60)
        waits_s.append(timeout_s if stuck else 0)
        return waits_s[-1]

    monkeypatch.setattr(dispatcher, "_join", on_a_fake_clock)
    stuck = [FakeSink("stuck", kind, before=release.wait) for kind in ("parallel", "parallel", "ordered", "ordered")]
    others = [FakeSink(kind, kind) for kind in ("parallel", "inline", "ordered")]
    rig = Rig(*stuck, *others)
    rig.dispatcher.finish("final")
    assert 0 < sum(waits_s) <= dispatcher.FINISH_TIMEOUT_S
    assert [sink.written for sink in others] == [["final"]] * 3
    assert ["no answer" in warning for warning in rig.warnings] == [True] * 4


def test_a_sink_that_never_answers_is_abandoned(monkeypatch, release):
    monkeypatch.setattr(dispatcher, "FINISH_TIMEOUT_S", 0.05)
    rig = Rig(FakeSink("stuck", before=release.wait), log := FakeSink("log", "inline"))
    rig.dispatcher.finish("final")
    assert (log.written, len(rig.warnings)) == (["final"], 1)


def test_ordered_and_inline_sinks_take_turns_and_only_inline_ones_use_the_tasks_thread():
    order = []
    kinds = ("parallel", "inline", "ordered", "ordered")
    sinks = [
        FakeSink(kind, kind, before=lambda n=n: (time.sleep(0.01 * (4 - n)), order.append(n)))
        for n, kind in enumerate(kinds)
    ]
    Rig(*sinks).dispatcher.finish("final")
    assert order == [0, 1, 2, 3]
    assert [sink.thread is threading.current_thread() for sink in sinks] == [False, True, False, False]


def test_ctrl_c_in_one_sink_is_raised_after_the_others_are_written():
    rig = Rig(FakeSink("artifact", "inline", before=raising(KeyboardInterrupt())), card := FakeSink("card"))
    with pytest.raises(KeyboardInterrupt):
        rig.dispatcher.finish("final")
    assert card.written == ["final"]


def test_nothing_waits_for_a_background_sink_but_the_end_and_that_briefly(release, monkeypatch):
    monkeypatch.setattr(dispatcher, "BACKGROUND_TIMEOUT_S", 0.2)
    monkeypatch.setattr(dispatcher, "_REFRESH_TIMEOUT_S", 600)
    monkeypatch.setattr(dispatcher, "FINISH_TIMEOUT_S", 600)
    stuck, quick = FakeSink("stuck", "background", True, release.wait), FakeSink("quick", "background")
    log = FakeSink("log", "inline", before=lambda: wait_for(lambda: quick.written))
    rig = Rig(stuck, log, quick)
    rig.dispatcher.flush()
    rig.dispatcher.finish("final")
    assert (stuck.written, log.written, quick.written) == ([], ["final"], ["final"])
    (warning,) = rig.warnings
    assert "write stuck" in warning
    assert "no answer in 0.2 s" in warning
