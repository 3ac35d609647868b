"""Profiled pods: real Airflow, kube-apiserver, S3 behind XCom, and Chromium. Only the node is a stand-in."""

import http.server
import json
import os
import re
import signal
import threading
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.airflow.pod_spec import FOLDER
from tests.airflow.test_xcom_backend import BACKEND
from tests.real.kubelet import NODE, Kubelet
from tests.support.airflows import Airflow
from tests.support.driver import H100, Script, uuid_of
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

WORK = """import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (print("saving a checkpoint", flush=True), sys.exit(143)))
print("working as", os.getuid(), "under", os.getppid(), flush=True)
while not os.path.exists("/shared/" + sys.argv[1]):
    print("x " * 20_000 if int(time.time()) % 9 == 0 else "\\r 40%|####", end="", flush=True)
    time.sleep(1)
print("\\nthe work is done")
"""
# A DAG each, so that a test starts only its own.
DAGS = f"""
import os
from datetime import timedelta
from pathlib import Path
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG, task
from gpucal_flow.airflow import GpuPodOperator
from kubernetes.client import V1ResourceRequirements

HOME = Path(os.environ["AIRFLOW_HOME"])
POD = {{"namespace": "default", "startup_check_interval_seconds": 1}}

def pod(name, operator=GpuPodOperator, **given):
    with DAG(name) as globals()[name]:
        work = {{"image": "python", "cmds": ["python", "-c", {WORK!r}], "arguments": [name]}}
        operator(task_id=name, **POD | work | given)

def note(name):
    return lambda *arguments: (HOME / name).write_text(getattr(arguments[0], "id", "called"))

LIMITS = V1ResourceRequirements(limits={{"nvidia.com/gpu": "2", "memory": "8Gi"}})
pod("oom_killed", container_resources=LIMITS, gpu_profile={{"on_finding": note("finding")}})
pod("deferred", deferrable=True, logging_interval=3, gpu_profile={{"artifact_path": str(HOME / "profiles")}})
pod("drained", get_logs=False)
pod("evicted", deferrable=True)
pod("reattached", retries=1, retry_delay=timedelta(0))
pod("late", execution_timeout=timedelta(seconds=25))
pod("terminated", gpu_profile={{"export": "otlp"}})
pod("terminated_plain", KubernetesPodOperator)
pod("checkpoints", cmds=["python", "-c", {WORK.replace("exit(143)", "exit(0)")!r}])
pod("invalid", env_vars={{"A": "1"}}, image_pull_policy="Sometimes")
pod("mistyped", arguments=["."], pre_execute=lambda context: os.environ.update(GPUCAL_INTERVAL="a typo"))
IDLE = {{"SCRIPTED_NVML": str(HOME / "gpus/idle")}}
STOP = {{"stop_on": ["idle"], "idle_after_s": 3}}
pod("stopped", gpu_profile=STOP, env_vars=IDLE, container_resources=LIMITS)
gate = {{"min_gpus": "{{{{ 2 + 1 }}}}", "check_options": {{"sustained_s": 0}}, "retry_on_failure": False}}
pod("refused", retries=1, skip_on_exit_code=1, gpu_profile=gate | {{"on_unhealthy": note("unhealthy")}})
ECHO = {{"cmds": ["echo", "$(A)"], "arguments": ["$$(A)", "$(B)", "a  b"], "env_vars": {{"A": "expanded"}}}}
pod("echoes", **ECHO)
pod("no_python", image="debian", **ECHO)
pod("no_shell", image="distroless", **ECHO)
pod("no_shell_deferred", image="distroless", deferrable=True, **ECHO)
pod("entry_point", **ECHO | {{"cmds": None}})
pod("distroless", image="distroless", cmds=["python", "-c", "exit(99)"], skip_on_exit_code=99)

with DAG("decorated"):
    gate = {{"min_gpus": 2, "check_options": {{"sustained_s": 0}}}}
    @task.gpu_pod(image="python", do_xcom_push=True, gpu_profile=gate, **POD)
    def decorated(number):
        import os, subprocess, sys, time
        orphan = int(subprocess.check_output("sleep 0.1 > /dev/null & echo $!", shell=True))
        while os.path.exists(f"/proc/{{orphan}}"):
            time.sleep(0.5)
        is_followed = "gpucal_import_watch" in sys.modules
        return {{"twice": 2 * number, "path": os.environ.get("PYTHONPATH"), "hooks": is_followed}}
    decorated.expand(number=[21])
"""


