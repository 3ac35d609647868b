"""Pauses that come again and again: for checkpoints, for evaluation, or for a cause that is not known."""

import itertools
from collections.abc import Iterator
from statistics import fmean, median

from gpucal_flow.diagnosis.rules import evidence, regions
from gpucal_flow.diagnosis.rules.evidence import SETTLED_S
from gpucal_flow.diagnosis.rules.setting_text import argument
from gpucal_flow.diagnosis.rules.waste import at_most_idle_s
from gpucal_flow.model.busy import useful_pct
from gpucal_flow.model.findings import Evidence, Finding, Status, ranked
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import CHECKPOINT, EVALUATION, PHASES, Stalls, Training
from gpucal_flow.util.wording import brief, counted, duration

# Of the time. Every job saves something.
_MIN_SHARE = 0.15
_MIN_STALLS, _MIN_STALLED_S, _EVEN_SPACING = 3, 2.0, 0.25
# Pauses whose cause is known need no pattern to show it.
_MIN_MARKED = 2


def periodic_stalls(recording: Recording) -> Iterator[Finding]:
    """At most one finding: the most severe, and among those the one that names its cause."""
    training = evidence.timed_training(recording)
    found = list(_marked_pauses(recording, recording.training)) if recording.training else []
    stalls = [rank.stalls for rank in training.ranks if rank.stalls] if training else []
    if training and stalls:
        # The other ranks stall with it, in their backward pass.
        worst = max(stalls, key=lambda s: (s.phase != "backward", s.lost_s))
        # Or at a barrier, while one of them saves or evaluates.
        marked_s = [
            s.lost_s for s in stalls if s.phase in (CHECKPOINT, EVALUATION) and regions.named(recording, s.phase)
        ]
        if 2 * max(marked_s, default=0) <= worst.lost_s:
            found += _stalled_steps(recording, training, worst)
    elif not training and not any(finding.status == "warn" for finding in found):
        found += _stalled_gpus(recording)
    yield from ranked(found)[:1]


def _marked_pauses(recording: Recording, training: Training) -> Iterator[Finding]:
    """Pauses for checkpoints and evaluation. Evaluation is work, so only the saving is lost."""
    marked = [one for name in (CHECKPOINT, EVALUATION) if (one := regions.named(recording, name)) and not one.steps]
    if not marked or training.first_s is None or training.last_s is None:
        return
    marked.sort(key=lambda region: -region.total_s)
    main, paused_s = marked[0], sum(region.total_s for region in marked)
    times_s = [training.first_s, training.last_s, *(t_s for one in marked for span in one.spans_s for t_s in span)]
    loop_s = max(max(times_s) - min(times_s), paused_s)
    if main.count < _MIN_MARKED or paused_s < max(_MIN_STALLED_S, _MIN_SHARE * loop_s):
        return
    saving_s = sum(region.total_s for region in marked if region.name == CHECKPOINT)
    busy = None if training.set_up.device == "cpu" else _gpus_busy_share(recording)
    # GPUs that hardly idled in the whole run were kept at work during the saving.
    idle_s = recording.duration_s * (1 - (busy or 0))
    is_a_wait = saving_s >= _MIN_SHARE / 2 * loop_s and idle_s >= saving_s / 2
    every = next((r.stalls.every_steps for r in training.ranks if r.stalls and r.stalls.phase == main.name), None)
    how_often = f"every {counted(every, 'step')}" if every else f"{main.count:,} times"
    cause = f"{'mostly ' if len(marked) > 1 else ''}for {'checkpoints' if main.name == CHECKPOINT else 'evaluation'}"
    figures = " and ".join(f"{counted(one.count, one.name)} took {_tenths(one.total_s)}" for one in marked)
    yield _stalls(
        "warn" if is_a_wait else "info",
        f"{training.kind.title()} paused {how_often}, for {paused_s / loop_s:.0%} of its time, {cause}",
        f"{figures}.{' Only the checkpoints are counted here as lost.' if is_a_wait and len(marked) > 1 else ''}",
        regions.action_for(CHECKPOINT if is_a_wait else main.name, recording),
        {"stalls": main.count, **{f"{region.name}_s": region.total_s for region in marked}},
        _lost_gpu_s(saving_s, recording) if saving_s else None,
    )


