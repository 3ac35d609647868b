"""Work and storage that are not on the worker."""

import json
import sys
from pathlib import Path

from tests.support.airflows import Airflow

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_remote_examples_parse_and_the_listener_leaves_their_operators_alone(tmp_path):
    airflow = Airflow(
        tmp_path,
        (EXAMPLES / "remote_dag.py").read_text().replace('["example"]):', '["example"]) as dag:'),
        AIRFLOW__GPUCAL__PROFILE_DAG_TAGS="example",
        AIRFLOW__GPUCAL__PROFILE_POOLS="gpus",
    )
    code = """import json, runpy
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG
from gpucal_flow.airflow.listener import is_chosen, works_here
tasks = runpy.run_path("dags/dags.py")["dag"].tasks
with DAG("untagged"):
    tasks += [BashOperator(task_id=pool, pool=pool, bash_command="true") for pool in ("gpus", "cpus")]
print(json.dumps({task.task_id: [is_chosen(task), works_here(task)] for task in tasks}))"""
    output = airflow.command(sys.executable, "-c", code).stdout
    assert json.loads(output.splitlines()[-1]) == {
        **{task_id: [True, False] for task_id in ("in_a_pod", "function_in_a_pod", "in_a_container", "over_ssh")},
        "gpus": [True, True],
        "cpus": [False, True],
    }


def test_the_full_profile_goes_to_s3_through_a_connection_and_loads_from_there(driver, tmp_path, s3):
    dags = f"""
        import gpucal_flow as gc
        from airflow.sdk import DAG, ObjectStoragePath, task

        with DAG("d", default_args={{"check_options": {{"sustained_s": 0}}}}):
            @task.gpu_profile(artifact_path="s3://{s3.bucket}/gpu", conn_id="mock")
            def train(): pass
            @task
            def read(ti=None):
                url = ti.xcom_pull(task_ids="train", key="gpu_profile")["context"]["artifact"]
                return gc.load(ObjectStoragePath(url, conn_id="mock")).devices[0].name
            train() >> read()
    """
    extra = {"endpoint_url": s3.url, "region_name": "us-east-1"}
    connection = json.dumps({"conn_type": "aws", "login": "test", "password": "test", "extra": extra})
    airflow = Airflow(tmp_path / "home", dags, AIRFLOW_CONN_MOCK=connection)
    log = airflow.run("dags test d")
    assert airflow.xcom("read", "return_value") == "NVIDIA L4", log
    assert sorted(key.rpartition("/")[2] for key in s3.keys()) == ["try_1.html", "try_1.json"]  # noqa: SIM118
