"""autosize and retry_by_cause under a real `airflow dags test`."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from datetime import timedelta
from importlib import metadata
from types import SimpleNamespace

import pytest

from gpucal_flow.model.recording import Context
from gpucal_flow.result import judge, xcom_of
from tests.support import histories, simulation
from tests.support.airflows import Airflow
from tests.support.driver import H100

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
VERSION = tuple(map(int, metadata.version("apache-airflow").split(".")[:2]))
HAS_STATE_STORE = VERSION >= (3, 3)

HEADER = """
import json, os, time
from datetime import timedelta
from pathlib import Path
try:
    from airflow.sdk import DAG, task
except ImportError:
    from airflow import DAG
    from airflow.decorators import task
from gpucal_flow.airflow import GpuCheckOperator

HOME = Path(os.environ["AIRFLOW_HOME"])
COMMON = {"check_options": {"sustained_s": 0}, "retries": 2, "retry_delay": timedelta(0), "interval": 0.2}
OOM = "CUDA out of memory. Tried to allocate 2.00 GiB."

def note(name, value):
    print(json.dumps(value), file=open(HOME / name, "a"), flush=True)
"""
RETRIES = """
def fails(message, ti):
    note("bodies", ti.task_id)
    raise RuntimeError(message)

def failed(context):
    note("errors", [context["ti"].task_id, repr(context.get("exception"))])

with DAG("retries", default_args={"on_failure_callback": failed}):
    messages = {"oom": OOM, "network": "NCCL error: ncclRemoteError", "own": "the bucket did not answer"}
    for name, message in messages.items():
        task.gpu_profile(fails, task_id=name, retry_by_cause=True, **COMMON)(message)
    task.gpu_profile(fails, task_id="not_asked", **COMMON)(OOM)
    command = f"echo RuntimeError: {OOM} >&2; exit 1"
    GpuCheckOperator(task_id="command", bash_command=command, retry_by_cause=True, **COMMON)
"""
POLICIES = """
    from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule
    never = ExceptionRetryPolicy([RetryRule(RuntimeError, action=RetryAction.FAIL)])
    for name in ("network", "own"):
        options = {"task_id": f"{name}_never", "retry_by_cause": True, "retry_policy": never, **COMMON}
        task.gpu_profile(fails, **options)(messages[name])
"""
# `dags test` has no executor, so each try builds its pod as the Kubernetes executor does, and takes on its variables.
PODS = """
from kubernetes.client import ApiClient, models as k8s
import gpucal_flow as gc
from gpucal_flow import result
from gpucal_flow.sizing.advice import usage
usage._LONG_ENOUGH_S, result.too_short = 0, lambda recording: ()  # so that a short run is a good one

