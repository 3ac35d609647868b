"""A profiled flow, deployed to the real API server as an Argo WorkflowTemplate.

Argo itself is not here. The API server checks the template's name, labels and size, and stores its spec unread. Each
step's container is then validated in full, as the pod that it would become.
"""

import json
import re

from kubernetes import client

from tests.support.flows import Flow, on_s3, one_step
from tests.support.waiting import wait_for

GROUP, VERSION = "argoproj.io", "v1alpha1"
KINDS = {"workflowtemplates": "WorkflowTemplate", "cronworkflows": "CronWorkflow", "sensors": "Sensor"}


def define_argos_kinds(cluster):
    api = client.ApiextensionsV1Api(cluster.admin)
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": VERSION, "served": True, "storage": True, "schema": schema}]
    for plural, kind in KINDS.items():
        name, names = f"{plural}.{GROUP}", {"plural": plural, "kind": kind}
        spec = {"group": GROUP, "scope": "Namespaced", "names": names, "versions": versions}
        api.create_custom_resource_definition({"metadata": {"name": name}, "spec": spec})

        def is_established(name=name):
            conditions = api.read_custom_resource_definition(name).status.conditions or ()
            return any((one.type, one.status) == ("Established", "True") for one in conditions)

        wait_for(is_established)


def pod_of(step):
    """With a word in place of each expression that Argo would fill in."""
    step = json.loads(re.sub(r"\{\{.*?\}\}", "x", json.dumps(step)))
    spec = {"containers": [step["container"] | {"name": "main"}], "volumes": step.get("volumes", [])}
    metadata = {"name": "step", **step.get("metadata", {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def test_a_profiled_flow_deploys_and_each_of_its_containers_makes_a_valid_pod(cluster, seaweedfs, tmp_path):
    define_argos_kinds(cluster)
    flow = Flow(tmp_path, one_step("@gpu_profile(interval=2) @kubernetes(gpu=2,image='python')", "pass"))
    on_s3(flow, seaweedfs)
    flow.environment["KUBECONFIG"] = cluster.kubeconfigs["admin"]
    flow.run("--with", "gpu_profile", "argo-workflows", "create")

    stored = client.CustomObjectsApi(cluster.admin).list_namespaced_custom_object(
        GROUP, VERSION, "default", "workflowtemplates"
    )
    steps = {step["name"]: step for step in stored["items"][0]["spec"]["templates"] if "container" in step}
    assert steps.keys() >= {"start", "end"}
    for step in steps.values():
        cluster.core.create_namespaced_pod("default", pod_of(step), dry_run="All", field_validation="Strict")
    assert steps["start"]["container"]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert "gpu_profile" in steps["end"]["container"]["command"][-1]  # which only --with gave it
    assert any("/data/" in key for key in seaweedfs.keys())  # noqa: SIM118 - the code package
