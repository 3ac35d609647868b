"""One real API server and scheduler, under a base URL, with Chromium in front of it."""

import json
import os
import signal
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import gpucal_flow as gc
from gpucal_flow.util import wording
from tests.support.airflows import Airflow
from tests.support.driver import FIRST_READING, H100, Script, uuid_of
from tests.support.waiting import samplers, wait_for

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]

RELEASED = Path(__file__).parents[1] / "stored" / "version-1" / "xcom-value.json"  # at $12 an hour
MARKUP = "<img src=x onerror=top.ran=1></script><script>top.ran=1</script>"
DAGS = f"""
import os, signal, sys, time
from datetime import timedelta
from pathlib import Path
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import DAG, task
from gpucal_flow.airflow import GpuCheckOperator, GpuFleetCheck

HOME = Path(os.environ["AIRFLOW_HOME"])
# The scripted GPUs are busy, and by default each gate would wait three seconds for that to pass.
QUICK_GATE = {{"check_options": {{"sustained_s": 0}}}}

def until_told(ti):
    (HOME / f"{{ti.task_id}}.pid").write_text(str(os.getpid()))
    while not (HOME / f"{{ti.task_id}}.stop").exists():
        time.sleep(0.1)
    return "done"

def past_the_deadline():
    signal.setitimer(signal.ITIMER_REAL, 2)  # brings it forward: on a busy machine the gate takes a while
    time.sleep(60)

with DAG("live", default_args=QUICK_GATE):
    @task.gpu_profile(min_gpus=2)
    def train(ti=None):
        until_told(ti)
        raise RuntimeError({MARKUP!r})
    train()

with DAG("various", default_args=QUICK_GATE):
    @task.gpu_profile(retries=1, retry_delay=timedelta(0))
    def flaky(ti=None):
        assert ti.try_number == 2
    @task.gpu_profile
    def shard(number): pass
    @task
    def plain(): pass
    flaky(), shard.expand(number=[7, 8]), plain()
    BashOperator(task_id="remote", bash_command="gpucal run --xcom /dev/stdout -- sleep 1")
    BashOperator(task_id="listened", queue="gpu", bash_command={FIRST_READING!r})

class WorksAroundAQuestion(HITLOperator):
    def execute(self, context):
        os.system({FIRST_READING!r})
        return super().execute(context)
    def execute_complete(self, context, event):
        until_told(context["ti"])

def fail_when_told(ti):
    until_told(ti)
    raise KeyError("the first try")

with DAG("states", default_args=QUICK_GATE):
    WorksAroundAQuestion(task_id="asks", queue="gpu", subject="Go on?", options=["yes"])
    GpuCheckOperator(task_id="refused", min_gpus=3)
    GpuCheckOperator(task_id="spoilt", python_callable=object)  # its result cannot be stored, so Airflow fails it
    GpuCheckOperator(task_id="held", python_callable=fail_when_told, pool="held", retries=1, retry_delay=timedelta(0))

with DAG("faults", default_args=QUICK_GATE):
    for name in ("killed", "marked", "terminated"):
        GpuCheckOperator(task_id=name, python_callable=until_told)
    GpuCheckOperator(task_id="shell", bash_command="echo $PPID > $AIRFLOW_HOME/shell.pid; sleep 600")
    GpuCheckOperator(task_id="late", python_callable=past_the_deadline, execution_timeout=timedelta(minutes=4))

with DAG("screen"):
    fleet = GpuFleetCheck(queues=["present", "absent"], timeout=1, check_options={{"sustained_s": 0}})
    fleet.children["gpu_fleet.check_absent"].pool = "no-such-pool"  # so that it never runs
    fleet.children["gpu_fleet.check_present"] >> fleet.roll_up
    fleet.roll_up.poke_interval = 15  # Airflow fails a poke that is queued before the last has been reported

with DAG("stall", default_args=QUICK_GATE):
    GpuCheckOperator(task_id="stalled", python_callable=until_told)
"""


