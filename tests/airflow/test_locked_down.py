"""A real Airflow with an XCom backend, `clear_on_success`, a triggerer and `stop_on` in its config."""

import pytest

from tests.support.airflows import Airflow
from tests.support.driver import FIRST_READING, H100, IDLE, Script
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.timeout(900)]

DAGS = f"""
import os, threading, time
from datetime import datetime, timedelta, timezone
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.exceptions import AirflowRescheduleException
from gpucal_flow.airflow import GpuCheckOperator, GpuFleetCheck

def on_gpu(index):
    return lambda context: os.environ.update(CUDA_VISIBLE_DEVICES=str(index))

def fail_once(ti):
    os.system({FIRST_READING!r})
    assert ti.try_number > 1

def come_back_once(task_reschedule_count):
    time.sleep(3)
    if not task_reschedule_count:
        raise AirflowRescheduleException(datetime.now(timezone.utc) + timedelta(seconds=20))

def wait_for_ever():
    threading.Event().wait()

def ignore_being_stopped():
    while True:
        try:
            wait_for_ever()
        except BaseException:
            pass

class Defers(BaseOperator):
    def execute(self, context):
        time.sleep(2)
        self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=40)), method_name="work")
    def work(self, context, event=None):
        time.sleep(12)

with DAG("d", default_args={{"check_options": {{"sustained_s": 0}}, "queue": "gpu", "pre_execute": on_gpu(0)}}):
    Defers(task_id="defers", priority_weight=9)
    PythonOperator(task_id="rescheduled", python_callable=come_back_once)
    GpuCheckOperator(task_id="flaky", python_callable=fail_once, retries=1, retry_delay=timedelta(0))

with DAG("hangs", default_args={{"queue": "gpu", "pre_execute": on_gpu(1)}}):
    PythonOperator(task_id="hung", python_callable=wait_for_ever)
    PythonOperator(task_id="stubborn", python_callable=ignore_being_stopped)
    BashOperator(task_id="command", bash_command="python $AIRFLOW_HOME/train.py")

with DAG("screen"):
    fleet = GpuFleetCheck(queues=["a", "b", "c"], check_options={{"sustained_s": 0}})
    [fleet.children[f"gpu_fleet.check_{{queue}}"] for queue in "abc"] >> fleet.roll_up
"""
ALERTS = """
import os
def note(finding, profile):
    with open(os.path.join(os.environ["AIRFLOW_HOME"], "alerts.log"), "a") as file:
        print(profile.to_dict()["context"]["task"], finding.id, file=file)
"""


@pytest.fixture(scope="module")
def airflow(library, tmp_path_factory, browser):
    home = tmp_path_factory.mktemp("locked")
    script = Script(home / "script", library).gpus(2, H100).set(1, **IDLE)
    script.log_calls()
    (home / "train.py").write_text("import time\ntime.sleep(3600)\n")
    (home / "plugins").mkdir()
    (home / "plugins" / "alerts.py").write_text(ALERTS)
    config = {
        "CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "COMMON_IO__XCOM_OBJECTSTORAGE_PATH": (home / "xcom").as_uri(),
        "COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
        "STATE_STORE__CLEAR_ON_SUCCESS": "true",
        "GPUCAL__PROFILE_QUEUES": "gpu",
        "GPUCAL__STOP_ON": "hang",
        "GPUCAL__HANG_AFTER_S": "10",
        "GPUCAL__ON_FINDING": "alerts:note",
    }
    airflow = Airflow(home, DAGS, **script.environment, **{f"AIRFLOW__{k}": v for k, v in config.items()})
    with airflow.serving(also=["triggerer --skip-serve-logs"]):
        for dag_id in ("d", "hangs", "screen"):
            airflow.trigger(dag_id)
        yield airflow


