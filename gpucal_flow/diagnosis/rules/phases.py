"""Where the time of a training's step, or of an inference's batch, goes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from gpucal_flow.diagnosis.rules import evidence
from gpucal_flow.diagnosis.rules.setting_text import argument, at
from gpucal_flow.model.findings import Evidence, Finding, Status
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import CHECKPOINT, EVALUATION, MIN_STEPS, Rank, Training, peers
from gpucal_flow.sizing.advice.host_usage import loader_cpus, more_cpus
from gpucal_flow.sizing.advice.terms import request_for
from gpucal_flow.util.wording import brief, unit_of_work

# Shares of a step. A loader that keeps up takes a few percent, and so does an optimizer.
_DATA_SHARE, _OPTIMIZER_SHARE, _OTHER_SHARE, _STRAGGLER_SHARE = 0.2, 1 / 3, 1 / 3, 0.2
# In a toy model's step any phase can be a large share. It matters above this a step, or above this in all.
_MIN_S, _MIN_TOTAL_S = 0.005, 30.0
# By the host's clock, a wait costs nothing if the GPU has a queue of work to get through.
_KEPT_BUSY_PCT = 90.0
_SPARE_WORKERS, _MAX_WORKERS = 1.25, 32
# DDP waits for its buffers in the forward pass, and the others for their shards.
_WAIT_IN_FORWARD = ("ddp", "fsdp", "deepspeed")


def input_bound(recording: Recording) -> Iterator[Finding]:
    training = evidence.timed_training(recording) or evidence.timed_inference(recording)
    if not training or not (share := _share_that_matters(training, "data", _DATA_SHARE)):
        return
    busy = evidence.mean_of(evidence.working_devices(recording), "utilization_pct") or 0
    if training.clock == "host" and training.set_up.device != "cpu" and busy >= _KEPT_BUSY_PCT:
        return
    if training.inference and training.set_up.loader_workers is None and _gpus_worked_meanwhile(recording, training):
        return
    title = f"{training.kind.title()} waited for data {share:.0%} of the time"
    action, cpus = _loader_advice(recording, training, share)
    finding = _phase_finding("input-bound", "data", title, action, recording, training)
    yield replace(finding, evidence=finding.evidence | {"suggested_cpus": cpus} | _loader_evidence(training))


def slow_optimizer(recording: Recording) -> Iterator[Finding]:
    training = evidence.timed_training(recording)
    if not training or not (share := _share_that_matters(training, "optimizer", _OPTIMIZER_SHARE)):
        return
    set_up = training.set_up
    name = set_up.optimizer or "the optimizer"
    more = "Step less often, by accumulating gradients"
    if name in ("Adam", "AdamW", "SGD", "Adagrad"):
        action = f"{more}, and give {name} fused=True if it lacks it{at(set_up, 'optimizer', 'it steps')}."
    else:
        action = f"{more}, and look in {name}.step() for loops over parameters and for .item()."
    title = f"The optimizer took {share:.0%} of each step"
    yield _phase_finding("slow-optimizer", "optimizer", title, action, recording, training)


def step_overhead(recording: Recording) -> Iterator[Finding]:
    """Time outside the four phases. Only `info`, since it may be generation. Marked pauses have their own rule."""
    training = evidence.timed_training(recording)
    if not training or "backward" not in training.phases_s or any(rank.stalls for rank in training.ranks):
        return
    named_s = sum(one.total_s for one in training.regions if one.name in (EVALUATION, CHECKPOINT)) / training.count
    if named_s > training.phases_s.get("other", 0) / 2:
        return
    if share := _share_that_matters(training, "other", _OTHER_SHARE):
        title = f"{share:.0%} of each step was outside data, forward, backward and optimizer"
        action = 'Look for logging, metrics and .item() in the loop. Wrap a suspect in gc.phase("name") to time it.'
        yield _phase_finding("step-overhead", "other", title, action, recording, training, "info")


def straggler(recording: Recording) -> Iterator[Finding]:
    """The rank that holds the others up. Ranks in lockstep have one step time, so it is the one that does not wait."""
    training = evidence.timed_training(recording)
    ranks = [r for r in peers(training.ranks) if r.count >= MIN_STEPS and r.mean_s] if training else []
    if not training or len(ranks) < 2 or training.kind == "inference":  # whose ranks do not wait for each other
        return
    # From the phase that can least be a wait for the others, to the one that most often is. A loop that reduces by
    # hand waits between its phases.
    later = ("other", "forward") if training.set_up.parallel in _WAIT_IN_FORWARD else ("forward", "other")
    order = ("data", "optimizer", *later)
    for phases in (*(order[: i + 1] for i in range(len(order))), ()):
        slow = max(ranks, key=lambda rank: _time_in(rank, phases))
        others = [rank for rank in ranks if rank is not slow]
        extra_s = _time_in(slow, phases) - median(_time_in(rank, phases) for rank in others)
        if extra_s >= max(_STRAGGLER_SHARE * median(rank.mean_s or 0 for rank in others), _MIN_S):
            yield _straggling(recording, slow, others, phases, extra_s)
            return


def _gpus_worked_meanwhile(recording: Recording, training: Training) -> bool:
    """With no loader, the wait is the whole gap between batches. Other GPU work, such as a search, may fill that."""
    busy = evidence.mean_of(evidence.working_devices(recording), "utilization_pct")
    if busy is None or training.set_up.device == "cpu":
        return False
    return recording.duration_s * (1 - busy / 100) < training.phases_s["data"] * training.count / 2


def _loader_evidence(training: Training) -> Evidence:
    set_up = training.set_up
    return {"loader_workers": set_up.loader_workers, "place": set_up.places.get("loader_workers")}


def _workers_for(recording: Recording, training: Training, share: float) -> int | None:
    """The workers that make a batch in the time that the rest of a step takes. None if the CPUs allow no more."""
    now = training.set_up.loader_workers or 0
    wanted = _SPARE_WORKERS * (now or share) / max(1 - share, 0.01)
    cores = recording.host.cpu_limit_cores
    allowed = math.inf if cores is None else max(int(cores / (len(peers(training.ranks)) or 1)), 1)
    workers = int(min(max(math.ceil(wanted), 2), allowed, _MAX_WORKERS))
    return workers if workers > now else None


def _share_that_matters(training: Training, phase: str, min_share: float) -> float | None:
    seconds = training.phases_s.get(phase, 0)
    share = seconds / (sum(training.phases_s.values()) or 1)
    is_much = seconds >= _MIN_S or seconds * training.count >= _MIN_TOTAL_S
    return share if share >= min_share and is_much else None


def _phase_finding(
    name: str, phase: str, title: str, action: str, recording: Recording, training: Training, status: Status = "warn"
) -> Finding:
    seconds, step_s = training.phases_s[phase], sum(training.phases_s.values())
    step, steps = ("batch", "batches") if training.inference else ("step", "steps")
    return Finding(
        name,
        status,
        title,
        f"That is {brief(seconds)} of a mean {step} of {brief(step_s)}, over {training.count:,} {steps}.",
        action,
        "code",
        evidence={"phase_s": seconds, "step_s": round(step_s, 6), "share": round(seconds / step_s, 3)},
        topic="usage",
        lost_gpu_s=round(seconds * training.count * evidence.gpus_kept_waiting(recording), 3),
    )


def _loader_advice(recording: Recording, training: Training, share: float) -> tuple[str, int | None]:
    """The action, and the CPUs that it needs: "Next time" asks for no fewer."""
    set_up = training.set_up
    if set_up.loader_workers is None and training.inference:
        place = f" at {training.inference.place}" if training.inference.place else ""
        return (
            f"The time goes between the model's calls{place}, to making inputs or handling results. "
            "Do that in the background, as a DataLoader's workers do."
        ), None
    if set_up.loader_workers is None:
        return "Prepare the next batches in the background, while the step runs.", None
    stalls = next(filter(None, (rank.stalls for rank in training.ranks)), None)
    at_each_epoch = stalls and stalls.phase == "data" and (stalls.every_steps or 0) > 2 * set_up.loader_workers
    if set_up.loader_workers and at_each_epoch and not set_up.persistent_workers:
        return f"Most of it is at the start of each epoch: set {argument(set_up, 'persistent_workers', True)}.", None
    if workers := _workers_for(recording, training, share):
        action = f"Set {argument(set_up, 'loader_workers', workers, now=set_up.loader_workers)}."
        return action, loader_cpus(training, workers)
    cores = recording.host.cpu_limit_cores
    if 0 < 2 * set_up.loader_workers <= _MAX_WORKERS and (doubled := _doubled_cpus(recording, training)):
        change = argument(set_up, "loader_workers", 2 * set_up.loader_workers, now=set_up.loader_workers)
        return f"Set {change}: half of the CPUs or more were idle, so the workers seem to wait for I/O.", doubled
    cpus = more_cpus(recording) if cores and cores < loader_cpus(training, set_up.loader_workers + 1) else None
    more = "Add workers"
    if cpus:
        more = f"The task has {cores:g} CPUs, so ask for {request_for(recording, 'cpus', cpus)} and add workers"
    earlier = f"prepare the data in an earlier {unit_of_work(recording.context)}"
    loader = f"The loader{at(set_up, 'loader_workers')}"
    return f"{loader} does not keep up with num_workers={set_up.loader_workers}. {more}, or {earlier}.", cpus


def _doubled_cpus(recording: Recording, training: Training) -> int | None:
    """Twice the CPUs that the task used while it trained, if it has that many and asked for no fewer."""
    host, series = recording.host, recording.host.series.get("cpu_cores")
    used = series.between(training.first_s or 0, training.last_s or 0) if series else []
    is_throttled = (evidence.mean_of([host], "cpu_throttled_pct") or 0) >= 1
    cores = min(host.cpu_limit_cores or 0, recording.context.requested_cpus or math.inf)
    if len(used) < 3 or is_throttled or 2 * median(used) > cores:
        return None
    return max(math.ceil(2 * median(used)), 1)


def _time_in(rank: Rank, phases: tuple[str, ...]) -> float:
    return sum(rank.phases_s.get(phase, 0) for phase in phases) if phases else rank.mean_s or 0


def _straggling(
    recording: Recording, slow: Rank, others: list[Rank], phases: tuple[str, ...], extra_s: float
) -> Finding:
    def usual_s(within: tuple[str, ...]) -> float:
        return median(_time_in(rank, within) for rank in others)

    phase = max(phases, key=lambda one: _time_in(slow, (one,)) - usual_s((one,)), default=None)
    within = (phase,) if phase else ()
    label = recording.label_of(slow.gpu)
    actions = {
        "data": "Check its share of the data, and the CPUs and disk that its loader gets.",
        "other": "Move what it alone does between steps, such as logging or saving, off the loop or do it less often.",
    }
    return Finding(
        "straggler",
        "warn",
        f"Rank {slow.rank} held the others up by {brief(extra_s)} a step",
        f"Its {f'{phase} phase' if phase else 'step'} took {brief(_time_in(slow, within))}, "
        f"against {brief(usual_s(within))} on the other ranks.",
        actions.get(
            phase or "", f"Check that its batches are no larger, and try {label or 'its GPU'} with gpucal check."
        ),
        "code" if phase in actions else None,
        slow.gpu if label else None,
        {"rank": slow.rank, "phase": phase, "extra_s": round(extra_s, 6)},
        topic="usage",
        lost_gpu_s=round(extra_s * slow.count * (len(others) + 1), 3),
    )