@pytest.fixture(scope="module")
def airflow(library, tmp_path_factory, browser):
    home = tmp_path_factory.mktemp("servers")
    script = Script(home / "script", library).gpus(2, H100, utilization="square 35 97 9 0.7").set(1, name=MARKUP)
    script.log_calls()
    airflow = Airflow(home, DAGS, **script.environment, AIRFLOW__GPUCAL__PROFILE_QUEUES="gpu")
    airflow.script = script
    with airflow.serving("/flow"):
        assert airflow.request("/api/v2/pools", {"name": "held", "slots": 1})[0] == 201
        for dag_id in ("live", "various", "screen", "states"):  # they run while the browser logs in
            airflow.trigger(dag_id)
        yield airflow


@pytest.fixture(scope="module")
def logged_in(airflow, browser):
    """One context for every test, so that Airflow's scripts are fetched and compiled once."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(90_000)
    with context.new_page() as page:
        airflow.log_in(page)
    yield context
    context.close()


@pytest.fixture
def page(logged_in):
    with logged_in.new_page() as tab:
        tab.errors = []
        tab.on("pageerror", lambda error: tab.errors.append(error))
        yield tab


@pytest.fixture
def open_tab(airflow, page):
    def go(path):
        page.goto(f"{airflow.url}/dags/{path}")
        return page.frame_locator("iframe")

    return go


@pytest.fixture
def open_report(airflow, page):
    """The tab's page by itself, which spares the seconds that Airflow's own take to load."""

    def go(dag_id, task_id):
        page.goto(f"{airflow.url}/gpucal/tab?dag={dag_id}&run=r&task={task_id}&map=-1")
        return page

    return go


def snapshot(airflow, dag_id, task_id, try_number=1):
    path = f"/api/v2/dags/{dag_id}/dagRuns/r/taskInstances/{task_id}/state-store/gpu_profile.try_{try_number}"
    return (airflow.request(path)[1] or {}).get("value")


def has_readings(airflow, dag_id, task_id):
    """Of the work. The gate before it has snapshots too."""
    value = snapshot(airflow, dag_id, task_id)
    return value and not value["criteria"]["level"] and value["devices"] and value["devices"][0]["summary"]


def ends(airflow, task_id, state, map_index=-1):
    wait_for(lambda: airflow.state(task_id, map_index)[0] == state, 240, 0.5)


def test_the_tab_grows_live_ends_with_a_failed_tasks_report_and_is_closed_to_strangers(
    airflow, open_tab, page, browser, tmp_path
):
    open_tab("live/runs/r/tasks/train")
    page.get_by_role("link", name="GPU", exact=True).click()
    tab = page.frame_locator("iframe")
    line = tab.locator(".lead .line").first
    points = line.get_attribute("d").count("L")
    assert tab.locator(".state").inner_text() == "live"
    wait_for(lambda: line.get_attribute("d").count("L") > points)

    (airflow.home / "train.stop").touch()
    tab.locator(".state.failed").wait_for()
    assert MARKUP in tab.locator("main").inner_text()
    ends(airflow, "train", "failed")
    assert airflow.xcom("train")["state"] == "failed"

    with page.expect_download() as download:
        tab.get_by_role("button", name="Download report").click()
    download.value.save_as(tmp_path / "report.html")
    assert gc.load(tmp_path / "report.html").to_dict() == gc.load(airflow.xcom("train")).to_dict()

    def background():
        return tab.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")

    assert background() == "rgb(255, 255, 255)"
    page.evaluate("document.documentElement.classList.replace('light', 'dark')")
    wait_for(lambda: background() == "rgb(17, 22, 29)")
    assert page.evaluate("window.ran") is None

    stranger = browser.new_page()
    answers = []
    stranger.on("response", lambda response: answers.append((response.status, response.text())))
    stranger.goto(f"{airflow.url}/gpucal/tab?dag=live&run=r&task=train&map=-1")
    stranger.get_by_text("Log in to Airflow").wait_for()
    task = f"{airflow.url}/api/v2/dags/live/dagRuns/r/taskInstances/train"
    for path in ("xcomEntries/gpu_profile", "state-store", "state-store/gpu_profile.try_1"):
        assert stranger.request.get(f"{task}/{path}").status == 401
    assert stranger.request.get(f"{airflow.url}/gpucal/dags/live/tries?run_id=r").status == 401
    assert {status for status, _ in answers} == {200, 401}
    assert not any(uuid_of(0) in body for _, body in answers)

    stranger.goto((tmp_path / "report.html").as_uri())
    assert stranger.locator(".lead .line").count() == 4
    assert stranger.evaluate("window.ran") is None
    stranger.close()


def test_tries_returned_profiles_and_the_empty_state(airflow, open_tab, page):
    for task_id, index in (("flaky", -1), ("shard", 0), ("shard", 1), ("plain", -1), ("remote", -1), ("listened", -1)):
        ends(airflow, task_id, "success", index)

    tab = open_tab("various/runs/r/tasks/flaky/plugin/gpu")
    tab.locator(".state.finished").wait_for()
    tab.get_by_label("Try").select_option("1")
    tab.locator(".state.failed").wait_for()
    assert tab.locator(".facts").inner_text().startswith("try 1")

    assert open_tab("various/runs/r/tasks/remote/plugin/gpu").locator("h1").inner_text() == "sleep"
    empty = open_tab("various/runs/r/tasks/plain/plugin/gpu").locator(".empty")
    assert "@task.gpu_profile" in empty.inner_text()
    assert open_tab("various/runs/r/tasks/flaky/plugin/gpu?try_number=1").locator(".state").inner_text() == "failed"


def column(tab, name):
    index = tab.locator("th").all_inner_texts().index(name) + 1
    return tab.locator(f"td:nth-child({index}) > div:first-child").all_inner_texts()


def test_the_runs_list_has_totals_and_every_try_sorts_and_asks_once(airflow, open_tab, page):
    wait_for(lambda: airflow.request("/api/v2/dags/various/dagRuns/r")[1]["state"] == "success", 240, 0.5)
    page.clock.install()
    asked = []
    page.on("request", lambda request: request.frame.parent_frame and asked.append(request.url))
    tab = open_tab("various/runs/r/plugin/gpus")
    tab.locator("tbody tr").first.wait_for()
    assert list(zip(column(tab, "Task"), column(tab, "Try"), column(tab, "State"), strict=True)) == [
        ("flaky", "1", "failed"),
        ("flaky", "2", "success"),
        *((name, "1", "success") for name in ("listened", "remote", "shard [0]", "shard [1]")),
    ]
    assert "50.8 of 79.6 GiB" in tab.locator("tbody tr").nth(2).inner_text()
    assert column(tab, "Host")[1] == airflow.xcom("flaky")["host"]["name"]
    stored = [
        *(airflow.stored_state("flaky"), airflow.xcom("flaky"), airflow.xcom("listened")),
        *(json.loads(airflow.xcom("remote", "return_value")), *(airflow.xcom("shard", map_index=i) for i in (0, 1))),
    ]
    for label, key, say in (("Cost", "usd", wording.dollars), ("Energy", "energy_j", wording.energy)):
        tile = tab.locator(".tiles > div", has=tab.get_by_text(label, exact=True))
        assert tile.locator("dd").first.inner_text() == say(sum(one["totals"][key] or 0 for one in stored))

    longest_first = [wording.duration(s) for s in sorted((one["duration_s"] for one in stored), reverse=True)]
    for expected in (longest_first, longest_first[::-1]):
        tab.get_by_role("button", name="Ran").dispatch_event("click")
        assert column(tab, "Ran") == expected

    page.clock.run_for(120_000)
    assert [urlsplit(url).path.rpartition("/")[2] for url in asked] == ["tab", "r", "tries"]
    tab.get_by_role("link", name="shard [1]").click()
    page.wait_for_url("**/shard/mapped/1/plugin/gpu?try_number=1")
    assert tab.locator("h1").inner_text() == "various/r/shard/1"


def test_the_history_is_in_the_navigation_behind_the_login_and_the_command_reads_it(
    airflow, page, browser, monkeypatch
):
    wait_for(lambda: airflow.request("/api/v2/dags/various/dagRuns/r")[1]["state"] == "success", 240, 0.5)
    page.goto(f"{airflow.url}/")
    page.get_by_role("link", name="GPU history").click()
    history = page.frame_locator("iframe")
    assert "wastes the most" in history.locator("h2").inner_text()
    history.get_by_role("link", name="7d").click()
    history.locator("[aria-current]", has_text="7d").wait_for()
    history.get_by_role("cell").get_by_role("link", name="various/flaky").click()
    assert "1 of 2 attempts failed" in history.locator("h2", has_text="Its GPUs").inner_text()
    page.evaluate("document.documentElement.classList.replace('light', 'dark')")
    history.locator("html.dark").wait_for()
    assert (page.evaluate("window.ran"), page.errors) == (None, [])

    with browser.new_page() as stranger:
        for path in ("page", "tasks"):
            assert stranger.request.get(f"{airflow.url}/gpucal-history/{path}").status == 401
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(gc.GpucalError, match="wants a login"):
        gc.history(airflow.url)
    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", airflow._token)
    steps = gc.history(f"{airflow.url}/dags/various", since="1d").steps
    assert {step["name"]: (step["runs"], step["tasks"], step["attempts"]) for step in steps} == {
        "various/flaky": (1, 1, 2),
        "various/shard": (1, 2, 2),
        "various/remote": (1, 1, 1),
        "various/listened": (1, 1, 1),
    }


def test_the_state_store_keeps_each_try_whole_as_the_releases_did(airflow):
    ends(airflow, "flaky", "success")
    failed, succeeded = (airflow.stored_state("flaky", number) for number in (1, 2))
    assert ("is_summary" in failed, succeeded) == (False, airflow.xcom("flaky"))
    assert gc.load(succeeded).devices[0].series["utilization_pct"].mean
    summaries = airflow.xcom("flaky", "gpu_summary")
    assert [(one["context"]["attempt"], one["state"]) for one in summaries] == [(1, "failed"), (2, "finished")]
    assert len(json.dumps(summaries[1])) < 6000
    assert airflow.xcom("flaky", "gpu_profile_view") is None


def test_what_released_versions_stored_opens_in_the_tab_and_the_list(airflow, open_report):
    """They wrote no summary, and this first one no totals."""
    ends(airflow, "plain", "success")
    old = json.loads(RELEASED.read_text())
    task = "/api/v2/dags/various/dagRuns/r/taskInstances/plain"
    assert airflow.request(f"{task}/links")[1]["extra_links"] == {"GPU profile": None}
    assert airflow.request(f"{task}/xcomEntries", {"key": "gpu_profile", "value": old})[0] == 201
    tab = open_report("various", "plain")
    assert old["report"]["headline"] in tab.locator("h2").inner_text()
    assert tab.locator(".lead .line").count() == 2 * len(old["devices"])
    (row,) = airflow.request("/gpucal/dags/various/tries?run_id=r&task_id=plain")[1]["rows"]
    assert (row["status"], row["cells"]["Cost"]["value"]) == (old["status"], pytest.approx(old["duration_s"] / 300))
    history = "/gpucal-history/tasks?dag=various"
    steps = [one["step"] for one in airflow.request(history)[1]["tasks"] if one["totals"]["busy_pct"]]
    assert steps.count("plain") == 1
    odd = {**old, "host": {**old["host"], "name": os.fsdecode(b"caf\xe9")}}  # which UTF-8 cannot hold
    airflow.request(f"{task}/xcomEntries/gpu_profile", {"value": json.dumps(odd)}, "PATCH")
    (row,) = airflow.request("/gpucal/dags/various/tries?run_id=r&task_id=plain")[1]["rows"]
    assert row["cells"]["Host"]["text"] == odd["host"]["name"]
    assert airflow.request(f"{task}/xcomEntries/gpu_profile", {"value": {**old, "version": 2}}, "PATCH")[0] == 200
    assert ["upgrade gpucal-flow" in why for why in airflow.request(history)[1]["unreadable"].values()] == [True]
    listed = airflow.request("/gpucal/dags/various/tries?run_id=r&task_id=plain")[1]
    assert (listed["rows"], ["upgrade gpucal-flow" in note for note in listed["notes"]]) == ([], [True])


def test_awaiting_a_human_is_no_failure_and_the_parts_are_one_profile(airflow, open_report):
    ends(airflow, "asks", "awaiting_input")
    first = airflow.xcom("asks")
    tab = open_report("states", "asks")
    assert (tab.locator(".state").inner_text(), tab.locator(".answer.fail").count()) == ("awaiting input", 0)
    answer = "/api/v2/dags/states/dagRuns/r/taskInstances/asks/-1/hitlDetails"
    assert airflow.request(answer, {"chosen_options": ["yes"]}, "PATCH")[0] == 200
    tab.locator(".state", has_text="live").wait_for()
    assert airflow.stored_state("asks")["duration_s"] > first["duration_s"]
    (airflow.home / "asks.stop").touch()
    ends(airflow, "asks", "success")
    whole = airflow.xcom("asks")
    assert (whole["state"], whole["started_at"]) == ("finished", first["started_at"])
    assert [event["t_s"] for event in whole["events"] if event["kind"] == "resumed"] == [first["duration_s"]]


def test_airflows_state_wins_over_the_profiles(airflow, open_report):
    for task_id, headline in (("refused", "GPUs"), ("spoilt", "The task failed after its profile was stored.")):
        ends(airflow, task_id, "failed")
        tab = open_report("states", task_id)
        assert tab.locator(".state").inner_text() == "failed"
        assert headline in tab.locator(".answer.fail h2").inner_text()
        (row,) = airflow.request(f"/gpucal/dags/states/tries?run_id=r&task_id={task_id}")[1]["rows"]
        assert (row["state"], row["status"]) == ("failed", "fail")
        assert (row["headline"] == airflow.xcom(task_id)["report"]["headline"]) == (task_id == "refused")


def test_an_outage_is_not_shown_as_live_nor_one_try_as_the_next(airflow, open_report, page):
    wait_for(lambda: has_readings(airflow, "states", "held"), 240, 0.5)
    tab = open_report("states", "held")
    tab.locator(".state.running").wait_for()

    def green():
        return tab.locator("main").evaluate("main => getComputedStyle(main).getPropertyValue('--pass')")

    before = green()
    page.route("**/api/v2/**", lambda route: route.fulfill(status=503))
    assert "503" in tab.locator(".outage:visible").inner_text()
    assert (tab.locator(".state").inner_text(), green() == before) == ("not updating", False)
    page.unroute("**/api/v2/**")
    tab.locator(".state.running").wait_for()
    assert (tab.locator(".outage:visible").count(), green()) == (0, before)

    closed = {"pool": "held", "slots": 0, "include_deferred": False}
    assert airflow.request("/api/v2/pools/held", closed, "PATCH")[0] == 200
    (airflow.home / "held.stop").touch()
    wait_for(lambda: airflow.state("held") == ("scheduled", 2), 240, 0.5)
    tab.get_by_text("Try 2 is not running yet.").wait_for()
    assert airflow.xcom("held")["context"]["attempt"] == 1
    rows = airflow.request("/gpucal/dags/states/tries?run_id=r&task_id=held")[1]["rows"]
    assert [(row["try_number"], row["state"]) for row in rows] == [(1, "failed")]

    links = airflow.request("/api/v2/dags/states/dagRuns/r/taskInstances/held/links?try_number=1")[1]
    page.goto(links["extra_links"]["GPU profile"])
    assert page.locator(".facts").inner_text().startswith("try 1")


def test_a_fleets_report_is_in_the_roll_ups_tab_in_the_runs_list_and_in_a_download(airflow, open_tab, page, tmp_path):
    ends(airflow, "gpu_fleet.roll_up", "success")
    tab = open_tab("screen/runs/r/plugin/gpus")
    assert "1 task gave no result" in tab.locator("tbody tr").last.inner_text()
    tab.get_by_role("link", name="gpu_fleet.roll_up").click()
    tab.get_by_text("absent").first.wait_for()

    with page.expect_download() as download:
        tab.get_by_role("button", name="Download report").click()
    download.value.save_as(tmp_path / "fleet.html")
    page.errors.clear()  # those of Airflow's own pages
    page.goto((tmp_path / "fleet.html").as_uri())
    assert ("1 task gave no result" in page.locator("h2").first.inner_text(), page.errors) == (True, [])


def test_signals_and_timeouts_lose_at_most_the_last_snapshot(airflow, open_report):
    airflow.trigger("faults")
    for task_id in ("killed", "marked", "terminated", "shell"):
        wait_for(lambda task_id=task_id: has_readings(airflow, "faults", task_id), 240, 0.5)
    for task_id, number in (("killed", signal.SIGKILL), ("terminated", signal.SIGTERM), ("shell", signal.SIGTERM)):
        os.kill(int((airflow.home / f"{task_id}.pid").read_text()), number)
    marked = "/api/v2/dags/faults/dagRuns/r/taskInstances/marked"
    assert airflow.request(marked, {"new_state": "failed"}, "PATCH")[0] == 200

    # Airflow lets a Python task carry on after SIGTERM, and has a shell command stopped.
    (airflow.home / "terminated.stop").touch()
    ends(airflow, "terminated", "success")
    assert airflow.xcom("terminated")["state"] == "finished"
    for task_id in ("shell", "late"):
        ends(airflow, task_id, "failed")
        assert airflow.xcom(task_id)["state"] == snapshot(airflow, "faults", task_id)["state"] == "failed"
    for task_id in ("killed", "marked"):
        ends(airflow, task_id, "failed")
        tab = open_report("faults", task_id)
        assert tab.locator(".state").inner_text() == "stopped reporting"
        assert (tab.locator(".answer.fail").count(), tab.locator(".pass").count()) == (1, 0)
        assert tab.locator(".lead .line").count() == 4
    rows = airflow.request("/gpucal/dags/faults/tries?run_id=r")[1]["rows"]
    assert {row["task_id"] for row in rows if row["status"] == "fail"} >= {"killed", "marked", "shell", "late"}
    wait_for(lambda: not samplers(airflow.script), 120)


def test_an_api_server_that_stalls_for_a_minute_costs_no_reading(airflow):
    airflow.trigger("stall")
    wait_for(lambda: has_readings(airflow, "stall", "stalled"), 240, 0.5)
    servers = [pid for pid, command in airflow.processes().items() if "api_server" in command.replace("-", "_")]
    for pid in servers:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(60)  # the fault itself, not a wait for something
    before = airflow.state("stalled")
    for pid in servers:
        os.kill(pid, signal.SIGCONT)
    assert servers
    assert before == ("running", 1)

    (airflow.home / "stalled.stop").touch()
    ends(airflow, "stalled", "success")
    profile = airflow.xcom("stalled")
    assert airflow.xcom("stalled", "return_value") == "done"
    assert profile["devices"][0]["summary"]["power_w"]["covered_s"] > profile["duration_s"] - 3 > 57
    assert len(json.dumps(profile)) < 64_000
