"""The running task as a Context."""

import math
import os
from typing import Any

from metaflow import current

from gpucal_flow.metaflow import internals, parameters, resources
from gpucal_flow.model.recording import Context
from gpucal_flow.util.errors import describe, warn


def task_context(flow: Any, requested: dict[str, Any], artifact: str | None) -> Context:
    """`requested` is what the mutator saw, which is before Metaflow unpacks `@resources(**config)`."""
    decorators = [one for one in internals.decorator_arguments(flow) if one.name in resources.DECORATORS]
    resolved = resources.requested(one.arguments for one in decorators)
    requested = requested | {name: value for name, value in resolved.items() if value}
    splits = internals.enclosing_splits(flow)
    return Context(
        "metaflow",
        current.pathspec,
        current.retry_count,
        # A deployed flow runs as "argo-workflows" or the like, and its owner is who deployed it.
        user=os.environ.get("METAFLOW_OWNER") or current.username,
        project=current.get("project_name"),
        artifact=artifact,
        requests=[resources.request(one.name, one.given, in_source=one.in_source) for one in decorators],
        parameters=_parameter_hashes(flow),
        task_count=math.prod(split.count or 1 for split in splits) if splits else None,
        **_place_in_job(splits),
        **requested,
    )


def _place_in_job(splits: list[internals.ForeachSplit] | None) -> dict[str, Any]:
    """For a node of a @parallel step. Inside a foreach, each branch is a job of its own."""
    if not splits or not current.get("is_parallel"):
        return {}
    job_id = "/".join([current.pathspec.rpartition("/")[0], *(str(split.index) for split in splits[:-1])])
    return {"job_id": job_id, "node_index": current.parallel.node_index, "node_count": splits[-1].count}


def _parameter_hashes(flow: Any) -> dict[str, str]:
    try:
        return parameters.hashes(*internals.parameters_and_configs(flow))
    except Exception as error:  # noqa: BLE001
        warn(f"the flow's parameters are not recorded ({describe(error)})")
        return {}