def _tenths(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else duration(seconds)


def _stalled_steps(recording: Recording, training: Training, stalls: Stalls) -> Iterator[Finding]:
    share = min(stalls.lost_s / (training.count * (training.mean_s or 1)), 1)
    if (stalls.every_steps or 0) < 2 or stalls.lost_s < _MIN_STALLED_S or share < _MIN_SHARE:
        return
    set_up = training.set_up
    action = (
        "If that is a checkpoint or logging, do it less often or in the background. "
        'If it is work, such as generation, wrap it in gc.phase("name").'
    )
    if stalls.phase == "data":
        if (stalls.every_steps or 0) <= 2 * (set_up.loader_workers or 0):  # each round of workers: input-bound
            return
        action = "Find what the loader does then, such as opening a shard or shuffling."
        if set_up.loader_workers and not set_up.persistent_workers:
            action = f"If an epoch begins then, set {argument(set_up, 'persistent_workers', True)}."
    # An evaluation, a region that the user named, or a device that stays busy throughout: that is work.
    busy = _busy_share(recording, training, stalls)
    is_work = stalls.phase not in PHASES or (busy is not None and busy > 1 - share / 2)
    is_a_wait = not is_work and (busy is not None or stalls.phase == "data")
    where = f"the {stalls.phase} phase" if stalls.phase in PHASES else stalls.phase
    where = {"other": "the code between steps", None: "work on the GPU"}.get(stalls.phase, where)
    steps = "batches" if training.inference else "steps"
    yield _stalls(
        "warn" if is_a_wait else "info",
        f"{training.kind.title()} paused every {stalls.every_steps:,} {steps}, for {share:.0%} of its time",
        f"{stalls.count:,} pauses of about {brief(stalls.lost_s / stalls.count)}, mostly in {where}.",
        "Do that less often, if it need not be so often." if is_work else action,
        {"stalls": stalls.count},
        None if is_work else _lost_gpu_s(stalls.lost_s, recording),
    )


def _busy_share(recording: Recording, training: Training, stalls: Stalls) -> float | None:
    """How busy the GPUs were, or one core if it trains on the CPU. None if no reading can tell work from a wait."""
    if training.set_up.device == "cpu":  # on which loading data keeps a core busy too
        cores = None if stalls.phase == "data" else evidence.mean_of([recording.host], "cpu_cores")
        return cores and cores / min(recording.host.cpu_limit_cores or 1, 1)
    return _gpus_busy_share(recording)


def _gpus_busy_share(recording: Recording) -> float | None:
    busy_pct = useful_pct(evidence.working_devices(recording) or task_devices(recording))
    return None if busy_pct is None else busy_pct / 100


def _stalled_gpus(recording: Recording) -> Iterator[Finding]:
    inner = evidence.inner_idle_spans(recording)
    if len(inner) < _MIN_STALLS or recording.duration_s < SETTLED_S:
        return
    periods_s = [b.start_s - a.start_s for a, b in itertools.pairwise(inner)]
    period_s, lost_s = median(periods_s), sum(span.length_s for span in inner)
    even_s = [one for one in periods_s if abs(one - period_s) <= _EVEN_SPACING * period_s]
    if 2 * len(even_s) > len(periods_s) and (share := lost_s / recording.duration_s) >= _MIN_SHARE:
        yield _stalls(
            "warn" if evidence.is_the_tasks(recording) else "info",
            f"GPU work stopped every {duration(fmean(even_s))}, for {share:.0%} of the run",
            f"{len(inner):,} pauses of about {duration(lost_s / len(inner))}.",
            "Load data and write checkpoints in the background, so that they overlap with the GPU's work.",
            {"stalls": len(inner)},
            _lost_gpu_s(lost_s, recording),
        )


def _lost_gpu_s(stalled_s: float, recording: Recording) -> float:
    return at_most_idle_s(stalled_s * evidence.gpus_kept_waiting(recording), recording)


def _stalls(
    status: Status,
    title: str,
    message: str,
    action: str | None,
    facts: Evidence,
    lost_s: float | None,
) -> Finding:
    return Finding("periodic-stalls", status, title, message, action, "code", None, facts, "usage", lost_gpu_s=lost_s)
