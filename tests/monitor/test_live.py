"""Snapshots of a run that is still going."""

import json
import os
import signal
import subprocess
import sys
import time

import gpucal_flow as gc
from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor import sampler_process as child
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.wire import SamplerConfig
from gpucal_flow.report.payload import CARD
from gpucal_flow.result import card_text_of
from gpucal_flow.session import Session
from tests.support.waiting import has_read, samplers, until, wait_for


def test_a_live_card_has_the_task_its_steps_and_its_gate(driver):
    run = Session(resolve_settings(0.05), Context(task="F/1/train/2"), criteria=resolve_criteria({}))
    assert run.gate(print) is None
    run.start()
    try:
        for _ in range(5):
            gc.step(samples=8)
        text = card_text_of(run.profile(CARD))
    finally:
        run.finish(None)
    card = json.loads(text.json)
    assert (text.is_live, card["context"]["task"], card["training"]["count"]) == (True, "F/1/train/2", 5)
    assert {finding.id for finding in run._gate.findings} <= {finding["id"] for finding in card["findings"]}


def test_a_killed_sampler_takes_no_reading_with_it(driver):
    driver.set(0, used_mib=12345)
    with gc.profile(interval=0.05) as watch:
        until(watch, has_read())
        driver.set(0, used_mib=9000)
        os.kill(samplers(driver)[0], signal.SIGKILL)
        until(watch, lambda profile: profile.to_dict()["events"])
        until(watch, lambda profile: profile.devices[0].summary["memory_used_mib"].last == 9000)
    assert watch.result.devices[0].summary["memory_used_mib"].max == 12345


def test_the_pipe_is_emptied_before_it_fills_however_old_the_run_is(monkeypatch):
    monkeypatch.setattr(child, "_MAX_NAP_S", 1000)
    naps_s = []
    orders = SamplerConfig(os.getpid(), time.monotonic() - 10**6, 0.02, "healthy-node")
    sampler = child.SamplerProcess(orders, lambda sampler, lines: naps_s.append(sampler.nap_s))
    sampler.hurry()  # so that it plans its naps, and takes none
    try:
        wait_for(lambda: any(0 < nap_s < 5 for nap_s in naps_s))
    finally:
        sampler.end()


def test_the_sampler_loads_nothing_that_keeps_judges_or_draws_a_history():
    code = "import sys, gpucal_flow.monitor.sampler, gpucal_flow.sources.nvml.source; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.removeprefix("gpucal_flow.") for name in loaded if name.startswith("gpucal_flow.")}
    assert {name.partition(".")[0] for name in ours} == {"model", "monitor", "processes", "sources", "util", "version"}
    assert not ours & {"model.recorder", "model.recording", "model.history", "model.tallies", "monitor.supervisor"}
