"""Live snapshots are drawn by the real sampler, and by the step when the sampler cannot."""

import json
import os
import signal
import socket
import threading
import time

import pytest

import gpucal_flow as gc
from gpucal_flow.api.criteria import resolve_criteria
from gpucal_flow.api.result import card_text_of, recording_of
from gpucal_flow.api.watch import Run
from gpucal_flow.monitor import child, delegate, journal
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.wire import Orders
from gpucal_flow.record.model import Context
from gpucal_flow.record.recorder import Recorder
from gpucal_flow.report.payload import CARD
from tests.support.waiting import samplers, wait_for


@pytest.fixture
def run(driver, monkeypatch):
    monkeypatch.setattr(delegate, "_ANSWER_S", 60)  # however busy the machine is
    run = Run(resolve_settings(0.05), Context(task="F/1/train/2"), resolve_criteria({}))
    yield run
    run.stop(None)


@pytest.fixture
def drawn_here(monkeypatch):
    calls, snapshot = [], Recorder.snapshot
    monkeypatch.setattr(Recorder, "snapshot", lambda *args: calls.append(args) or snapshot(*args))
    return calls


def readings(recording):
    return sum(summary.count for device in recording.devices if (summary := device.summary.get("power_w")))


def live_after(run, count):
    return wait_for(lambda: readings(recording := run.live(recording_of, CARD)) >= count and recording)


def keeps_up_without_the_step(run, drawn_here):
    count = readings(live_after(run, 1))
    drawn_here.clear()
    live_after(run, count + 5)
    return not drawn_here


def test_the_samplers_card_has_what_only_the_step_knows(run, drawn_here):
    assert run.gate(print) is None
    run.start()
    for _ in range(5):
        with gc.phase("eval"):
            gc.step(samples=8)
    assert keeps_up_without_the_step(run, drawn_here)
    text = run.live(card_text_of, CARD)
    assert text.is_live
    assert not drawn_here
    theirs, ours = json.loads(text.json), run.profile(CARD).to_dict()
    assert theirs["training"]["count"] == ours["training"]["count"] > 0
    assert all(theirs[key] == ours[key] for key in ("state", "context", "criteria", "software", "started_at", "driver"))
    gates = {finding.id for finding in run._gate.findings}
    assert gates <= {finding["id"] for finding in theirs["findings"]}


def test_the_sampler_can_draw_a_real_training_loop(run, drawn_here):
    from tests.support import training_job

    run.start()
    training_job.train()
    assert keeps_up_without_the_step(run, drawn_here)
    assert run.live(recording_of, CARD).training.set_up.optimizer


def test_the_last_lines_are_folded_where_no_signal_handler_can_raise(run, drawn_here, monkeypatch):
    run.start()
    assert keeps_up_without_the_step(run, drawn_here)
    threads, unpack = set(), journal.unpack
    monkeypatch.setattr(journal, "unpack", lambda lines: threads.add(threading.current_thread().name) or unpack(lines))
    run.stop(None)
    assert readings(recording_of(run.profile()))
    assert threads == {"gpucal-monitor"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_sampler_takes_no_reading_with_it(driver, monkeypatch, drawn_here, number):
    monkeypatch.setenv("GPUCAL_CALL_TIMEOUT", "1")
    run = Run(resolve_settings(0.05), Context())
    run.start()
    try:
        driver.set(0, used_mib=12345)
        wait_for(lambda: live_after(run, 5).devices[0].summary["memory_used_mib"].max == 12345)
        driver.set(0, used_mib=9000)
        before = wait_for(
            lambda: (one := live_after(run, 5)).devices[0].summary["memory_used_mib"].last == 9000 and one
        )
        os.kill(samplers(driver)[0], number)
        assert readings(run.live(recording_of, CARD)) >= readings(before)
        count = readings(wait_for(lambda: (recording := run.live(recording_of, CARD)).events and recording))
        live_after(run, count + 1)
        assert keeps_up_without_the_step(run, drawn_here)
    finally:
        run.stop(None)
    assert run.profile().devices[0].summary["memory_used_mib"].max == 12345


def test_a_sampler_that_does_not_answer_in_time_is_not_asked_again(driver, run, drawn_here, monkeypatch):
    monkeypatch.setattr(delegate, "_ANSWER_S", 0.01)
    run.start()
    wait_for(lambda: readings(recording_of(run.profile())))
    os.kill(sampler := samplers(driver)[0], signal.SIGSTOP)
    assert readings(run.live(recording_of, CARD))
    os.kill(sampler, signal.SIGCONT)
    assert not keeps_up_without_the_step(run, drawn_here)
    assert samplers(driver) == [sampler]


def test_the_pipe_is_emptied_before_it_fills_however_old_the_run_is(monkeypatch):
    monkeypatch.setattr(child, "_LONGEST_NAP_S", 1000)
    naps_s = []
    orders = Orders(os.getpid(), time.monotonic() - 10**6, 0.02, "healthy-node")
    sampler = child.Child(orders, lambda sampler, lines: naps_s.append(sampler.nap_s))
    sampler.hurry()  # so that it plans its naps, and takes none
    try:
        wait_for(lambda: any(0 < nap_s < 5 for nap_s in naps_s))
    finally:
        sampler.end()


def test_a_drawing_that_fails_does_not_stop_the_readings(driver, run):
    run.start()
    count = readings(live_after(run, 1))
    with pytest.raises(TypeError, match="Profile"):
        run.live(int, CARD)
    assert live_after(run, count + 5).events == []


def test_where_sockets_are_forbidden_the_step_draws(run, monkeypatch):
    def forbidden():
        raise PermissionError

    monkeypatch.setattr(socket, "socketpair", forbidden)
    run.start()
    assert live_after(run, 3).events == []


def test_the_works_default_timeout_for_sockets_does_not_reach_the_sampler(run, drawn_here):
    socket.setdefaulttimeout(0.001)
    try:
        run.start()
    finally:
        socket.setdefaulttimeout(None)
    assert keeps_up_without_the_step(run, drawn_here)
