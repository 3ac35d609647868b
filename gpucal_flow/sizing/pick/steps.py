"""Many runs or tasks as evidence for a pick: a step's history, a foreach, or the JSON of `gpucal history`."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from gpucal_flow.loading import is_pathspec, load
from gpucal_flow.model.gpu_specs import spec_of
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recommendation import StepRecommendation
from gpucal_flow.model.task_summary import TaskSummary, by_run, last_attempts
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.runs.gathering import counted_once, gather
from gpucal_flow.runs.history.model import VERSION
from gpucal_flow.runs.summaries import summary_of_profile
from gpucal_flow.sizing.advice import needs
from gpucal_flow.sizing.advice.many_runs import is_good_run, recommend_from
from gpucal_flow.sizing.advice.needs import Need
from gpucal_flow.util.arguments import as_count, as_path
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.grouping import grouped
from gpucal_flow.util.wording import counted

_T = TypeVar("_T")
_SERVER = re.compile(r"https?://")
_STEPS_NAMED = 8


class ManyTasks(NamedTuple):
    source: object


def names_many(source: object) -> bool:
    """Whether it is a folder, a server, or a Metaflow flow, run or step."""
    name = getattr(source, "pathspec", source)
    if isinstance(name, (str, os.PathLike)) and os.fspath(name) and os.path.isdir(as_path(name)):  # noqa: PTH112
        return True
    if not isinstance(name, str) or os.path.lexists(name):
        return False
    return bool(_SERVER.match(name)) or name.isidentifier() or (is_pathspec(name) and name.count("/") < 3)


def need_of_profile(profile: Profile, weaker: Need | None) -> Need:
    """A merged profile sizes one of its nodes, as its recommendation does."""
    recording, advice = recording_of(profile), profile.recommendation
    need = needs.from_profile(recording, profile.findings, weaker)
    if len(recording.hosts) < 2 or not (advice and advice.gpus):
        return need
    note = f"This is for each of the job's {len(recording.hosts):,} nodes, and so are the prices."
    gpus = min(advice.gpus, max(Counter(device.host for device in recording.devices).values(), default=1))
    one = needs.over_many_runs(replace(need, gpus=gpus), StepRecommendation(**vars(replace(advice, gpus=gpus))))
    return replace(one, notes=(note, *one.notes))


def need_of_tasks(evidence: Sequence[ManyTasks | Profile], step: str | None, weaker: Need | None) -> Need:
    """The sizes are those of all the recent runs. The precision and the pace are the latest good run's."""
    given = {f"profile {number}": one for number, one in enumerate(evidence, 1) if isinstance(one, Profile)}
    found = gather([one.source for one in evidence if isinstance(one, ManyTasks)])
    tasks = counted_once([*found.tasks, *(summary_of_profile(profile, name) for name, profile in given.items())])
    tasks = [task for task in tasks if not task.is_check]
    tasks = [task for task in tasks if not task.simulated] or tasks
    if not tasks:
        why = next((f" ({source}: {why})" for source, why in found.unreadable.items()), "")
        raise GpucalError(f"no GPU profile of a run was found{why}")
    tasks = _chosen(grouped([task for task in tasks if task.recommendation] or tasks, lambda task: task.name), step)
    runs, advice = by_run(tasks), recommend_from(tasks, simulated=tasks[0].simulated)
    good = [run for run in runs if is_good_run(run)]
    largest = max(last_attempts((good or runs)[-1]), key=_size)
    is_served = any(isinstance(one, ManyTasks) and _SERVER.match(str(one.source)) for one in evidence)
    had_no_work = largest.recommendation and not largest.recommendation.gpus
    if advice and (is_served or (advice.gpus and had_no_work)):  # there are no readings to go by
        need = _from_advice(advice, largest.gpu, largest.simulated, weaker)
    else:
        need = need_of_profile(given.get(largest.source) or load(largest.source), weaker)
    if advice and len(tasks) > 1:
        need = needs.over_many_runs(need, advice)
        basis = f"Sized on {counted(len(tasks), 'attempt')} of {largest.name}, in {counted(len(runs), 'run')}"
        need = replace(need, notes=(f"{basis}: {advice.runs or 'none'} good and recent.", *need.notes))
    skipped = [f"Skipped {counted(len(found.unreadable), 'profile')} that could not be read."] * bool(found.unreadable)
    return replace(need, notes=(*need.notes, *skipped))


def need_of_history(document: Mapping[str, object], step: str | None, weaker: Need | None) -> Need:
    if as_count("the history's version", document.get("version", 1)) > VERSION:
        raise GpucalError(f"this history has version {document['version']}: upgrade gpucal-flow to read it")
    listed = document.get("steps")
    steps = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    if not (advised := {str(one.get("name")): one for one in steps if one.get("recommendation")}):
        raise GpucalError("this history has no step that held a GPU")
    chosen = _chosen(advised, step)
    advice = from_plain(StepRecommendation, chosen["recommendation"], "recommendation")
    need = _from_advice(advice, str(chosen.get("gpu")), document.get("simulated") is True, weaker)
    basis = f"Sized on the history of {chosen.get('name')}: {counted(advice.runs, 'good run')}."
    return replace(need, notes=(basis, *needs.over_many_runs(need, advice).notes))


def _from_advice(advice: StepRecommendation, gpu: str | None, simulated: bool, weaker: Need | None) -> Need:
    """A job of unknown precision may be using bf16 wherever it has it."""
    if not advice.gpu_memory_gib:
        if weaker is None:
            raise GpucalError("this step shows no use of GPU memory: give an estimate or --vram-gib")
        return weaker
    card = spec_of(gpu)
    need = Need(advice.gpu_memory_gib, "measured", bf16=not card or card.has_bf16, simulated=simulated)
    return replace(needs.over_many_runs(need, advice), notes=())


def _size(task: TaskSummary) -> tuple[bool, float, float]:
    """A task that was only too short to judge keeps its whole card, and speaks for no other."""
    advice = task.recommendation
    return task.doubts != ["short"], (advice and advice.gpu_memory_gib) or 0, task.duration_s


def _chosen(by_name: Mapping[str, _T], step: str | None) -> _T:
    """`step` may leave its flow out."""
    names = [step] if step in by_name else [name for name in by_name if step is None or name.endswith(f"/{step}")]
    if len(names) == 1:
        return by_name[str(names[0])]
    choices = sorted(map(str, names or by_name))
    listed = ", ".join(choices[:_STEPS_NAMED]) + (", ..." if len(choices) > _STEPS_NAMED else "")
    problem = f"it has {len(names):,} profiled steps" if names else f"it has no profiled step {step!r}"
    raise GpucalError(f"{problem}; name one with --step: {listed}")
