"""`make test-cluster`: two Celery workers over different scripted drivers, and a third queue with no worker.

The file's name keeps it out of `make test`.
"""

import pytest

from tests.support.clusters import Cluster
from tests.support.driver import H100, IDLE, Script
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

DAGS = """
from airflow.sdk import DAG, task
from gpucal_flow.airflow import GpuFleetCheck

with DAG("screen"):
    @task
    def train(hosts):
        return f"trained on {hosts}"

    fleet = GpuFleetCheck(queues=["a", "b", "c"], min_gpus=2, min_passing=1, timeout=90)
    fleet >> train(fleet.output["passing"])
"""
RUN = "/api/v2/dags/screen/dagRuns/r"


@pytest.fixture(scope="module")
def cluster(library, tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    well, sick = (Script(home / name, library).gpus(2, H100 | IDLE) for name in ("well", "sick"))
    sick.set(1, remap_failed=1)
    workers = {
        "a,default": well.environment | {"GPUCAL_HOST": "gpu01.cluster.example"},
        "b": sick.environment | {"GPUCAL_HOST": "gpu02.cluster.example"},
    }
    # By default Airflow takes half an hour to give the third check up.
    patience = {"TASK_QUEUED_TIMEOUT": "200", "TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": "5"}
    patience = {f"AIRFLOW__SCHEDULER__{name}": value for name, value in patience.items()}
    with Cluster(home, DAGS, **patience, AIRFLOW__SCHEDULER__NUM_STUCK_IN_QUEUED_RETRIES="0").running(workers) as one:
        one.trigger("screen")
        wait_for(lambda: state(one, "train") in ("success", "failed", "upstream_failed"), 400, 1)
        yield one


def state(cluster, task_id):
    return (cluster.request(f"{RUN}/taskInstances/{task_id}")[1] or {}).get("state")


def xcom(cluster, task_id, key="return_value"):
    return cluster.request(f"{RUN}/taskInstances/{task_id}/xcomEntries/{key}")[1]["value"]


def test_the_roll_up_names_the_sick_worker_and_the_absent_third_while_its_check_is_still_queued(cluster):
    assert [state(cluster, f"gpu_fleet.check_{queue}") for queue in "abc"] == ["success", "failed", "queued"]
    assert xcom(cluster, "gpu_fleet.roll_up") == {
        "status": "fail",
        "passing": ["gpu01"],
        "failing": ["c", "gpu02"],
        "passing_queues": ["a"],
        "failing_queues": ["b", "c"],
    }
    findings = xcom(cluster, "gpu_fleet.roll_up", "gpu_fleet")["findings"]
    failures = {(finding["subject"], finding["id"]) for finding in findings if finding["status"] == "fail"}
    assert failures == {("gpu02", "memory-repairs"), ("c", "never-reported")}
    assert xcom(cluster, "train") == "trained on ['gpu01']"


def test_the_runs_list_is_read_from_postgresql(cluster):
    rows = cluster.request("/gpucal/dags/screen/tries?run_id=r")[1]["rows"]
    assert [(row["task_id"], row["state"]) for row in rows] == [
        ("gpu_fleet.check_a", "success"),
        ("gpu_fleet.check_b", "failed"),
        ("gpu_fleet.roll_up", "success"),
    ]


@pytest.mark.browser
def test_the_tab_shows_the_fleets_report(cluster, page):
    page.set_default_timeout(90_000)
    cluster.log_in(page)
    page.goto(f"{cluster.url}/dags/screen/runs/r/tasks/gpu_fleet.roll_up/plugin/gpu")
    tab = page.frame_locator("iframe")
    assert tab.locator(".exclude").inner_text() == "gpu02"
    assert "No worker had taken its check" in tab.locator(".answer").inner_text()


def test_the_run_succeeds_once_airflow_has_given_the_third_check_up(cluster):
    wait_for(lambda: cluster.request(RUN)[1]["state"] != "running", 400, 2)
    assert (cluster.request(RUN)[1]["state"], state(cluster, "gpu_fleet.check_c")) == ("success", "failed")
