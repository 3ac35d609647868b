"""The operator, the decorator and the listener, under one real `airflow dags test`."""

import json
import re
import shutil
import socket
import sys
from datetime import datetime, timezone
from importlib import metadata
from itertools import pairwise
from pathlib import Path

import pytest

import gpucal_flow as gc
from tests.support.airflows import Airflow
from tests.support.driver import FIRST_READING, Script, uuid_of
from tests.support.waiting import problems

pytestmark = [pytest.mark.compat, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpu_dag.py"
IS_AIRFLOW_3 = metadata.version("apache-airflow") >= "3"
DAGS = """
import copy, os, signal, sys, threading, time
from datetime import timedelta
from pathlib import Path
try:
    from airflow.sdk import DAG, task
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.providers.standard.operators.python import PythonOperator
    from airflow.providers.standard.sensors.python import PythonSensor
    from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
except ImportError:
    from airflow import DAG
    from airflow.decorators import task
    from airflow.operators.bash import BashOperator
    from airflow.operators.python import PythonOperator
    from airflow.sensors.python import PythonSensor
    from airflow.triggers.temporal import TimeDeltaTrigger
from gpucal_flow.airflow import GpuCheckOperator as Check
from gpucal_flow.monitor.supervisor import Monitor

HOME = Path(os.environ["AIRFLOW_HOME"])
NO_WAIT = {"retries": 1, "retry_delay": timedelta(0)}
# The scripted GPUs are busy, and by default each gate would wait three seconds for that to pass.
QUICK_GATE = {"check_options": {"sustained_s": 0}}

def work(first, second, ti, params):
    return [first, second, ti.task_id, params["free"]]

def fail():
    raise KeyError("mine")

def chatter(ti):
    for number in range(30):
        ti.xcom_push(key="count", value=number)
        time.sleep(0.1)
    return "done"

def drain(context, profile):
    (HOME / "drained").write_text(f"{context['ti'].task_id} {profile.status}")
    raise RuntimeError("the callback is broken too")

def be_terminated_in_the_wait_for_a_reading():
    from airflow.exceptions import AirflowTaskTerminated
    wait = Monitor.wait_until_read
    def terminated(*_):
        Monitor.wait_until_read = wait
        raise AirflowTaskTerminated("SIGTERM")
    Monitor.wait_until_read = terminated

class SlurmOperator(PythonOperator): ...

class Copies(BashOperator):
    def execute(self, context):
        twin = copy.copy(self)
        return twin.execute.__self__ is twin

def work_for_a_reading():
    os.system(os.environ["FIRST_READING"])
    time.sleep(0.5)

def outlast_a_refresh():
    from gpucal_flow.airflow import compat
    gauge, sent = compat.gauge, threading.Event()
    def noted(name, *arguments):
        gauge(name, *arguments)
        if name.endswith("current_utilization_pct.d.gauged"):
            sent.set()
    compat.gauge = noted
    assert sent.wait(120)
    compat.gauge = gauge

def pause(operator, method_name):
    operator.defer(trigger=TimeDeltaTrigger(timedelta(seconds=2)), method_name=method_name)

class Defers(BashOperator):
    def execute(self, context):
        work_for_a_reading()
        pause(self, "again")
    def again(self, context, event=None):
        work_for_a_reading()
        pause(self, "last")
    def last(self, context, event=None):
        work_for_a_reading()
        return "done"

class WaitsThenChecks(Check):
    def execute(self, context):
        pause(self, "then")
    def then(self, context, event=None):
        return super().execute(context)

class ChecksThenWaits(Check):
    def then(self, context, event=None):
        raise KeyError("afterwards")

def work_then_pause(task):
    work_for_a_reading()
    pause(task, "then")

with DAG("d", params={"free": 10}, default_args=QUICK_GATE):
    Check(task_id="two_gpus", min_gpus=2, gpu_name="a100|l4", min_driver_version="550.54", min_compute_capability=8.0,
          max_temperature_c=70, min_free_memory_gib="{{ params.free }}")
    Check(task_id="refused", min_gpus=3, gpu_name="L40S", min_driver_version="600", min_compute_capability="9.0",
          max_temperature_c=50, min_free_memory_gib=20, on_unhealthy=drain, retry_on_failure=False,
          python_callable=(HOME / "ran").touch, **NO_WAIT)
    Check(task_id="smoke", level="{{ 'smoke' }}", check_options={"skip": ["gpu-busy"], "probe_timeout_s": 100})
    Check(task_id="retried", min_gpus=3, **NO_WAIT)
    Check(task_id="bad_template", min_gpus="{{ ds_nodash[:0] }}many", **NO_WAIT)
    Check(task_id="callable", python_callable=work, op_args=["{{ 1 + 1 }}"], op_kwargs={"second": "b"}, interval=0.1,
          artifact_path=f"file://{HOME}/profiles")
    Check(task_id="raises", python_callable=fail)
    Check(task_id="chatters", python_callable=chatter)
    Check(task_id="bash", bash_command="echo first; echo $WORD {{ params.free }}", env={"WORD": "last"})
    Check(task_id="bash_fails", bash_command="echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 7")
    Check(task_id="bash_skips", bash_command="exit 99")
    Check(task_id="unwritable", python_callable=lambda: "fine", artifact_path="file:///dev/null/profiles")
    Check.partial(task_id="mapped_gate").expand(min_gpus=[1, 2])

    @task
    def sizes(): return [2, 3]
    @task
    def needed(): return 2
    @task.gpu_profile(interval=0.1, min_gpus=needed())
    def square(size, ti=None): return size * size
    square.expand(size=sizes())

    BashOperator(task_id="by_queue", queue="gpu", bash_command=os.environ["FIRST_READING"] + "; echo {{ params.free }}")
    PythonOperator(task_id="by_queue_fails", queue="gpu", python_callable=fail)
    Defers(task_id="defers", queue="gpu", bash_command="")
    WaitsThenChecks(task_id="waits_first", min_gpus=2, python_callable=work_for_a_reading)
    ChecksThenWaits(task_id="fails_later", python_callable=work_then_pause)
    Check(task_id="exits", python_callable=lambda: sys.exit(0))
    Check(task_id="gauged", python_callable=outlast_a_refresh)
    Copies(task_id="copies", queue="gpu", bash_command="")
    PythonOperator(task_id="not_chosen", python_callable=lambda: 1)
    PythonSensor(task_id="sensor", queue="gpu", python_callable=lambda: True)
    SlurmOperator(task_id="elsewhere", queue="gpu", python_callable=lambda: 1)

def sleep_past_the_deadline():
    signal.setitimer(signal.ITIMER_REAL, 0.5)  # brings it forward: on a busy machine the gate takes a while
    time.sleep(60)

with DAG("cut_short", default_args=QUICK_GATE):
    Check(task_id="terminated", python_callable=be_terminated_in_the_wait_for_a_reading)

with DAG("alone", default_args=QUICK_GATE):  # on Airflow 2, a timeout ends the whole of `dags test`
    Check(task_id="times_out", python_callable=sleep_past_the_deadline, execution_timeout=timedelta(minutes=4))
"""


@pytest.fixture(scope="module")
def ran(library, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    script = Script(home / "script", library).gpus(2)
    script.log_calls()
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        airflow = Airflow(
            home,
            DAGS,
            **script.environment,
            FIRST_READING=FIRST_READING,
            AIRFLOW__CORE__FERNET_KEY="",  # with a key, Airflow 3.1 cannot defer under the latest cryptography
            AIRFLOW__GPUCAL__PROFILE_QUEUES="cpu-big, gpu",
            AIRFLOW__GPUCAL__SKIP_OPERATORS="SlurmOperator",
            AIRFLOW__GPUCAL__INTERVAL="0.2",
            AIRFLOW__GPUCAL__STOP_ON="never",
            AIRFLOW__METRICS__STATSD_ON="true",
            AIRFLOW__METRICS__STATSD_HOST="127.0.0.1",
            AIRFLOW__METRICS__STATSD_PORT=str(statsd.getsockname()[1]),
            AIRFLOW__METRICS__METRICS_USE_PATTERN_MATCH="true",
            AIRFLOW__METRICS__METRICS_ALLOW_LIST=r"gpucal\..*(callable|gauged)",
        )
        examples = ["dags test gpu_example"] if IS_AIRFLOW_3 else []
        if examples:
            shutil.copy(EXAMPLE, home / "dags")
        others = ("dags test cut_short", "dags test alone", "config list --section gpucal")
        airflow.log = airflow.run("dags test d", *examples, *others)
        statsd.setblocking(False)
        airflow.metrics = []
        with pytest.raises(BlockingIOError):  # noqa: PT012
            while True:
                airflow.metrics.append(statsd.recv(4096).decode())
    assert airflow.state("two_gpus")[0], airflow.log
    return airflow


def test_alone_it_is_a_gate_that_says_what_it_checked(ran):
    assert ran.state("two_gpus")[0] == "success"
    profile = gc.load(ran.xcom("two_gpus"))
    asked = {"gpu-count", "gpu-name", "driver-version", "compute-capability", "max-temperature", "free-memory"}
    assert asked <= {finding.id for finding in profile.findings if finding.status == "pass"}
    assert [device.uuid for device in profile.devices] == [uuid_of(0), uuid_of(1)]


def test_a_refusal_gives_actual_against_expected_and_the_work_does_not_run(ran):
    figures = {
        "gpu-count": ("3", "2"),
        "gpu-name": ("L40S", "NVIDIA L4"),
        "driver-version": ("600", "580.105.08"),
        "compute-capability": ("9.0", "8.9"),
        "max-temperature": ("50 °C", "61 °C"),
        "free-memory": ("20 GiB", "13.1 GiB"),
    }
    found = problems(gc.load(ran.xcom("refused")))
    for check, (expected, actual) in figures.items():
        assert found[check].status == "fail"
        assert re.search(rf"{expected}\b.*found {actual}", found[check].message)
        assert found[check].message in ran.log
    assert ran.xcom("refused")["status"] == "fail"
    assert not (ran.home / "ran").exists()
    assert (ran.home / "drained").read_text() == "refused fail"


def test_level_and_check_options_reach_the_engine(ran):
    """The driver is scripted, so no torch, if there is one, can use its GPUs."""
    profile = ran.xcom("smoke")
    assert ran.state("smoke")[0] == "failed"
    assert [profile["criteria"][key] for key in ("level", "skip", "probe_timeout_s")] == ["smoke", ["gpu-busy"], 100]
    assert profile["devices"][0]["probe"]["outcome"] in ("no-gpu", "no-torch")


def test_retry_on_failure_decides_whether_a_refusal_is_retried(ran):
    assert (ran.state("refused"), ran.state("retried")) == (("failed", 1), ("failed", 2))


def test_a_template_that_renders_to_nonsense_fails_by_name(ran):
    assert ran.state("bad_template") == ("failed", 1)
    assert re.search("min_gpus must be .*'many'", ran.log)


def test_a_callable_gets_its_arguments_and_context_and_returns_its_result(ran):
    assert ran.xcom("callable", "return_value") == ["2", "b", "callable", 10]
    profile = ran.xcom("callable")
    assert (profile["state"], profile["interval_s"], profile["context"]["attempt"]) == ("finished", 0.1, 1)
    assert profile["devices"][0]["summary"]["utilization_pct"]["mean"] == 80
    assert "gpucal: Busy: 80%" in ran.log


@pytest.mark.parametrize(
    ("task_id", "error"),
    [("raises", "KeyError: 'mine'"), ("times_out", "AirflowTaskTimeout"), ("bash_fails", "exit code 7")],
)
def test_the_profile_is_pushed_when_the_work_fails(ran, task_id, error):
    assert ran.state(task_id)[0] == "failed"
    assert ran.xcom(task_id)["state"] == "failed"
    assert error in ran.xcom(task_id)["error"]


def test_a_bash_commands_cause_is_found_in_its_output(ran):
    assert ran.xcom("bash_fails")["root_error"]["text"] == "torch.OutOfMemoryError: CUDA out of memory."


def test_the_profile_is_pushed_when_the_task_is_terminated_just_after_its_work(ran):
    assert (ran.state("terminated")[0], ran.xcom("terminated")["state"]) == ("failed", "finished")


def test_under_dag_test_the_tasks_own_writes_are_not_disturbed(ran):
    assert (ran.xcom("chatters", "return_value"), ran.xcom("chatters", "count")) == ("done", 29)


def test_a_command_returns_its_last_line_and_can_skip(ran):
    assert ran.xcom("bash", "return_value") == "last 10"
    assert (ran.state("bash_skips")[0], ran.xcom("bash_skips")["state"]) == ("skipped", "finished")


def test_artifact_path_gets_the_full_profile_and_its_page(ran):
    (path,) = (ran.home / "profiles").glob("d/*/callable/try_1.json")
    assert ran.xcom("callable")["context"]["artifact"].endswith("callable/try_1.json")
    assert "memory_clock_mhz" in gc.load(path).devices[0].series
    assert gc.load(path.with_suffix(".html")).devices[0].summary == gc.load(ran.xcom("callable")).devices[0].summary


def test_unwritable_storage_costs_only_the_stored_copy(ran):
    assert (ran.state("unwritable")[0], ran.xcom("unwritable", "return_value")) == ("success", "fine")
    assert ran.xcom("unwritable")["context"]["artifact"] is None
    # Once, like the task's summary: Airflow 2 prints each record twice.
    assert ran.log.count("could not write") == ran.log.count("/unwritable, try 1") > 0


def test_the_decorator_maps_and_takes_xcom_arguments(ran):
    assert [ran.xcom("square", "return_value", index) for index in (0, 1)] == [4, 9]
    assert ran.xcom("square", map_index=1)["context"]["task"].endswith("/square/1")
    assert ran.xcom("square", map_index=1)["context"]["requested_gpus"] == 2
    assert [ran.xcom("mapped_gate", map_index=index)["criteria"]["min_gpus"] for index in (0, 1)] == [1, 2]


def test_the_listener_profiles_chosen_tasks_and_leaves_templates_and_results_alone(ran):
    assert ran.xcom("by_queue", "return_value") == "10"
    assert ran.xcom("by_queue")["interval_s"] == 0.2
    assert problems(gc.load(ran.xcom("by_queue"))) == {}
    assert (ran.state("by_queue_fails")[0], ran.xcom("by_queue_fails")["error"]) == ("failed", "KeyError: 'mine'")
    assert (ran.xcom("copies", "return_value"), ran.xcom("copies")["state"]) == (True, "finished")
    assert "cannot be called outside" not in ran.log


@pytest.mark.parametrize("task_id", ["not_chosen", "sensor", "elsewhere"])
def test_the_listener_skips_the_rest(ran, task_id):
    assert (ran.state(task_id)[0], ran.xcom(task_id)) == ("success", None)


def test_the_key_figures_reach_statsd(ran):
    assert "airflow.gpucal.utilization_pct.d.callable:80.0|g" in ran.metrics
    assert "airflow.gpucal.gpus.d.callable:2|g" in ran.metrics


def test_gauges_are_sent_while_the_task_runs_and_the_current_ones_return_to_zero(ran):
    name = "airflow.gpucal.current_utilization_pct.d.gauged:"
    *running, last = (float(line.removeprefix(name).removesuffix("|g")) for line in ran.metrics if name in line)
    assert (set(running), last) == ({80}, 0)


def test_a_task_that_defers_has_one_profile_of_all_its_parts_without_the_waits(ran):
    assert (ran.state("defers"), ran.xcom("defers", "return_value")) == (("success", 1), "done")
    profile = ran.xcom("defers")
    resumed_s = [event["t_s"] for event in profile["events"] if event["kind"] == "resumed"]
    edges_s = [0, *resumed_s, profile["duration_s"]]
    assert [end_s - start_s >= 0.5 for start_s, end_s in pairwise(edges_s)] == [True] * 3
    assert (profile["state"], profile["devices"][0]["summary"]["utilization_pct"]["mean"]) == ("finished", 80)
    ended = datetime.fromisoformat(ran.column("defers", "end_date")).replace(tzinfo=timezone.utc)
    assert (ended - datetime.fromisoformat(profile["started_at"])).total_seconds() > profile["duration_s"] + 4


def test_our_own_operator_is_profiled_and_gated_on_either_side_of_a_deferral(ran):
    waited, failed = ran.xcom("waits_first"), ran.xcom("fails_later")
    assert (waited["state"], waited["criteria"]["min_gpus"]) == ("finished", 2)
    (gated_at_s,) = (event["t_s"] for event in waited["events"] if event["kind"] == "resumed")
    assert waited["totals"]["held_gpu_s"] == pytest.approx(2 * (waited["duration_s"] - gated_at_s), abs=0.01)
    assert (ran.state("fails_later")[0], failed["error"]) == ("failed", "KeyError: 'afterwards'")
    assert failed["devices"][0]["summary"]["utilization_pct"]["mean"] == 80


def test_an_exit_with_0_ends_as_airflow_says(ran):
    expected = ("failed", "failed") if IS_AIRFLOW_3 else ("success", "finished")
    assert (ran.state("exits")[0], ran.xcom("exits")["state"]) == expected


def test_a_typo_in_the_config_costs_only_its_own_option(ran):
    assert re.search(r"\[gpucal\] .*stop_on.*'never'", ran.log)
    assert ran.xcom("by_queue")["interval_s"] == 0.2


def test_a_dag_file_that_imports_us_does_no_gpu_work(ran):
    code = """import json, sys
from airflow.models.baseoperator import BaseOperator
before = set(sys.modules)
from gpucal_flow.airflow import *
GpuCheckOperator(task_id="t", min_gpus=2)
print(json.dumps(sorted(set(sys.modules) - before)))"""
    imported = json.loads(ran.command(sys.executable, "-c", code).stdout.splitlines()[-1])
    heavy = (
        "pynvml",
        "torch",
        "matplotlib",
        "metaflow",
        "gpucal_flow.airflow.pod",
        "gpucal_flow.result",
        "gpucal_flow.health.rules",
        "gpucal_flow.sources",
        "gpucal_flow.report",
    )
    assert "gpucal_flow.airflow.operators" in imported
    assert [name for name in imported if name.startswith(heavy)] == []


def test_wrong_arguments_fail_when_the_dag_is_defined(ran):
    code = """from gpucal_flow.airflow import GpuCheckOperator
for wrong in ({"min_gpus": -1}, {"min_driver_version": 550.9}, {"interval": 0}, {"on_unhealthy": "drain"},
              {"python_callable": print, "bash_command": "true"}):
    try: GpuCheckOperator(task_id="t", **wrong)
    except ValueError as error: print("refused:", error)"""
    refusals = [line for line in ran.command(sys.executable, "-c", code).stdout.splitlines() if "refused:" in line]
    names = ["min_gpus", "min_driver_version", "interval", "on_unhealthy", "bash_command"]
    assert [name in line for name, line in zip(names, refusals, strict=True)] == [True] * 5


def test_the_provider_declares_its_config_section(ran):
    assert "profile_dag_tags" in ran.log.partition("\nairflow dags test alone: ")[2]


@pytest.mark.skipif(not IS_AIRFLOW_3, reason="the example is written for Airflow 3")
def test_the_example_dag_passes(ran):
    assert "airflow dags test gpu_example: succeeded" in ran.log
    assert ran.xcom("evaluate", "return_value", 1) == "model.pt on test"
    assert len(json.dumps(ran.xcom("train"))) < 64_000
