"""Hung tasks under a real Airflow server."""

import pytest

import gpucal_flow as gc
from tests.support.airflows import Airflow
from tests.support.driver import IDLE
from tests.support.waiting import problems, wait_for

DAGS = """
import ctypes, queue
from airflow.sdk import DAG, task

with DAG("d"):
    @task.gpu_profile(interval=0.2, hang_after_s=2, stop_on="hang")
    def on_a_queue():
        queue.Queue().get()

    @task.gpu_profile(interval=0.2, hang_after_s=2, stop_on="hang")
    def in_c():
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(lock)

    @task.gpu_profile(interval=0.2, hang_after_s=2)
    def left_to_hang():
        queue.Queue().get()

    on_a_queue(), in_c(), left_to_hang()
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hung_task_says_so_on_its_tab_and_in_its_log_and_stops_with_its_profile_in_xcom(driver, tmp_path):
    driver.set(0, **IDLE)
    with Airflow(tmp_path / "home", DAGS).serving() as airflow:
        airflow.trigger("d")
        for name in ("on_a_queue", "in_c"):
            wait_for(lambda name=name: airflow.state(name)[0] == "failed", 400, 1)
            stored = airflow.xcom(name)
            assert problems(gc.load(stored))["failure-cause"].evidence["cause"] == "hang"
            assert name in [frame["function"] for frame in stored["stacks"][0]["frames"]]
        wait_for(lambda: (airflow.stored_state("left_to_hang") or {}).get("stacks"), 200, 1)
        assert airflow.state("left_to_hang")[0] == "running"
        (log,) = airflow.home.glob("logs/**/task_id=left_to_hang/*.log")
        wait_for(lambda: "The work seems to have hung" in log.read_text())
