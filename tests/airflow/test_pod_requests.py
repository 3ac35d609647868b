"""What a task asked the Kubernetes executor for, from the client's own classes."""

import types

import pytest
from kubernetes.client import V1Container, V1Pod, V1PodSpec, V1ResourceRequirements
from kubernetes.client import models as k8s

from gpucal_flow.airflow.pod_requests import avoid_nodes, cut_request, requested_by, requested_in
from gpucal_flow.model.recording import Context
from gpucal_flow.sizing.advice.resize import Resize


def asked(resources, image=None):
    pod = V1Pod(spec=V1PodSpec(containers=[V1Container(name="base", image=image, resources=resources)]))
    return requested_by(types.SimpleNamespace(executor_config={"pod_override": pod}))


@pytest.mark.parametrize("form", [V1ResourceRequirements, dict])
def test_requests_come_before_limits_and_a_gpu_is_a_limit_alone(form):
    resources = form(limits={"nvidia.com/gpu": "2", "cpu": "8", "memory": "64Gi"}, requests={"cpu": "2500m"})
    expected = {"requested_gpus": 2, "requested_cpus": 2.5, "requested_memory_mib": 65536, "image": "train:7"}
    written = {"limits": {"nvidia.com/gpu": "2", "cpu": "8", "memory": "64Gi"}, "requests": {"cpu": "2500m"}}
    assert asked(resources, "train:7") == {**expected, "pod_resources": written}


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("amd.com/gpu", 3), ("nvidia.com/mig-1g.10gb", 3), ("nvidia.com/gpu.shared", 3), ("nvidia.com/gpumem", None)],
)
def test_what_counts_as_a_gpu(name, gpus):
    assert asked({"limits": {name: "3"}})["requested_gpus"] == gpus


@pytest.mark.parametrize(
    ("quantity", "mib"),
    [("512Mi", 512), ("1.5Gi", 1536), ("4G", 3815), ("129E6", 123), ("1073741824", 1024), ("lots", None)],
)
def test_memory_is_read_in_kubernetes_units(quantity, mib):
    assert asked({"requests": {"memory": quantity}})["requested_memory_mib"] == mib


def test_a_container_without_resources_asks_for_nothing():
    assert not any(asked(None).values())


@pytest.mark.parametrize("config", [None, {}, {"pod_template_file": "gpu.yaml"}, {"pod_override": V1Pod()}, "text"])
def test_any_other_executors_config_says_nothing(config):
    assert requested_by(types.SimpleNamespace(executor_config=config)) == {}


WRITTEN = Context(requested_gpus=1, requested_cpus=8, requested_memory_mib=30518)


@pytest.mark.parametrize("form", [V1ResourceRequirements, dict])
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"cpu": "8000m", "memory": "32G"}, {"cpu": "2", "memory": "4096Mi"}),
        ({"cpu": "16", "memory": "64Gi"}, {"cpu": "16", "memory": "64Gi"}),
        ({}, {}),
    ],
    ids=["equal", "higher", "none"],
)
def test_a_cut_takes_an_equal_limit_along_and_leaves_the_gpus_and_the_users_object(form, limits, expected):
    gpu = {"nvidia.com/gpu": "1"}
    users = form(requests={"cpu": "8", "memory": "32G"}, limits=limits | gpu)
    container = V1Container(name="base", resources=users)
    cut_request(container, WRITTEN, Resize("resized", 3, 2, 4096))
    now = requested_in(container)["pod_resources"]
    assert now == {"requests": {"cpu": "2", "memory": "4096Mi"}, "limits": expected | gpu}
    assert users == form(requests={"cpu": "8", "memory": "32G"}, limits=limits | gpu)


def test_a_node_is_avoided_in_each_of_the_users_terms_unless_the_pod_is_pinned():
    def term(zone):
        return k8s.V1NodeSelectorTerm(match_expressions=[{"key": "zone", "operator": "In", "values": [zone]}])

    required = k8s.V1NodeSelector(node_selector_terms=[term("a"), term("b")])
    users = k8s.V1Affinity(
        node_affinity=k8s.V1NodeAffinity(required_during_scheduling_ignored_during_execution=required)
    )
    pod = V1Pod(spec=V1PodSpec(containers=[], affinity=users))
    assert avoid_nodes(pod, ["n1", "n2"])
    terms = pod.spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution.node_selector_terms
    found = [(len(one.match_expressions), [(f.operator, f.values) for f in one.match_fields]) for one in terms]
    assert found == [(1, [("NotIn", ["n1"]), ("NotIn", ["n2"])])] * 2
    assert required.node_selector_terms == [term("a"), term("b")]
    assert not avoid_nodes(V1Pod(spec=V1PodSpec(containers=[], node_name="n1")), ["n1"])
