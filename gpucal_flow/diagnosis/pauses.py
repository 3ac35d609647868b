"""Times in which the GPUs stood still: before the work, after it, again and again, or for good."""

import itertools
from collections.abc import Iterator
from statistics import fmean, median

from gpucal_flow.diagnosis import evidence
from gpucal_flow.diagnosis.evidence import IDLE_PCT, SETTLED_S, Spell
from gpucal_flow.diagnosis.spelling import argument
from gpucal_flow.record.findings import Finding, Status
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.record.training import PHASES, Stalls, Training
from gpucal_flow.record.wording import brief, duration, gpu_list

# Shares of the run. Every job loads and saves something.
_EDGE_SHARE, _STALL_SHARE = 0.2, 0.15
_LEAST_STALLS, _LEAST_STALLED_S, _EVEN_SPACING = 3, 2.0, 0.25
# NCCL's own watchdog waits ten minutes. Where steps are known, the silence must dwarf the longest too.
_HANG_S, _HANG_STEPS = 300.0, 5
# A collective that waits for a peer spins: the GPU reads fully busy on a fraction of its working power.
_SPINNING_PCT, _SPINNING_POWER, _FLAT_POWER = 98.0, 0.5, 0.05
_QUIET_CORES, _QUIET_MIB_S = 0.05, 0.1


def idle_start(recording: Recording) -> Iterator[Finding]:
    idle = _idle_spells(recording)
    if idle and idle[0].start_s < _slack_s(recording) and _is_long(idle[0], recording):
        title = f"No GPU work was done in the first {duration(idle[0].end_s)}"
        action = "Download and prepare in an earlier step without a GPU, or bake what is fetched into the image."
        yield _edge("idle-start", title, action, idle[0], recording)


def idle_tail(recording: Recording) -> Iterator[Finding]:
    idle = _idle_spells(recording)
    if idle and _lasts_to_the_end(idle[-1], recording) and _is_long(idle[-1], recording) and not _hung(recording):
        title = f"No GPU work was done in the last {duration(idle[-1].length_s)}"
        action = "Move the uploading and scoring that follow the training to a later step without a GPU."
        yield _edge("idle-tail", title, action, idle[-1], recording)


def idle_middle(recording: Recording) -> Iterator[Finding]:
    """One long wait. Several evenly spaced ones are periodic stalls."""
    longest = max(_inner_idle_spells(recording), key=lambda spell: spell.length_s, default=None)
    if longest and _is_long(longest, recording) and not any(periodic_stalls(recording)):
        title = f"No GPU work was done for {duration(longest.length_s)}, from {duration(longest.start_s)} in"
        action = "See in the log what ran then. Move it to a step without a GPU, or overlap it with the GPU's work."
        yield _edge("idle-middle", title, action, longest, recording)


def periodic_stalls(recording: Recording) -> Iterator[Finding]:
    training = evidence.timed_training(recording)
    stalls = [rank.stalls for rank in training.ranks if rank.stalls] if training else []
    if training and stalls:
        # The other ranks stall with it, in their backward pass.
        yield from _stalled_steps(recording, training, max(stalls, key=lambda s: (s.phase != "backward", s.lost_s)))
    elif not training:
        yield from _stalled_gpus(recording)


def hang(recording: Recording) -> Iterator[Finding]:
    if not (found := _hung(recording)):
        return
    for_s, message = found
    yield Finding(
        "hang",
        "warn",
        f"The work seems to have hung for {duration(for_s)}",
        message,
        "Run py-spy dump on each rank to see where it waits, and give init_process_group a shorter timeout.",
        evidence={"seconds": round(for_s, 1)},
        topic="usage",
        lost_gpu_s=round(for_s * max(len(task_devices(recording)), 1), 1),
    )


def _idle_spells(recording: Recording) -> list[Spell]:
    """None for GPUs that were idle all along: that is another rule's."""
    devices = evidence.working_devices(recording)
    return evidence.spells(devices, "utilization_pct", lambda pct: pct < IDLE_PCT, recording.duration_s)


def _inner_idle_spells(recording: Recording) -> list[Spell]:
    idle = _idle_spells(recording)
    if idle and idle[0].start_s < _slack_s(recording):
        del idle[0]
    return [spell for spell in idle if not _lasts_to_the_end(spell, recording)]


def _slack_s(recording: Recording) -> float:
    """The first and the last reading are not at the very ends."""
    return max(5.0, 2 * (recording.interval_s or 1), 0.02 * recording.duration_s)


def _lasts_to_the_end(spell: Spell, recording: Recording) -> bool:
    return spell.end_s > recording.duration_s - _slack_s(recording)


def _is_long(spell: Spell, recording: Recording) -> bool:
    return spell.length_s >= max(SETTLED_S, _EDGE_SHARE * recording.duration_s)


def _edge(name: str, title: str, action: str, spell: Spell, recording: Recording) -> Finding:
    # While the work goes on, the share is not yet known.
    is_waste = evidence.is_the_tasks(recording) and recording.state != "running"
    return Finding(
        name,
        "warn" if is_waste else "info",
        title,
        f"That is {spell.length_s / recording.duration_s:.0%} of the run.",
        action,
        "code",
        evidence={"start_s": spell.start_s, "end_s": spell.end_s},
        topic="usage",
        lost_gpu_s=round(spell.length_s * evidence.gpus_kept_waiting(recording), 1),
    )


