"""The FAB auth manager with its stock roles, and Chromium in front of it.

It needs `apache-airflow[fab]`. The file's name keeps it out of `make test`.
"""

import pytest

from tests.support.airflows import PASSWORD, Airflow
from tests.support.driver import H100, Script
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.browser, pytest.mark.timeout(900)]

DAGS = """
import os, time
from pathlib import Path
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG
from gpucal_flow.airflow import GpuCheckOperator

def until_told():
    while not Path(os.environ["AIRFLOW_HOME"], "stop").exists():
        time.sleep(0.2)

with DAG("open"):
    GpuCheckOperator(task_id="train", python_callable=until_told, check_options={"sustained_s": 0})
    PythonOperator(task_id="listened", queue="gpu", python_callable=lambda: time.sleep(3))
    PythonOperator(task_id="plain", python_callable=lambda: None)

with DAG("closed"):
    PythonOperator(task_id="secret", queue="gpu", python_callable=lambda: time.sleep(3))
"""
_TASKS = ("Website", "DAG:open", "DAG Runs", "Task Instances")
# name: what it may read
ROLES = {"OneDag": (*_TASKS, "XComs"), "NoXComs": _TASKS, "GpuTabs": ("Plugins",)}
USERS = {
    **{role.lower(): role for role in ("Admin", "Op", "User", "Viewer")},
    **{"one_dag": "OneDag", "no_xcoms": "NoXComs", "tab_viewer": "Viewer"},
}


@pytest.fixture(scope="module")
def fab(library, tmp_path_factory):
    home = tmp_path_factory.mktemp("fab")
    airflow = Airflow(
        home,
        DAGS,
        **Script(home / "script", library).gpus(2, H100).environment,
        AIRFLOW__CORE__AUTH_MANAGER="airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager",
        AIRFLOW__FAB__AUTH_RATE_LIMITED="false",
        AIRFLOW__GPUCAL__PROFILE_QUEUES="gpu",
    )
    set_up = [
        "sync-perm --include-dags",
        f"roles create {' '.join(ROLES)}",
        *(f"roles add-perms {role} -a can_read -r {' '.join(map(repr, names))}" for role, names in ROLES.items()),
        *(f"users create -u {u} -r {role} -p {PASSWORD} -f a -l b -e {u}@example.org" for u, role in USERS.items()),
        "users add-role -u tab_viewer -r GpuTabs",
    ]
    with airflow.serving(first=set_up):
        for dag_id in ("open", "closed"):
            airflow.trigger(dag_id)
        wait_for(lambda: {airflow.state(name)[0] for name in ("listened", "plain", "secret")} == {"success"}, 300, 1)
        wait_for(lambda: airflow.stored_state("train"), 300, 1)
        yield airflow


def open_task(fab, page, user, task_id):
    page.set_default_timeout(90_000)
    fab.log_in(page, user)
    with page.expect_response("**/links?*"):
        page.goto(f"{fab.url}/dags/open/runs/r/tasks/{task_id}/details")


@pytest.mark.parametrize(("user", "task_id", "state"), [("viewer", "train", "live"), ("user", "listened", "finished")])
def test_the_stock_roles_without_the_tab_get_there_by_the_tasks_link(fab, page, user, task_id, state):
    open_task(fab, page, user, task_id)
    link = page.get_by_role("link", name="GPU profile")
    link.wait_for()
    assert page.get_by_role("link", name="GPU", exact=True).count() == 0
    link.click()
    assert (page.locator(".state").inner_text(), page.locator("h1").inner_text()) == (state, f"open/r/{task_id}")
    page.get_by_role("link", name="Whole run").click()
    page.get_by_role("link", name="listened").click()
    assert page.locator("h1").inner_text() == "open/r/listened"


@pytest.mark.parametrize("user", ["op", "tab_viewer"])
def test_can_read_on_plugins_is_what_shows_the_tab(fab, page, user):
    open_task(fab, page, user, "train")
    page.get_by_role("link", name="GPU", exact=True).click()
    assert page.frame_locator("iframe").locator(".state").inner_text() == "live"


def test_a_task_that_is_not_profiled_has_no_link(fab):
    links = fab.request("/api/v2/dags/open/dagRuns/r/taskInstances/plain/links", token=fab.token_of("viewer"))[1]
    assert links["extra_links"] == {"GPU profile": None}


@pytest.mark.parametrize(
    ("user", "statuses"), [("viewer", [200, 200]), ("one_dag", [200, 403]), ("no_xcoms", [403] * 2)]
)
def test_a_runs_list_is_for_those_who_may_read_that_dags_tasks_and_xcoms(fab, user, statuses):
    token = fab.token_of(user)
    answers = [fab.request(f"/gpucal/dags/{dag_id}/tries?run_id=r", token=token) for dag_id in ("open", "closed")]
    assert [status for status, _ in answers] == statuses
    assert all(listed["rows"] for status, listed in answers if status == 200)


@pytest.mark.parametrize(("user", "dags"), [("viewer", {"open", "closed"}), ("one_dag", {"open"}), ("no_xcoms", set())])
def test_the_history_holds_only_the_dags_that_the_viewer_may_read(fab, page, user, dags):
    token = fab.token_of(user)
    assert {task["flow"] for task in fab.request("/gpucal-history/tasks", token=token)[1]["tasks"]} == dags
    statuses = {name: fab.request(f"/gpucal-history/tasks?dag={name}", token=token)[0] for name in ("open", "closed")}
    assert statuses == {name: 200 if name in dags else 403 for name in statuses}
    assert page.request.get(f"{fab.url}/gpucal-history/page").status == 401
    text = page.request.get(f"{fab.url}/gpucal-history/page", headers={"Authorization": f"Bearer {token}"}).text()
    assert ("open/listened" in text, "closed/secret" in text) == ("open" in dags, "closed" in dags)


def test_a_viewer_who_may_read_plugins_has_the_history_in_the_navigation(fab, page):
    open_task(fab, page, "tab_viewer", "train")
    page.get_by_role("link", name="GPU history").click()
    page.frame_locator("iframe").get_by_role("cell", name="closed/secret").wait_for()