def start_the_pod(context):
    from airflow.models.taskinstance import TaskInstance
    from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
    ti = context["ti"]
    stored = TaskInstance.get_task_instance(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
    pod = PodGenerator.construct_pod(
        dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=ti.map_index, try_number=ti.try_number,
        pod_id="pod", kube_image="image", date=None, args=[], namespace="default", scheduler_job_id="1",
        pod_override_object=PodGenerator.from_obj(stored.executor_config), base_worker_pod=k8s.V1Pod(),
        with_mutation_hook=True,
    )
    base = pod.spec.containers[0]
    os.environ.update({one.name: one.value or f"node-{ti.try_number}" for one in base.env if "GPUCAL" in one.name})
    os.environ["POD_MEMORY"] = base.resources.limits["memory"]
    note("pods", [ti.task_id, ApiClient().sanitize_for_serialization(pod.spec)])

LIMITS = {"nvidia.com/gpu": "1", "cpu": "16", "memory": "64Gi"}
BASE = k8s.V1Container(name="base", resources=k8s.V1ResourceRequirements(limits=LIMITS))
POD = k8s.V1Pod(spec=k8s.V1PodSpec(containers=[BASE]))
IN_A_POD = {"executor_config": {"pod_override": POD}, "pre_execute": start_the_pod, "retry_by_cause": True, **COMMON}

with DAG("sized"):
    @task.gpu_profile(autosize=True, **IN_A_POD)
    def train(shard, run_id=None):
        note("runs", run_id)
        is_fifth_run = len(set((HOME / "runs").read_text().splitlines())) == 5
        if is_fifth_run and os.environ["POD_MEMORY"] != "64Gi":
            raise MemoryError
        time.sleep(1)
    train.expand(shard=[0, 1])

with DAG("faulty"):
    @task.gpu_profile(**IN_A_POD)
    def infer(ti):
        if ti.try_number == 1:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    infer()
"""


def notes(airflow, name):
    return [json.loads(line) for line in (airflow.home / name).read_text().splitlines()]


@pytest.mark.compat
def test_what_would_repeat_runs_once_and_keeps_its_error(driver, tmp_path):
    airflow = Airflow(tmp_path / "home", HEADER + RETRIES + (POLICIES if HAS_STATE_STORE else ""))
    output = airflow.run("dags test retries")
    tries = {"oom": 1, "command": 1, "network": 3, "own": 3, "not_asked": 3}
    tries |= {"network_never": 3, "own_never": 1} if HAS_STATE_STORE else {}
    assert {name: airflow.state(name) for name in tries} == {name: ("failed", n) for name, n in tries.items()}, output
    assert notes(airflow, "bodies").count("oom") == 1
    error = "RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB.')"
    # On 3.1, `dags test` gives a callback no exception.
    assert dict(notes(airflow, "errors"))["oom"] == ("None" if VERSION == (3, 1) else error)
    assert "AirflowFailException" not in output
    assert "That would repeat, so it is not run again" in output


@pytest.mark.skipif(not HAS_STATE_STORE, reason="needs Airflow 3.3")
def test_the_executors_pod_shrinks_recovers_and_keeps_off_a_faulty_node(driver, tmp_path):
    driver.gpus(1, H100, utilization=99)
    airflow = Airflow(tmp_path / "home", HEADER + PODS)
    airflow.environment["GPUCAL_AUTOSIZE_TIMEOUT"] = "60"
    output = airflow.run(*["dags test sized"] * 6, "dags test faulty")
    assert output.count(": succeeded") == 8, output
    pods = notes(airflow, "pods")
    limits = [spec["containers"][0]["resources"]["limits"] for name, spec in pods if name == "train"]
    assert [one["memory"] for one in limits[:8]] == ["64Gi"] * 6 + ["1024Mi"] * 2, output
    assert sorted(one["memory"] for one in limits[8:12]) == ["1024Mi"] * 2 + ["64Gi"] * 2
    assert [one["memory"] for one in limits[12:]] == ["64Gi"] * 2
    assert {one["nvidia.com/gpu"] for one in limits} == {"1"}
    assert "memory from 65,536 to 1,024 MiB" in output
    assert "A run outgrew its memory" in output

    first, second = (spec.get("affinity") for name, spec in pods if name == "infer")
    terms = second["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert (first, terms) == (
        None,
        [{"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["node-1"]}]}],
    )


@pytest.mark.skipif(not HAS_STATE_STORE, reason="needs Airflow 3.3")
@pytest.mark.parametrize(("max_tries", "runs"), [(2, False), (3, True)], ids=["retried", "cleared"])
def test_after_a_try_that_was_killed_at_its_memory_limit_only_a_cleared_task_runs(
    tmp_path, monkeypatch, max_tries, runs
):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    from gpucal_flow.airflow import compat
    from gpucal_flow.airflow.retries import retrying_by_cause

    recording = simulation.recording(state="running")
    last_write = xcom_of(judge(replace(recording, host=replace(recording.host, memory_limit_mib=21_000))))
    ti = SimpleNamespace(try_number=2, max_tries=max_tries, task=SimpleNamespace(retries=2))
    context = {"ti": ti, "task_state_store": {"gpu_profile.try_1": last_write}}
    refusal = pytest.raises(compat.AirflowFailException, match=r"Try 1: .* the host ran out of memory")
    with contextlib.nullcontext() if runs else refusal, retrying_by_cause(context, lambda: None):
        pass


def test_a_run_that_ends_meanwhile_does_not_change_the_request_of_this_runs_later_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    from gpucal_flow.airflow.autosize import decide

    written, tasks = Context("airflow", None, None, 1, 8, 32768), [histories.task(run) for run in (1, 2, 3)]
    during, after = (tasks[2].started_at + timedelta(seconds=seconds) for seconds in (3599, 3601))
    assert [decide(written, tasks, began, None).outcome for began in (during, after)] == ["too-few-runs", "resized"]
    assert decide(written, tasks, after, failed_run="4").outcome == "out-of-memory"


def test_a_database_that_stalls_or_fails_leaves_the_request(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.setenv("GPUCAL_AUTOSIZE_TIMEOUT", "0.05")
    from gpucal_flow.airflow.autosize import in_time

    stalled = threading.Event()
    assert (in_time(stalled.wait).outcome, in_time(lambda: 1 / 0).outcome) == ("no-history", "no-history")
    stalled.set()


OTHERS = """
import sys
from types import SimpleNamespace
from airflow import settings
from airflow.providers.standard.operators.empty import EmptyOperator

class Ambiguous:
    def __bool__(self):
        raise ValueError("as an array does")

task = EmptyOperator(task_id="theirs")
task.autosize = Ambiguous()
settings.task_policy(task)
pod = SimpleNamespace(metadata=None)
settings.pod_mutation_hook(pod)
order = [one.plugin_name for one in settings.get_policy_plugin_manager().hook.pod_mutation_hook.get_hookimpls()]
print(task.owner, pod.seen, order[-1], "gpucal_flow.airflow.operators" in sys.modules)
"""


@pytest.mark.skipif(not HAS_STATE_STORE, reason="needs Airflow 3.3")
def test_our_policies_leave_other_operators_alone_and_run_before_the_clusters_own_pod_hook(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/airflow_local_settings.py").write_text(
        "def task_policy(task): task.owner = 'policy'\ndef pod_mutation_hook(pod): pod.seen = True"
    )
    environment = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", OTHERS], env=environment, text=True)
    assert output.splitlines()[-1] == "policy True gpucal False"  # pluggy calls the last of its list first