@pytest.fixture(scope="module")
def collector():
    """An OTLP receiver, which keeps each request's path and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def airflow(cluster, seaweedfs, collector, library, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "gpus").mkdir()
    script = Script(home / "gpus/busy", library).gpus(2, H100, utilization="square 35 97 9 0.7")
    Script(home / "gpus/idle", library).gpus(1, H100, utilization=0, power_w=70)
    login = dict(zip(("login", "password"), seaweedfs.login.values(), strict=True))
    connection = {"conn_type": "aws", **login, "extra": {"endpoint_url": seaweedfs.url, "region_name": "us-east-1"}}
    airflow = Airflow(
        home,
        DAGS,
        KUBECONFIG=cluster.kubeconfigs["launcher"],
        AIRFLOW_CONN_KUBERNETES_DEFAULT=json.dumps({"conn_type": "kubernetes", "extra": {"in_cluster": False}}),
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}",
        # Airflow may notice this late that a part has ended, and fails the task if its next part runs by then.
        AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL="1",
        AIRFLOW_CONN_STORE=json.dumps(connection),
        AIRFLOW__CORE__XCOM_BACKEND="airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH=f"s3://store@{seaweedfs.bucket}/xcom",
        AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD="1000",
    )
    airflow.store = seaweedfs
    node = Kubelet(cluster, tmp_path_factory.mktemp("node"), script.environment, [library, home / "gpus"])
    with node.running() as airflow.node, airflow.serving(also=["triggerer --skip-serve-logs"]):
        yield airflow


@pytest.fixture(scope="module")
def open_tab(airflow, browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(180_000)
        page = context.new_page()
        airflow.log_in(page)

        def go(name):
            page.goto(f"{airflow.url}/dags/{name}/runs/r/tasks/{name}/plugin/gpu")
            return page.frame_locator("iframe")

        yield go


def ends(airflow, name, state, map_index=-1):
    """Returns the task's log, in which nothing of the wrapper's shows."""
    wait_for(lambda: airflow.state(name, map_index)[0] in ("success", "failed", "skipped"), 200, 0.5)
    log = "".join(path.read_text() for path in sorted(airflow.home.glob(f"logs/dag_id={name}/**/*.log")))
    assert airflow.state(name, map_index)[0] == state, log[-3000:]
    assert not re.findall("::gpucal::|gpucal: could not.{200}|[A-Za-z0-9+/]{500}", log)
    return log


def stored(airflow, name, map_index=-1):
    """The XCom value, which is in S3."""
    key = airflow.xcom(name, map_index=map_index).partition(f"{airflow.store.bucket}/")[2]
    return json.loads(airflow.store.read(key))


def cause(profile):
    return next(finding for finding in gc.load(profile).findings if finding.id == "failure-cause").evidence["cause"]


def live(airflow, name):
    """Starts the task, and returns its pod's name once the worker or the trigger has stored readings."""

    def has_readings():
        path = f"/api/v2/dags/{name}/dagRuns/r/taskInstances/{name}/state-store/gpu_profile.try_1"
        value = (airflow.request(path)[1] or {}).get("value") or airflow.xcom(name)
        assert airflow.state(name)[0] != "failed"
        return value and value["devices"] and value["devices"][0]["summary"]

    airflow.trigger(name)
    wait_for(has_readings, 200, 1)
    (pod,) = airflow.node.pods_of(name)
    return pod


def grows(tab):
    line = tab.locator(".lead .line").first
    points = line.get_attribute("d").count("L")
    wait_for(lambda: line.get_attribute("d").count("L") > points, 120, 1)
    return tab.locator(".state").inner_text() == "live"


def test_a_pods_task_shows_a_live_tab_and_keeps_its_profile_after_a_kill(airflow, open_tab):
    pod = live(airflow, "oom_killed")
    tab = open_tab("oom_killed")
    assert grows(tab)
    airflow.node.oom_kill(pod)
    log = ends(airflow, "oom_killed", "failed")
    assert "working as 1000 under 1" in log
    assert "40%|####" in log
    tab.get_by_text("OOMKilled").first.wait_for()
    tab.owner.page.screenshot(path=airflow.home / "oom-killed.png")
    assert tab.locator(".lead .line").count()
    profile = stored(airflow, "oom_killed")
    assert (profile["state"], cause(profile)) == ("interrupted", "host-out-of-memory")
    assert [device["uuid"] for device in profile["devices"]] == [uuid_of(0), uuid_of(1)]
    asked = {"task": "oom_killed/r/oom_killed", "requested_gpus": 2, "requested_memory_mib": 8192, "image": "python"}
    assert asked.items() <= profile["context"].items()
    assert (profile["host"]["name"], (airflow.home / "finding").exists()) == (NODE, True)


