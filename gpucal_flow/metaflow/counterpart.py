"""Finds the task of the last successful run that did the same work as a running one.

Metaflow's metadata keeps only 30 characters of a foreach's input, so the inputs themselves are compared.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import metaflow
from metaflow.exception import MetaflowNotFound

from gpucal_flow.metaflow import internals
from gpucal_flow.metaflow.internals import ForeachSplit
from gpucal_flow.metaflow.parameters import canonical
from gpucal_flow.storage.metaflow_tasks import from_pathspec
from gpucal_flow.util.errors import GpucalError, describe

# A flow that has failed this often since its last success has changed too much to compare with it.
MAX_RUNS_SEARCHED = 100
# Of a foreach's list, pickled. It is loaded beside the work, on the task's own RAM.
MAX_INPUTS_BYTES = 4 * 2**20


def counterpart(pathspec: str, splits: Sequence[ForeachSplit], iteration: list[int]) -> tuple[Any, bool]:
    """That task, and whether it had the same input. If none had, it is the one in the same place."""
    flow, run_id, step, _ = pathspec.split("/")
    run = from_pathspec(f"{flow}/{run_id}")
    last = _last_successful(run)
    here: list[int] = []
    there: list[int] = []
    is_same_input = True
    for split in splits:
        index: int | None = split.index
        if split.artifact:
            lists = (_task_at(one, split.step, place) for one, place in ((run, here), (last, there)))
            index = _index_of_same_input(split, *lists)
        is_same_input &= index is not None
        here.append(split.index)
        there.append(split.index if index is None else index)
    return _task_at(last, step, there, iteration), is_same_input


def _last_successful(run: Any) -> Any:
    with contextlib.suppress(MetaflowNotFound):
        for other in itertools.islice(metaflow.Flow(run.path_components[0]), MAX_RUNS_SEARCHED):
            if other.id != run.id and branch_of(other) == branch_of(run) and other.successful:
                return other
    raise GpucalError("this flow has no earlier successful run")


def branch_of(run: Any) -> set[str]:
    """@project's branches of one flow share its name."""
    return {tag for tag in run.system_tags if tag.startswith(("project:", "project_branch:"))}


def _task_at(run: Any, step: str, place: list[int], iteration: Sequence[int] = ()) -> Any:
    if step not in run:
        raise GpucalError(f"the last successful run, {run.pathspec}, has no step {step}")
    for task in run[step]:
        if internals.foreach_indices(task) == place and internals.iteration_of(task) == list(iteration):
            return task
    what = "this pass of the loop" if iteration else "this input"
    raise GpucalError(f"the last successful run, {run.pathspec}, has no task for {what}")


def _index_of_same_input(split: ForeachSplit, new_task: Any, old_task: Any) -> int | None:
    """The tasks are those that began the foreach in each run."""
    try:
        new, old = new_task[split.artifact], old_task[split.artifact]
        if new.sha == old.sha:
            return split.index
        if max(new.size, old.size) > MAX_INPUTS_BYTES:
            raise GpucalError(f"they are over {MAX_INPUTS_BYTES // 2**20} MiB")
        wanted = canonical(list(new.data)[split.index])
        same = [index for index, item in enumerate(old.data) if canonical(item) == wanted]
    except Exception as error:  # noqa: BLE001 - unpickling runs the user's code
        why = str(error) if isinstance(error, GpucalError) else describe(error)
        raise GpucalError(f"the inputs in self.{split.artifact} have changed, and cannot be matched: {why}") from None
    return split.index if split.index in same else next(iter(same), None)
