"""An XCom backend of the user's own, under a real `airflow dags test`."""

import pytest

from tests.support.airflows import Airflow

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BACKEND = """
import json, os, uuid
from airflow.sdk.bases.xcom import BaseXCom

class Files(BaseXCom):
    @staticmethod
    def serialize_value(value, **where):
        with open(path := f"{os.environ['AIRFLOW_HOME']}/{uuid.uuid4()}.xcom", "w") as file:
            json.dump(value, file)
        return path

    @staticmethod
    def deserialize_value(result):
        return json.load(open(result.value))

    @classmethod
    def purge(cls, xcom, *others):
        os.remove(xcom.value)
"""
DAGS = """
from datetime import timedelta
from airflow.sdk import DAG, task

with DAG("d"):
    @task.gpu_profile(check_options={"sustained_s": 0}, retries=1, retry_delay=timedelta(0))
    def flaky(ti):
        assert ti.try_number == 2
    flaky()
"""


def test_a_retry_runs_under_a_backend_that_can_purge_only_its_own_values(driver, tmp_path):
    (tmp_path / "backend.py").write_text(BACKEND)
    airflow = Airflow(tmp_path / "home", DAGS, PYTHONPATH=str(tmp_path), AIRFLOW__CORE__XCOM_BACKEND="backend.Files")
    output = airflow.run("dags test d")
    assert airflow.state("flaky") == ("success", 2), output
    assert airflow.xcom("flaky").endswith(".xcom")
    tries = [airflow.stored_state("flaky", number) for number in (1, 2)]
    assert [(one["state"], one.get("is_summary")) for one in tries] == [("failed", None), ("finished", None)]