@pytest.fixture
def open_tab(airflow, page):
    page.set_default_timeout(120_000)
    airflow.log_in(page)

    def go(dag_id, task_id, query=""):
        page.goto(f"{airflow.url}/dags/{dag_id}/runs/r/tasks/{task_id}/plugin/gpu{query}")
        return page.frame_locator("iframe")

    return go


def ends(airflow, task_id, state):
    wait_for(lambda: airflow.state(task_id)[0] in ("success", "failed"), 400, 0.5)
    assert airflow.state(task_id)[0] == state


def test_a_task_that_defers_and_then_works_for_12_s_has_both_parts_and_not_the_wait(airflow, open_tab):
    tab = open_tab("d", "defers")
    tab.locator(".state", has_text="deferred").wait_for()
    tab.locator(".state.finished").wait_for()
    profile = airflow.xcom("defers", "gpu_profile_view")
    assert 14 <= profile["duration_s"] < 40
    assert profile["totals"]["held_gpu_s"] == pytest.approx(profile["duration_s"], abs=2.5)


def test_a_rescheduled_task_has_not_failed_and_keeps_its_parts(airflow):
    ends(airflow, "rescheduled", "success")
    profile = airflow.xcom("rescheduled", "gpu_profile_view")
    assert (profile["state"], 6 <= profile["duration_s"] < 20) == ("finished", True)


def test_a_retried_task_keeps_its_report_and_its_first_trys_summary(airflow, open_tab):
    ends(airflow, "flaky", "success")
    assert (airflow.xcom("flaky").startswith("file://"), airflow.stored_state("flaky")) == (True, None)
    tab = open_tab("d", "flaky")
    assert tab.locator(".facts").inner_text().startswith("try 2")
    assert tab.locator(".lead .line").count() > 0
    tab.get_by_label("Try").select_option("1")
    tab.locator(".state.failed").wait_for()
    assert "AssertionError" in tab.locator(".answer").inner_text()
    assert "summary" in tab.locator(".bar").inner_text()
    rows = airflow.request("/gpucal/dags/d/tries?run_id=r&task_id=flaky")[1]["rows"]
    assert [(row["try_number"], row["state"]) for row in rows] == [(1, "failed"), (2, "success")]


def test_a_task_that_is_cleared_runs_again_over_our_xcoms_and_an_open_tab_follows(airflow, open_tab, page):
    ends(airflow, "flaky", "success")
    tab = open_tab("d", "flaky")
    tab.locator(".state.finished").wait_for()
    clear = {"dry_run": False, "only_failed": False, "dag_run_id": "r", "task_ids": ["flaky"]}
    assert airflow.request("/api/v2/dags/d/clearTaskInstances", clear)[0] == 200
    page.locator("body").dispatch_event("click")  # as clearing it in the UI would
    tab.locator(".facts", has_text="try 3").wait_for()
    ends(airflow, "flaky", "success")


@pytest.mark.parametrize(
    ("task_id", "place"), [("hung", "wait_for_ever"), ("stubborn", "wait_for_ever"), ("command", "train.py:2")]
)
def test_a_hung_task_stops_by_itself_with_its_stacks_in_the_tab(airflow, open_tab, task_id, place):
    ends(airflow, task_id, "failed")
    assert airflow.stored_state(task_id)["stopped_on"] == "hang"
    tab = open_tab("hangs", task_id)
    assert (tab.locator(".state").inner_text(), tab.locator(".answer.fail").count()) == ("failed", 1)
    assert place in tab.locator(".stacks").text_content()
    assert f"hangs/r/{task_id} hang" in (airflow.home / "alerts.log").read_text().splitlines()


def test_a_fleets_report_opens_and_counts_one_workers_queues_as_one_node(airflow, open_tab):
    ends(airflow, "gpu_fleet.roll_up", "success")
    tiles = open_tab("screen", "gpu_fleet.roll_up").locator(".tiles > div")
    figures = [tiles.filter(has_text=label).first.locator("dd").first.inner_text() for label in ("Passed", "GPUs")]
    assert figures == ["1", "2"]
