"""autosize and retry_by_cause for GpuPodOperator: real Airflow server and kube-apiserver, and a stand-in node."""

import json

import pytest

from gpucal_flow.airflow.pod_spec import FOLDER
from tests.real.kubelet import NODE, Kubelet
from tests.support.airflows import Airflow
from tests.support.driver import H100, Script
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

# Long enough to be a good run. With "hold" it goes on until it is killed.
WORK = f"""import os, sys, time
sys.path.append({FOLDER!r})
import gpucal_flow as gc
for _ in range(110):
    time.sleep(0.1)
    gc.step()
open("/shared/worked", "w").close()
while os.path.exists("/shared/hold"):
    time.sleep(0.1)
"""
DAGS = f"""
from datetime import timedelta
from airflow.sdk import DAG
from gpucal_flow.airflow import GpuPodOperator
from kubernetes.client import V1ResourceRequirements

def pod(name, code, **options):
    with DAG(name) as globals()[name]:
        GpuPodOperator(
            task_id=name, namespace="default", startup_check_interval_seconds=1, image="python",
            cmds=["python", "-c", code], retries=2, retry_delay=timedelta(0),
            container_resources=V1ResourceRequirements(limits={{"nvidia.com/gpu": "1", "cpu": "16", "memory": "64Gi"}}),
            gpu_profile={{"retry_by_cause": True, "interval": 0.2, **options}},
        )

pod("sized", {WORK!r}, autosize=True)
pod("oom", "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB.')")
pod("faulty", "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')")
"""


@pytest.fixture(scope="module")
def airflow(cluster, library, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "gpus").mkdir()
    script = Script(home / "gpus/busy", library).gpus(1, H100, utilization=99)
    connection = json.dumps({"conn_type": "kubernetes", "extra": {"in_cluster": False}})
    airflow = Airflow(
        home, DAGS, KUBECONFIG=cluster.kubeconfigs["launcher"], AIRFLOW_CONN_KUBERNETES_DEFAULT=connection
    )
    airflow.environment["GPUCAL_AUTOSIZE_TIMEOUT"] = "60"
    node = Kubelet(cluster, tmp_path_factory.mktemp("node"), script.environment, [library, home / "gpus"])
    with node.running() as airflow.node, airflow.serving():
        yield airflow


def run(airflow, name, run_id="r", meanwhile=lambda: None):
    """Returns the run's final state."""
    path = f"/api/v2/dags/{name}/dagRuns"
    wait_for(lambda: airflow.request(path, {"dag_run_id": run_id, "logical_date": None})[0] == 200, 120, 1)
    meanwhile()
    return wait_for(lambda: {airflow.request(f"{path}/{run_id}")[1]["state"]} & {"success", "failed"}, 400, 1).pop()


def specs(airflow, name):
    return [airflow.node.specs[pod]["spec"] for pod in airflow.node.pods_of(name)]


def test_an_over_asked_pod_shrinks_after_three_runs_and_recovers_from_one_that_outgrows_it(airflow):
    hold, worked = airflow.node.shared / "hold", airflow.node.shared / "worked"

    def outgrow_it():
        wait_for(worked.exists, 400, 0.5)
        airflow.node.oom_kill(airflow.node.pods_of("sized")[-1])
        hold.unlink()

    states = [run(airflow, "sized", f"r{number}") for number in range(1, 5)]
    worked.unlink()
    hold.touch()
    states += [run(airflow, "sized", "r5", outgrow_it), run(airflow, "sized", "r6")]
    assert states == ["success"] * 6
    limits = [spec["containers"][0]["resources"]["limits"] for spec in specs(airflow, "sized")]
    assert [one["memory"] for one in limits] == ["64Gi"] * 3 + ["1Gi"] * 2 + ["64Gi"] * 2
    assert {one["nvidia.com/gpu"] for one in limits} == {"1"}


def test_a_pod_whose_gpu_ran_out_of_memory_runs_once(airflow):
    assert (run(airflow, "oom"), airflow.state("oom"), len(specs(airflow, "oom"))) == ("failed", ("failed", 1), 1)


def test_a_hardware_fault_is_retried_in_a_pod_that_avoids_the_node(airflow):
    run(airflow, "faulty")
    first, *retries = (spec.get("affinity") for spec in specs(airflow, "faulty"))
    terms = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": [NODE]}]}]}
    assert (first, retries) == (None, [{"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}] * 2)
