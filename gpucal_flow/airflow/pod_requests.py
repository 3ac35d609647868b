"""What a task's pod asks for, and the two changes that we make to it: a smaller request, and nodes to avoid."""

import contextlib
import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gpucal_flow.sizing.advice.terms import POD_GPU, pod_quantity

if TYPE_CHECKING:
    from gpucal_flow.model.recording import Context
    from gpucal_flow.sizing.advice.resize import Resize

_PARTS = ("requests", "limits")
_MIB = 2**20
_HOST_NAME = "GPUCAL_HOST"


def requested_by(task: Any) -> dict[str, Any]:
    """What the task asked the Kubernetes executor for, in its `executor_config`."""
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        return requested_in(task.executor_config["pod_override"].spec.containers[0])
    return {}


def requested_in(container: Any) -> dict[str, Any]:
    """As fields of Context. A request is what the pod is billed for; a GPU is usually given as a limit alone."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        written = {part: {str(k): str(v) for k, v in given.items()} for part, given in _resources(container).items()}
        asked = written.get("limits", {}) | written.get("requests", {})
        gpus = sum(pod_quantity(value) for name, value in asked.items() if POD_GPU.search(name))
        return {
            "requested_gpus": int(gpus) or None,
            "requested_cpus": pod_quantity(asked.get("cpu", 0)) or None,
            "requested_memory_mib": round(pod_quantity(asked.get("memory", 0)) / _MIB) or None,
            "pod_resources": written,
            "image": container.image if isinstance(container.image, str) else None,
        }
    return {}


def cut_request(container: Any, written: "Context", resize: "Resize") -> None:
    """A limit that equals the request follows it, for the pod's quality of service. A higher one stays."""
    container.resources = copy.deepcopy(container.resources)  # it may be the operator's own
    cuts = (
        ("cpu", written.requested_cpus, resize.cpus, 1, ""),
        ("memory", written.requested_memory_mib, resize.memory_mib, _MIB, "Mi"),
    )
    for given in _resources(container).values():
        for name, before, after, unit, suffix in cuts:
            now = pod_quantity(given.get(name, 0)) / unit
            if before and after and after < now and (round(now) if suffix else now) <= before:
                given[name] = f"{after:.0f}{suffix}"


def name_the_node(container: Any) -> None:
    """A pod's own host name is the pod's. This makes its profile name the node."""
    from kubernetes.client import models as k8s

    env = container.env or []
    if all((one["name"] if isinstance(one, dict) else one.name) != _HOST_NAME for one in env):
        source = k8s.V1EnvVarSource(field_ref=k8s.V1ObjectFieldSelector(field_path="spec.nodeName"))
        container.env = [*env, k8s.V1EnvVar(name=_HOST_NAME, value_from=source)]


def avoid_nodes(pod: Any, nodes: Iterable[str]) -> bool:
    """Returns False for a pod that is pinned to a node, which would then fit nowhere."""
    from kubernetes.client import models as k8s

    spec = pod.spec
    if spec.node_name or "kubernetes.io/hostname" in (spec.node_selector or {}):
        return False
    spec.affinity = affinity = copy.deepcopy(spec.affinity) or k8s.V1Affinity()
    affinity.node_affinity = of_nodes = affinity.node_affinity or k8s.V1NodeAffinity()
    required = of_nodes.required_during_scheduling_ignored_during_execution
    terms = (required and required.node_selector_terms) or [k8s.V1NodeSelectorTerm()]
    # A node must match any one term, and all of that term's requirements. One on a field takes a single value.
    others = [k8s.V1NodeSelectorRequirement(key="metadata.name", operator="NotIn", values=[node]) for node in nodes]
    for term in terms:
        term.match_fields = [*(term.match_fields or ()), *others]
    of_nodes.required_during_scheduling_ignored_during_execution = k8s.V1NodeSelector(node_selector_terms=terms)
    return True


def _resources(container: Any) -> dict[str, dict[str, Any]]:
    """The container's own "requests" and "limits". Kubernetes takes a dict or an object."""
    resources = container.resources or {}
    parts = {part: resources.get(part) if isinstance(resources, dict) else getattr(resources, part) for part in _PARTS}
    return {part: given for part, given in parts.items() if given}