def _stalled_steps(recording: Recording, training: Training, stalls: Stalls) -> Iterator[Finding]:
    share = stalls.lost_s / (training.count * (training.mean_s or 1))
    if (stalls.every_steps or 0) < 2 or stalls.lost_s < _LEAST_STALLED_S or share < _STALL_SHARE:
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
    where = "the code between steps" if stalls.phase == "other" else where
    yield _stalls(
        "warn" if is_a_wait else "info",
        f"Training paused every {stalls.every_steps:,} steps, for {share:.0%} of its time",
        f"{stalls.count:,} pauses of about {brief(stalls.lost_s / stalls.count)}, mostly in {where}.",
        "Do that less often, if it need not be so often." if is_work else action,
        stalls.count,
        stalls.lost_s * evidence.gpus_kept_waiting(recording),
    )


def _busy_share(recording: Recording, training: Training, stalls: Stalls) -> float | None:
    """Of whatever trains: the GPUs, or else one core. None if nothing that was read can tell work from a wait."""
    if training.set_up.device == "cpu":  # on which loading data keeps a core busy too
        cores = None if stalls.phase == "data" else evidence.mean_of([recording.host], "cpu_cores")
        return cores and cores / min(recording.host.cpu_limit_cores or 1, 1)
    devices = evidence.working_devices(recording) or task_devices(recording)
    busy_pct = evidence.mean_of(devices, "utilization_pct")
    return None if busy_pct is None else busy_pct / 100


def _stalled_gpus(recording: Recording) -> Iterator[Finding]:
    inner = _inner_idle_spells(recording)
    if len(inner) < _LEAST_STALLS or recording.duration_s < SETTLED_S:
        return
    periods_s = [b.start_s - a.start_s for a, b in itertools.pairwise(inner)]
    period_s, lost_s = median(periods_s), sum(spell.length_s for spell in inner)
    even_s = [one for one in periods_s if abs(one - period_s) <= _EVEN_SPACING * period_s]
    if 2 * len(even_s) > len(periods_s) and (share := lost_s / recording.duration_s) >= _STALL_SHARE:
        yield _stalls(
            "warn" if evidence.is_the_tasks(recording) else "info",
            f"GPU work stopped every {duration(fmean(even_s))}, for {share:.0%} of the run",
            f"{len(inner):,} pauses of about {duration(lost_s / len(inner))}.",
            "Load data and write checkpoints in the background, so that they overlap with the GPU's work.",
            len(inner),
            lost_s * evidence.gpus_kept_waiting(recording),
        )


def _stalls(status: Status, title: str, message: str, action: str, count: int, lost_s: float) -> Finding:
    return Finding(
        "periodic-stalls",
        status,
        title,
        message,
        action,
        "code",
        evidence={"stalls": count},
        topic="usage",
        lost_gpu_s=round(lost_s, 3),
    )


def _hung(recording: Recording) -> tuple[float, str] | None:
    """For how long, and the evidence."""
    training, now_s = recording.training, recording.duration_s
    since_s = now_s - training.last_s if training and training.last_s is not None else None
    longest_s = max((rank.longest_s or 0 for rank in training.ranks), default=0) if training else 0
    least_s = max(_HANG_S, _HANG_STEPS * longest_s)
    if now_s < least_s or (since_s is not None and since_s < least_s):
        return None
    if recording.state == "finished" and recording.context.orchestrator:  # a log may end on a hang; a task did not
        return None
    if spinning := [device for device in task_devices(recording) if _spins(device, now_s - least_s, now_s)]:
        power_w = spinning[0].series["power_w"].between(now_s - least_s, now_s)
        level_w = median(power_w)
        flat = evidence.spells(spinning[:1], "power_w", lambda w: w < level_w * (1 + 2 * _FLAT_POWER), now_s)
        why = f"{gpu_list(spinning)} read fully busy on a flat {level_w:.0f} W, as when a collective waits for a peer."
        return since_s or (flat[-1].length_s if flat else least_s), why
    if since_s and evidence.timed_training(recording) and _is_all_quiet(recording, now_s - least_s):
        return since_s, f"No step has ended since step {training and training.count:,}, and nothing else is at work."
    return None


def _spins(device: Device, from_s: float, to_s: float) -> bool:
    if not {"utilization_pct", "power_w"} <= device.series.keys():
        return False
    busy, power_w = (device.series[key].between(from_s, to_s) for key in ("utilization_pct", "power_w"))
    if len(busy) < 2 or len(power_w) < 2 or min(busy) < _SPINNING_PCT:
        return False
    working_w = max(device.series["power_w"].between(0, from_s), default=0)
    return max(power_w) - min(power_w) <= 2 * _FLAT_POWER * max(power_w) and max(power_w) < _SPINNING_POWER * working_w


def _is_all_quiet(recording: Recording, from_s: float) -> bool:
    host = recording.host
    quiet = [(device, "utilization_pct", IDLE_PCT) for device in task_devices(recording)]
    rates = [key for key in host.series if key.endswith("_mib_s")]
    for subject, key, limit in (*quiet, (host, "cpu_cores", _QUIET_CORES), *((host, r, _QUIET_MIB_S) for r in rates)):
        values = subject.series[key].between(from_s, recording.duration_s) if key in subject.series else []
        if not values or median(values) >= limit:
            return False
    return True
