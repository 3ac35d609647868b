import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.model.failure import Failure
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.session import Session, _revision, alarm_paused
from gpucal_flow.sinks.sink import FunctionSink
from tests.support import simulation
from tests.support.driver import IDLE
from tests.support.waiting import has_read, samplers, until, wait_for


def test_the_works_exception_is_its_own_and_the_profile_records_it(driver):
    with pytest.raises(KeyError, match="mine"), gc.profile(interval=0.05) as watch:  # noqa: PT012
        until(watch, has_read())
        raise KeyError("mine")
    assert [watch.result.to_dict()[key] for key in ("state", "error")] == ["failed", "KeyError: 'mine'"]


def test_the_stored_profile_has_the_promised_keys_and_only_plain_types(driver, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    with gc.profile(interval=0.05) as watch:
        until(watch, has_read(3))
    stored = watch.result.to_dict()
    assert json.loads(json.dumps(stored, allow_nan=False)) == stored
    assert [stored[key] for key in ("format", "version", "simulated", "status")] == ["gpucal.profile", 1, False, "pass"]
    assert stored["devices"][0].keys() >= {"uuid", "name", "memory_total_mib", "energy_j", "summary", "gaps"}
    assert stored["devices"][0]["summary"]["power_w"].keys() >= {"count", "min", "mean", "p50", "p95", "max"}
    assert stored["findings"][0].keys() >= {"id", "status", "subject", "blame", "message", "action"}
    assert "hunter2" not in json.dumps(stored)


@pytest.mark.parametrize("interval", [0, -1, "fast", True, float("nan"), float("inf")])
def test_a_bad_interval_is_refused_by_name(interval):
    with pytest.raises(gc.GpucalError, match="interval must be a number"):
        gc.profile(interval=interval)


@pytest.mark.parametrize("name", ["GPUCAL_INTERVAL", "GPUCAL_SIMULATE", "GPUCAL_DISABLE", "GPUCAL_CALL_TIMEOUT"])
def test_a_bad_variable_is_refused_by_name(monkeypatch, name):
    monkeypatch.setenv(name, "perhaps")
    with pytest.raises(gc.GpucalError, match=name):
        gc.profile()


def test_an_argument_beats_a_variable(no_driver, monkeypatch):
    monkeypatch.setenv("GPUCAL_INTERVAL", "7")
    with gc.profile() as first, gc.profile(interval=0.5) as second:
        pass
    assert [watch.result.to_dict()["interval_s"] for watch in (first, second)] == [7, 0.5]


def test_disable_starts_nothing_and_does_not_pass(driver, monkeypatch):
    monkeypatch.setenv("GPUCAL_DISABLE", "1")
    with gc.profile() as watch:
        assert samplers(driver) == []
    assert (watch.result.status, watch.result.findings[0].title) == ("unknown", "Profiling is switched off")


def test_simulated_data_says_so_in_every_output(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUCAL_SIMULATE", "healthy")
    with gc.profile(interval=0.05, samples_path=tmp_path / "s.csv") as watch:
        until(watch, has_read(2))
    profile = watch.result
    assert profile.to_dict()["simulated"] is True
    assert all(record["simulated"] for record in profile.to_records())
    assert all(",true," in line for line in (tmp_path / "s.csv").read_text().splitlines()[1:])
    for text in (str(profile), profile.to_html(), profile._repr_html_(), profile.plot().get_suptitle()):
        assert "Simulated data" in text
    assert "simulated" in repr(profile)


def test_records_are_a_row_for_each_bucket_of_each_subject():
    records = simulation.profile(seconds=30).to_records()
    assert len(records) == 5 * 30
    row = records[10]
    assert (row["label"], row["elapsed_s"], row["timestamp"].isoformat()) == ("GPU 0", 10, "2026-12-01T09:00:10+00:00")
    assert row["utilization_pct_min"] < row["utilization_pct"] <= row["utilization_pct_max"]


def test_a_timeouts_clock_stops_while_we_tidy_up_and_then_goes_on():
    before = signal.setitimer(signal.ITIMER_REAL, 200)
    try:
        with alarm_paused():
            assert signal.getitimer(signal.ITIMER_REAL)[0] == 0
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 100
    finally:
        signal.setitimer(signal.ITIMER_REAL, *before)


def test_a_flows_other_steps_load_no_rules_and_no_monitor():
    code = "import sys; from gpucal_flow import gpu_profile; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpucal_flow.metaflow.wrappers" in loaded
    assert not {"gpucal_flow.result", "gpucal_flow.session", "gpucal_flow.monitor.supervisor"} & set(loaded)


def test_a_profiled_task_imports_only_the_standard_library(driver):
    code = """import sys
before = set(sys.modules)
import gpucal_flow as gc
with gc.profile() as watch: pass
watch.result.to_html()
print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'gpucal_flow'}\n"


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [
        ("metaflow", "from gpucal_flow import gpu_profile", "metaflow"),
        ("airflow", "from gpucal_flow.airflow import GpuCheckOperator", "airflow"),
        ("matplotlib", "import gpucal_flow as gc\nwith gc.profile() as w: pass\nw.result.plot()", "plot"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(no_driver, package, use, extra):
    code = f"import sys; sys.modules[{package!r}] = None\n{use}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert error.endswith(f"pip install 'gpucal-flow[{extra}]'\n")


@pytest.fixture
def gated_then_hung(driver):
    """A run whose gate has passed, and whose driver has stopped answering since."""
    driver.gpus(1, **IDLE)
    run = Session(resolve_settings(None, None), Context(), (), resolve_criteria({"sustained_s": 0}))
    assert run.gate(print) is None
    driver.fault("sys", "nvmlInitWithFlags", "hang")
    run.start()
    return run


@pytest.mark.parametrize(("failure", "latest_s"), [("TimeoutException", 1000), (None, 1)], ids=["failed", "succeeded"])
def test_gated_work_does_not_wait_for_a_hung_driver_to_time_out(gated_then_hung, monkeypatch, failure, latest_s):
    monkeypatch.setattr("gpucal_flow.session._FIRST_READING_TIMEOUT_S", latest_s)
    gated_then_hung.finish(failure and Failure(failure))
    assert gated_then_hung.profile().to_dict()["driver"]["state"] == "starting"


def test_ctrl_c_while_gated_work_waits_for_its_reading_still_ends_the_watch(gated_then_hung, driver, monkeypatch):
    monkeypatch.setattr(Monitor, "wait_until_read", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        gated_then_hung.finish(None)
    assert gated_then_hung.profile().to_dict()["state"] == "finished"
    wait_for(lambda: not samplers(driver), 10)


@pytest.fixture
def session_and_states(monkeypatch):
    """A session that takes no readings, and the state of each profile that its second sink got."""
    monkeypatch.setenv("GPUCAL_DISABLE", "1")
    states = []
    sinks = [
        FunctionSink("a broken sink", lambda profile: 1 / 0, is_live=True),
        FunctionSink("the card", lambda profile: states.append(profile.to_dict()["state"]), is_live=True),
    ]
    return Session(resolve_settings(), Context(), sinks), states


@pytest.mark.parametrize(("not_failures", "state"), [((), "failed"), ((KeyError,), "finished")])
def test_a_broken_sink_changes_neither_the_outcome_nor_another_sink(session_and_states, capsys, not_failures, state):
    session, states = session_and_states
    with pytest.raises(KeyError, match="mine"), session.watching(not_failures):
        raise KeyError("mine")
    assert (states[-1], capsys.readouterr().err.count("could not write a broken sink")) == (state, 1)


def test_a_task_is_running_until_its_results_are_saved_and_finishes_once(session_and_states):
    session, states = session_and_states
    session.start(wait_for_sinks=True)
    session.end_work(None)
    session.begin_saving()
    assert (states, session.recording().saving.is_open) == (["running"] * 2, True)
    session.finish(None)
    session.finish(Failure("too late"))
    assert (states[2:], session.recording().saving.is_open) == (["finished"], False)


def test_a_fork_finishes_nothing(session_and_states, monkeypatch):
    session, states = session_and_states
    session.start()
    with monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: -1)
        session.finish(Failure("a worker's"))
    session.finish(None)
    assert [state for state in states if state != "running"] == ["finished"]


def test_a_snapshots_revision_changes_with_readings_and_not_with_time(driver):
    session = Session(resolve_settings(0.05), Context())
    with session.watching():
        wait_for(lambda: any(device.summary for device in session.recording().devices))
        before = session._snapshot().revision
        wait_for(lambda: session._snapshot().revision != before)
    recording = session.recording()
    assert _revision(replace(recording, duration_s=recording.duration_s + 5)) == _revision(recording)
