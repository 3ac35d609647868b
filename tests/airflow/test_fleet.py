"""GpuFleetCheck under a real `airflow dags test`, where one process plays every queue's worker.

Its tab is in test_tab.py, and real workers are in `make test-cluster`.
"""

import json

import pytest

from tests.support.airflows import Airflow
from tests.support.driver import IDLE, Script

pytestmark = [pytest.mark.compat, pytest.mark.timeout(600)]

DAGS = """
import json, os
from pathlib import Path
try:
    from airflow.sdk import DAG, task
except ImportError:
    from airflow import DAG
    from airflow.decorators import task
from gpucal_flow import GpucalError
from gpucal_flow.airflow import GpuFleetCheck

def on_its_own_host(context):
    queue = context["task"].queue
    os.environ["GPUCAL_HOST"] = f"node-{queue[0]}.example"
    if queue == "dies":
        raise OSError("before the check")

with DAG("d", default_args={"retries": 3}):
    @task
    def before(): pass
    @task
    def train(hosts): return hosts
    options = {"check_options": {"sustained_s": 0}, "pre_execute": on_its_own_host}
    fleet = GpuFleetCheck(queues=["a", "big gpus", "dies"], **options)
    fleet.children["gpu_fleet.check_big_gpus"].min_gpus = 8
    before() >> fleet >> train(fleet.output["passing"])
    strict = GpuFleetCheck("strict", queues=["a"], min_gpus=8, min_passing=1, **options)
    shared = GpuFleetCheck("shared", queues=["a1", "a2", "a3"], **options)
    for group in (fleet, strict, shared):
        group.roll_up.poke_interval = 1
    edges = {one.task_id: sorted(one.upstream_task_ids) for one in fleet.dag.tasks}

    refusals = []
    for wrong in ({"queues": "a"}, {"queues": ["a b", "a_b"]}, {"queues": ["a"], "min_passing": 2},
                  {"queues": ["a"], "bash_command": "true"}):
        try:
            GpuFleetCheck("wrong", **wrong)
        except GpucalError as error:
            refusals.append(str(error))
    Path(os.environ["AIRFLOW_HOME"], "parsed.json").write_text(json.dumps({"edges": edges, "refusals": refusals}))
"""


@pytest.fixture(scope="module")
def ran(library, tmp_path_factory):
    home = tmp_path_factory.mktemp("fleet")
    airflow = Airflow(home, DAGS, **Script(home / "script", library).gpus(2, **IDLE).environment)
    airflow.log = airflow.run("dags test d")
    assert airflow.state("gpu_fleet.roll_up")[0] == "success", airflow.log
    airflow.parsed = json.loads((home / "parsed.json").read_text())
    return airflow


def test_the_roll_up_runs_whatever_the_checks_did_and_hands_on_the_hosts(ran):
    assert [ran.state(f"gpu_fleet.check_{name}") for name in ("a", "big_gpus", "dies")] == [
        ("success", 1),
        ("failed", 1),
        ("failed", 1),
    ]
    assert ran.xcom("gpu_fleet.roll_up", "return_value") == {
        "status": "fail",
        "passing": ["node-a"],
        "failing": ["dies", "node-b"],
        "passing_queues": ["a"],
        "failing_queues": ["big gpus", "dies"],
    }
    assert ran.xcom("train", "return_value") == ["node-a"]
    findings = ran.xcom("gpu_fleet.roll_up", "gpu_fleet")["findings"]
    failures = {(finding["subject"], finding["id"]) for finding in findings if finding["status"] == "fail"}
    assert failures == {("node-b", "gpu-count"), ("dies", "never-reported")}


def test_too_few_passes_fail_the_roll_up_once_and_leave_its_report(ran):
    assert ran.state("strict.roll_up") == ("failed", 1)
    assert ran.xcom("strict.roll_up", "gpu_fleet_view")["report"]["exclude"] == "node-a"


def test_three_queues_of_one_worker_are_one_node(ran):
    result = ran.xcom("shared.roll_up", "return_value")
    assert (result["passing"], result["passing_queues"]) == (["node-a"], ["a1", "a2", "a3"])
    tiles = {tile["label"]: tile["value"] for tile in ran.xcom("shared.roll_up", "gpu_fleet_view")["report"]["tiles"]}
    assert (tiles["Passed"], tiles["GPUs"]) == ("1", "2")


def test_later_tasks_wait_for_the_roll_up_alone_and_it_waits_for_no_worker(ran):
    edges = ran.parsed["edges"]
    assert edges["train"] == ["gpu_fleet.roll_up"]
    assert edges["gpu_fleet.roll_up"] == edges["gpu_fleet.check_a"] == ["before"]


def test_wrong_arguments_fail_when_the_dag_is_parsed(ran):
    causes = ("queues must be a list", "both be checked by check_a_b", "min_passing must be", "takes no bash_command")
    assert all(cause in refusal for cause, refusal in zip(causes, ran.parsed["refusals"], strict=True))