def test_a_deferred_pod_is_live_while_no_worker_runs_and_is_stored_whole_at_its_end(airflow, open_tab):
    live(airflow, "deferred")
    tab = open_tab("deferred")
    assert grows(tab)
    assert airflow.state("deferred")[0] == "deferred"
    (airflow.node.shared / "deferred").touch()
    log = ends(airflow, "deferred", "success")
    assert "working as 1000" in log
    assert "the work is done" in log
    tab.locator(".state.finished").wait_for()
    full = gc.load(stored(airflow, "deferred")["context"]["artifact"].removeprefix("file://")).to_dict()
    assert full["state"] == "finished"
    assert len(full["devices"][0]["series"]) > len(stored(airflow, "deferred")["devices"][0]["series"])


def test_a_drained_pod_gets_its_sigterm_and_is_stored_as_evicted_though_its_log_is_not_shown(airflow, cluster):
    pod = live(airflow, "drained")
    cluster.core.create_namespaced_pod_eviction(pod, "default", {"metadata": {"name": pod}})
    assert "[base] working as" not in ends(airflow, "drained", "failed")
    profile = stored(airflow, "drained")
    assert (profile["state"], cause(profile)) == ("failed", "evicted")  # and not interrupted: the work ended itself
    assert "Eviction API" in profile["error"]


def test_a_deferred_pod_that_is_evicted_with_its_log_keeps_its_last_update(airflow):
    airflow.node.evict(live(airflow, "evicted"))
    ends(airflow, "evicted", "failed")
    profile = stored(airflow, "evicted")
    assert (profile["state"], cause(profile)) == ("interrupted", "evicted")
    assert "low on resource: memory" in profile["error"]
    assert profile["devices"][0]["summary"]["power_w"]["mean"] == 560


def test_a_try_that_reattaches_after_its_worker_died_gets_the_whole_run(airflow):
    pod = live(airflow, "reattached")
    instance = airflow.request("/api/v2/dags/reattached/dagRuns/r/taskInstances/reattached")[1]
    os.kill(instance["pid"], signal.SIGKILL)
    path = "/api/v2/dags/reattached/dagRuns/r/taskInstances/reattached/state-store/gpu_profile.try_"
    second = wait_for(lambda: airflow.request(path + "2")[1], 300, 1)["value"]
    assert (second["state"], second["started_at"]) == ("running", airflow.request(path + "1")[1]["value"]["started_at"])
    (airflow.node.shared / "reattached").touch()
    ends(airflow, "reattached", "success")
    profile = stored(airflow, "reattached")
    assert (profile["state"], profile["context"]["attempt"]) == ("finished", 2)
    assert airflow.node.pods_of("reattached") == [pod]


def test_a_pod_is_exported_live_and_a_task_that_is_terminated_ends_its_pod_and_keeps_its_profile(airflow, collector):
    live(airflow, "terminated")
    wait_for(lambda: any(uuid_of(1).encode() in body for _, body in collector.received), 120, 1)
    os.kill(airflow.column("terminated", "pid"), signal.SIGTERM)
    ends(airflow, "terminated", "success")  # as the next test shows for KubernetesPodOperator
    profile = stored(airflow, "terminated")
    assert (profile["status"], profile["error"]) == ("fail", "AirflowTaskTerminated")
    assert any(path == "/v1/logs" and b"failure-cause" in body for path, body in collector.received)


def test_airflow_calls_a_terminated_task_a_success_without_us_too(airflow):
    airflow.trigger("terminated_plain")
    (pod,) = wait_for(lambda: airflow.node.pods_of("terminated_plain"), 200, 1)
    wait_for(lambda: airflow.node.log_of(pod).count("40%") >= 8, 200, 1)
    os.kill(airflow.column("terminated_plain", "pid"), signal.SIGTERM)
    assert "saving a checkpoint" in ends(airflow, "terminated_plain", "success")


def test_drained_work_that_exits_with_0_is_a_success_to_airflow_and_green_on_no_page_of_ours(
    airflow, cluster, open_tab
):
    pod = live(airflow, "checkpoints")
    cluster.core.create_namespaced_pod_eviction(pod, "default", {"metadata": {"name": pod}})
    ends(airflow, "checkpoints", "success")
    profile = stored(airflow, "checkpoints")
    assert (profile["state"], cause(profile)) == ("failed", "evicted")
    tab = open_tab("checkpoints")
    tab.locator(".answer.fail").wait_for()
    assert tab.locator(".state").inner_text() == "success, says Airflow"
    (row,) = airflow.request("/gpucal/dags/checkpoints/tries?run_id=r")[1]["rows"]
    (attempt,) = airflow.request("/gpucal-history/tasks?dag=checkpoints")[1]["tasks"]
    assert (row["status"], attempt["state"]) == ("fail", "failed")


