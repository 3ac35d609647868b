"""A profiled pod's spec, options and endings. `make test-real` runs such pods."""

import io
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from kubernetes.client import ApiClient, V1Pod
from urllib3 import HTTPResponse

from gpucal_flow.airflow.pod_endings import concluded, ending_of, lacks_shell, on_node
from gpucal_flow.airflow.pod_logs import hide_updates
from gpucal_flow.airflow.pod_spec import FOLDER, hide_wrapper, sending_archive, wrap
from gpucal_flow.airflow.stored import payload_of
from gpucal_flow.model.recording import Context
from gpucal_flow.result import judge, recording_of
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.wrapper.container import WrapperConfig
from gpucal_flow.wrapper.launch import launch_for
from gpucal_flow.wrapper.updates import marked_lines
from tests.support.airflows import Airflow
from tests.support.containers import process_of
from tests.support.simulation import recording

CONFIG = WrapperConfig(Context("airflow", "d/r/t", 1))


def pod_with(state=None, metadata=(), status=(), **container):
    statuses = [{"name": "base", "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state or {}}]
    spec = {"containers": [{"name": "sidecar", "command": ["other"]}, {"name": "base", **container}]}
    status = {"containerStatuses": statuses, **dict(status)}
    return V1Pod.from_dict({"metadata": dict(metadata), "spec": spec, "status": status})


def containers_of(pod):
    return ApiClient().sanitize_for_serialization(pod)["spec"]["containers"]


def test_the_kubelet_expands_the_users_words_as_before_and_ours_not_at_all():
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)$$(A)"}]
    pod = pod_with(command=["train", "$(A)"], args=["$$(A)", "$(B)", "$(C)", "$$"], env=env)
    sidecar, before = containers_of(pod)
    client = SimpleNamespace(create_namespaced_pod=lambda body: V1Pod.from_dict(body))
    with sending_archive(client, "base", wrap(pod, "base", CONFIG)):
        assert len(str(pod)) < 20_000  # as the operator would log it
        pod = client.create_namespaced_pod(body=ApiClient().sanitize_for_serialization(pod))
    launch, (words, variables) = launch_for("train", CONFIG, FOLDER), process_of(containers_of(pod)[1])
    assert words == [*launch.command, "train", "1", "$(A)", "1$(A)", "$(C)", "$"]
    assert variables == process_of(before)[1] | launch.variables | launch.archive | {"GPUCAL_HOST": ""}
    assert max(map(len, variables.values())) < 2**17 - 100
    assert containers_of(pod)[0] == sidecar
    hide_wrapper(pod)
    node = {"name": "GPUCAL_HOST", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    assert containers_of(pod)[1]["env"] == [*env, node]


def test_a_container_with_no_command_is_left_as_it_is():
    pod = pod_with(args=["--epochs", "3"])
    with pytest.raises(GpucalError, match="entry point is not known"):
        wrap(pod, "base", CONFIG)
    assert pod == pod_with(args=["--epochs", "3"])


def test_only_our_own_missing_shell_calls_for_another_start():
    def fails_for(program, message, is_wrapped=True):
        pod = pod_with({"terminated": {"exitCode": 128, "reason": "StartError", "message": message}}, command=[program])
        if is_wrapped:
            wrap(pod, "base", CONFIG)
        return lacks_shell(pod, "base")

    assert fails_for("train", 'exec: "/bin/sh": stat /bin/sh: no such file or directory')
    assert not fails_for("train", "nvidia-container-cli: initialization error")
    assert not fails_for("/bin/sh", "stat /bin/sh: no such file or directory", is_wrapped=False)


DISRUPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


@pytest.mark.parametrize(
    ("pod", "cause", "words"),
    [
        ({"state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}, "host-out-of-memory", "OOMKilled"),
        ({"status": {"reason": "Evicted", "message": "Low on ephemeral-storage.\nMore"}}, "evicted", "storage."),
        ({"status": {"conditions": [DISRUPTED]}, "metadata": DELETED}, "evicted", "PreemptionByScheduler"),
        ({"metadata": DELETED}, "evicted", "deleted"),
        ({"status": {"reason": "DeadlineExceeded"}}, "timeout", "activeDeadlineSeconds"),
        ({"state": {"terminated": {"exitCode": 137, "reason": "Error"}}}, "unknown", ""),
    ],
)
def test_a_killed_pods_last_update_gets_kubernetes_reason(pod, cause, words):
    last = judge(recording(seconds=10, state="running"))
    profile = concluded(last, ending_of(pod_with(**pod), "base"), has_succeeded=False)
    stored = profile.to_dict()
    assert (stored["state"], profile.status, stored["devices"]) == ("interrupted", "fail", last.to_dict()["devices"])
    assert [finding.evidence["cause"] for finding in profile.findings if finding.id == "failure-cause"] == [cause]
    assert (stored["error"] or "").endswith(words)


def test_work_that_finished_stays_finished_whatever_became_of_its_pod_or_its_last_lines():
    run, deleted = recording(seconds=10), ending_of(pod_with(metadata=DELETED), "base")
    assert concluded(judge(run), deleted, has_succeeded=False).to_dict()["state"] == "finished"
    assert concluded(judge(replace(run, state="running")), None, has_succeeded=True).to_dict()["state"] == "finished"


def test_an_exit_code_that_skips_the_task_is_no_failure():
    skipped = concluded(judge(recording(seconds=10, state="failed", error="exit code 99")), None, has_succeeded=True)
    assert (skipped.to_dict()["state"], skipped.to_dict()["error"]) == ("finished", None)
    assert "failure-cause" not in [finding.id for finding in skipped.findings]


def test_a_pod_can_neither_name_another_node_nor_fill_airflows_database():
    run = recording(seconds=10)
    theirs = judge(replace(run, host=replace(run.host, name="x" * 300_000)))
    with pytest.raises(GpucalError, match="does not fit in 256 KiB"):
        payload_of(theirs)
    placed = on_node(theirs, "node-1")
    assert (payload_of(placed)["host"]["name"], placed.totals) == ("node-1", theirs.totals)
    assert recording_of(placed).devices == run.devices


def test_the_operator_reads_a_log_without_the_updates_in_either_of_its_ways():
    log = b"one\ntw" + b"".join(marked_lines({"any": "thing"})) + b"o"
    client = SimpleNamespace(read_namespaced_pod_log=lambda **_: HTTPResponse(io.BytesIO(log), preload_content=False))
    hide_updates(client)
    first, second = (client.read_namespaced_pod_log(_preload_content=False) for _ in range(2))
    assert b"".join(first) == b"".join(second.stream(amt=None, decode_content=True)) == b"one\ntw\n\no"


def test_options_are_checked_as_the_dag_is_parsed_and_the_operator_mixes_in(tmp_path):
    code = """import json, os, sys
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG, task
from gpucal_flow.airflow import GpuPodOperator
class Ours(KubernetesPodOperator):
    template_fields = (*KubernetesPodOperator.template_fields, "dataset")
    def __init__(self, *, dataset, **kwargs):
        super().__init__(**kwargs)
        self.dataset = dataset
class Profiled(GpuPodOperator, Ours): pass
def refusal(given):
    try: GpuPodOperator(task_id="t", gpu_profile=given)
    except ValueError as error: return str(error)
with DAG("d"):
    count = task.gpu_pod(task_id="count", image="i")(lambda: 1)()
    mixed = Profiled(task_id="m", dataset="{{ 1 }}", gpu_profile={"min_gpus": "{{ 2 }}", "stop_on": ["{{ 'hang' }}"]})
    GpuPodOperator(task_id="later", gpu_profile={"min_gpus": count})
    GpuPodOperator.partial(task_id="mapped").expand(gpu_profile=[{"min_gpus": 1}])
mixed.render_template_fields({})
given = [True, {"min_gpu": "{{ 1 }}"}, {"min_gpus": -1}, {"stop_on": "never"}, {"on_unhealthy": 3}, {}]
refusals = [*map(refusal, given)]
os.environ["GPUCAL_INTERVAL"] = "a typo"
refusals.append(refusal({"stop_on": "hang"}))
print(json.dumps([mixed.dataset, mixed.gpu_profile, "gpucal_flow.session" in sys.modules, *refusals]))"""
    output = Airflow(tmp_path, "").command(sys.executable, "-c", code).stdout
    assert output.splitlines()[-1].startswith("["), output
    dataset, options, is_monitor_imported, *refusals, empty, beside_a_typo = json.loads(output.splitlines()[-1])
    assert (dataset, options) == ("1", {"min_gpus": "2", "stop_on": ["hang"]})
    assert (is_monitor_imported, empty, beside_a_typo) == (False, None, None)
    words = ("must be a dict", "did you mean min_gpus?", "min_gpus must be", "unknown stop_on", "on_unhealthy must be")
    assert [word in refusal for word, refusal in zip(words, refusals, strict=True)] == [True] * 5
