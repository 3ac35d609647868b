"""The advice as a request to paste. Whatever was not judged stays as the user wrote it."""

import json

from gpucal_flow.model.recording import Recording, Request
from gpucal_flow.sizing.advice import terms
from gpucal_flow.sizing.advice.recommendation import Advice

_RESOURCES = "resources=k8s.V1ResourceRequirements(requests={requests}, limits={limits}),"
_POD = f"""\
from kubernetes.client import models as k8s

# For the Kubernetes executor. If the task has an executor_config, change only its resources.
executor_config={{{{"pod_override": k8s.V1Pod(spec=k8s.V1PodSpec(containers=[k8s.V1Container(
    name="base",
    {_RESOURCES}
)]))}}}}"""
# The order in which the user wrote them is not known.
_FIRST = ("gpu", "cpu", "memory")
_SBATCH_NOTE = """\
# In place of any --gres, --gpus or --mem-per-cpu. Keep the GPU's type, as in gpu:a100:2.
# The job's other commands may need more."""


def request_to_paste(advice: Advice, recording: Recording) -> str | None:
    write = _WRITERS.get(terms.platform_of(recording.context) or "")
    return write(advice, recording) if write else None


def _decorators(advice: Advice, recording: Recording) -> str:
    context = recording.context
    written = [request for request in context.requests if request.in_source] or [Request("resources")]
    arguments = {request.decorator: dict(request.arguments) for request in written}
    notes = []
    # `gpu=` beside a MIG slice would ask for a whole GPU as well.
    has_slice = any("/mig-" in given.get("extended_resources", "") for given in arguments.values())
    for resource, amount in advice.amounts.items():
        if amount.suggested is None or (resource == "gpus" and has_slice):
            continue
        name, value = terms.metaflow_argument(resource, amount.suggested)
        if not amount.is_changed and any(name in given for given in arguments.values()):
            continue
        for request in terms.decorators_for(context, name):
            arguments[request.decorator][name] = value
        added = [one.decorator for one in context.requests if not one.in_source and name in one.arguments]
        notes += [f"# --with {decorator} sets {name} too: change it there." for decorator in added if amount.is_changed]
    lines = []
    for request in written:
        own = [name for name in request.withheld if name not in arguments[request.decorator]]
        given = arguments[request.decorator] | dict.fromkeys(own, "...")
        given = {name: given[name] for name in _FIRST if name in given} | given
        lines.append(f"@{request.decorator}({', '.join(f'{name}={value}' for name, value in given.items())})")
        notes += [f"# Keep your own values of {', '.join(own)}."] if own else []
    if not context.requests and (context.requested_gpus or context.requested_cpus or context.requested_memory_mib):
        notes.append("# Keep its other arguments, such as shared_memory and disk: this profile does not record them.")
    return "\n".join([*lines, *notes])


def _pod_resources(advice: Advice, recording: Recording) -> str:
    written = recording.context.pod_resources
    requests, limits = dict(written.get("requests", {})), dict(written.get("limits", {}))
    for resource, amount in advice.amounts.items():
        if amount.suggested is None or resource == "shm_gib" or (written and not amount.is_changed):
            continue
        name, value = terms.pod_entry(recording, resource, amount.suggested)
        had_request, had_limit = (terms.pod_quantity(part.get(name)) for part in (requests, limits))
        if resource != "gpus" or name in requests:
            requests[name] = value
        # Kubernetes wants a GPU's limit equal to its request, and no limit below its request.
        # One that was equal stays so, for the pod's quality of service.
        if resource == "gpus" or (
            had_limit and (had_limit < terms.pod_quantity(value) or had_request in (0, had_limit))
        ):
            limits[name] = value
    template = f"# In the task's pod_override:\n{_RESOURCES}" if written else _POD
    code = template.format(requests=json.dumps(requests), limits=json.dumps(limits))
    if shm_gib := advice.shm_gib.suggested:
        code += f"\n# Add {terms.request_for(recording, 'shm_gib', shm_gib)}."
    return code


def _sbatch_lines(advice: Advice, recording: Recording) -> str | None:
    """Some of Slurm's flags are for a node and some for a task, so they need the whole job."""
    if "partial" in advice.doubts:
        return None
    amounts = ((name, amount.suggested) for name, amount in advice.amounts.items() if name != "shm_gib")
    flags = [terms.request_for(recording, name, suggested) for name, suggested in amounts if suggested]
    return "\n".join([*(f"#SBATCH {flag}" for flag in flags), _SBATCH_NOTE]) if flags else None


_WRITERS = {"metaflow": _decorators, "airflow": _pod_resources, "slurm": _sbatch_lines}