def test_a_deferred_pod_writes_nothing_past_an_xcom_backend_that_can_purge_only_its_own(airflow, tmp_path):
    (tmp_path / "backend.py").write_text(BACKEND)
    names = ("KUBECONFIG", "AIRFLOW_CONN_KUBERNETES_DEFAULT", "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL")
    own = Airflow(
        tmp_path / "home",
        DAGS + 'pod("purged", deferrable=True, retries=1, retry_delay=timedelta(0))',
        PYTHONPATH=str(tmp_path),
        AIRFLOW__CORE__XCOM_BACKEND="backend.Files",
        **{name: airflow.environment[name] for name in names},
    )
    with own.serving(also=["triggerer --skip-serve-logs"]):
        own.trigger("purged")
        wait_for(lambda: own.state("purged")[0] == "deferred", 200, 1)
        (pod,) = wait_for(lambda: airflow.node.pods_of("purged"))
        wait_for(lambda: airflow.node.log_of(pod).count("::gpucal:: 1/") >= 5, 200, 1)
        assert own.xcom("purged") is None
        airflow.node.evict(pod)
        (airflow.node.shared / "purged").touch()
        wait_for(lambda: own.state("purged") == ("success", 2), 400, 1)
    first = own.stored_state("purged")
    assert (first["state"], cause(first)) == ("interrupted", "evicted")
    assert json.loads(Path(own.xcom("purged")).read_text())["state"] == "finished"


def test_a_pod_that_the_api_refuses_is_logged_without_the_archive(airflow):
    airflow.trigger("invalid")
    assert "Exception when attempting to create" in ends(airflow, "invalid", "failed")


def test_a_typo_in_the_workers_variables_costs_a_warning(airflow):
    airflow.trigger("mistyped")
    assert "GPUCAL_INTERVAL must be" in ends(airflow, "mistyped", "success")
    assert stored(airflow, "mistyped")["state"] == "finished"


def test_a_timeout_and_a_stop_that_was_asked_for_each_keep_their_cause(airflow):
    airflow.trigger("late")
    airflow.trigger("stopped")
    assert "'exit_code': 124" in ends(airflow, "stopped", "failed")
    assert stored(airflow, "stopped")["stopped_on"] == "idle"
    ends(airflow, "late", "failed")
    assert cause(stored(airflow, "late")) == "timeout"


def test_a_gate_refuses_in_the_pod_and_the_task_fails_with_its_reason(airflow):
    airflow.trigger("refused")
    log = ends(airflow, "refused", "failed")
    assert "Expected at least 3 GPUs, found 2" in log
    assert "[base] working as" not in log
    assert (airflow.state("refused")[1], stored(airflow, "refused")["status"]) == (1, "fail")
    assert (airflow.home / "unhealthy").exists()


def test_a_decorated_function_is_gated_keeps_its_xcom_and_leaves_no_zombie(airflow):
    airflow.trigger("decorated")
    ends(airflow, "decorated", "success", 0)
    assert airflow.xcom("decorated", "return_value", 0) == {"twice": 42, "path": None, "hooks": True}
    profile = stored(airflow, "decorated", 0)
    assert (profile["state"], profile["criteria"]["min_gpus"], len(profile["devices"])) == ("finished", 2, 2)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("echoes", None),
        ("no_python", "no Python 3.10"),
        ("no_shell", "no /bin/sh"),
        ("no_shell_deferred", "no /bin/sh"),
        ("entry_point", "entry point is not known"),
    ],
)
def test_the_arguments_are_expanded_once_whether_or_not_the_pod_can_be_profiled(airflow, name, reason):
    airflow.trigger(name)
    log = ends(airflow, name, "success")
    assert log.count(f"{'ran with' if name == 'entry_point' else 'expanded'} $(A) $(B) a  b") == 1
    said = [line for line in log.splitlines() if "neither checked nor profiled" in line]
    assert [reason in line for line in said] == ([True] if reason else [])
    assert bool(airflow.xcom(name)) is not bool(reason)


def test_a_python_needs_no_shell_and_the_pod_is_fit_for_a_restricted_namespace(airflow, cluster):
    airflow.trigger("distroless")
    ends(airflow, "distroless", "skipped")
    assert (stored(airflow, "distroless")["state"], stored(airflow, "distroless")["error"]) == ("finished", None)

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.core.create_namespace({"metadata": {"name": "restricted", "labels": labels}})
    spec = airflow.node.specs[airflow.node.pods_of("distroless")[0]]["spec"]
    assert spec["containers"][0]["volumeMounts"][0]["mountPath"] == FOLDER
    spec["containers"][0]["securityContext"] = {
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    pod = {"metadata": {"name": "pod"}, "spec": spec}
    cluster.core.create_namespaced_pod("restricted", pod, dry_run="All", field_validation="Strict")
