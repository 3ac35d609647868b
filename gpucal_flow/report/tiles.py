"""The key figures under the headline."""

from dataclasses import replace
from typing import NamedTuple

from gpucal_flow.model.ownership import cards_of, task_devices
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.totals import Totals
from gpucal_flow.model.training import Training
from gpucal_flow.report.view import Tile
from gpucal_flow.util import wording

NO_VALUE = "unknown"
_WORTH_SAYING_PCT = 1.0
# Pauses raise the mean step, which the phases add up to, and leave the median.
_MEAN_DIFFERS = 0.05


class LoopWords(NamedTuple):
    step: str
    samples: str


_LOOP_WORDS = {"training": LoopWords("step", "samples"), "inference": LoopWords("batch", "items")}


def words_for(training: Training | None) -> LoopWords:
    return _LOOP_WORDS[training.kind if training else "training"]


def choose(recording: Recording, totals: Totals) -> list[Tile]:
    devices = task_devices(recording)
    has_fault = totals.health in ("warn", "fail")
    passed = wording.counted(totals.checks_passed, "other check" if has_fault else "check")
    health = Tile("Health", totals.health, f"{passed} passed", totals.health)
    if recording.log and not has_fault:
        health = Tile("Health", "not checked", "a log shows only some faults")
    if not devices:
        return [*_host_tiles(recording), *_training_tiles(recording, totals), health]
    if recording.is_check:
        return [*_check_tiles(totals), health]
    usage = [
        replace(_busy_tile(recording, devices, totals), id="busy"),
        replace(_memory_tile(recording, devices, totals), id="peak-memory"),
        replace(_energy_tile(devices, totals), id="energy"),
    ]
    return [*usage, *_idle_tiles(totals), *_training_tiles(recording, totals), health]


def _check_tiles(totals: Totals) -> list[Tile]:
    free, hottest, tflops = totals.min_free_memory_mib, totals.max_temperature_c, totals.min_tflops
    return [
        Tile("Free memory", NO_VALUE if free is None else f"{wording.gib(free)} GiB", "on the fullest GPU, at rest"),
        Tile("Hottest", NO_VALUE if hottest is None else f"{hottest:.0f} °C"),
        *([] if tflops is None else [Tile("Sustained", f"{tflops:,.4g} TFLOPS", "on the slowest GPU")]),
    ]


def _busy_tile(recording: Recording, devices: list[Device], totals: Totals) -> Tile:
    if (busy := totals.busy_pct) is None:
        return Tile("Busy", NO_VALUE, devices[0].gaps.get("utilization_pct", ""))
    which = f"{wording.gpu_list(devices)}, " if len(devices) < len(recording.devices) else ""
    if (totals.utilization_pct or 0) - busy >= _WORTH_SAYING_PCT:
        return Tile("Busy", f"{busy:.0f}%", f"{which}{totals.utilization_pct or 0:.0f}% with waiting")
    count = max((d.summary["utilization_pct"].count for d in devices if "utilization_pct" in d.summary), default=0)
    return Tile("Busy", f"{busy:.0f}%", f"{which}from {wording.counted(count, 'sample')}")


def _memory_tile(recording: Recording, devices: list[Device], totals: Totals) -> Tile:
    """What the work needed, where that is known to differ from the driver's figure, which the chart shows."""
    if (peak := totals.peak_memory) is None:
        return Tile("Peak memory", NO_VALUE, devices[0].gaps.get("memory_used_mib", ""))
    capacity = f" of {wording.gib(peak.total_mib)}" if peak.total_mib else ""
    note = f"on {recording.label_of(peak.uuid) or 'the fullest GPU'}"
    if peak.preallocator:
        note += f", preallocated by {peak.preallocator}"
    elif peak.needed_mib < peak.used_mib:
        note += f"; {wording.gib(peak.used_mib)} with PyTorch's cache"
    return Tile("Peak memory", f"{wording.gib(peak.needed_mib)}{capacity} GiB", note)


def _energy_tile(devices: list[Device], totals: Totals) -> Tile:
    if totals.energy_j is None:
        return Tile("Energy", NO_VALUE, devices[0].gaps.get("power_w", ""))
    cards = cards_of(devices)
    read = [card for card in cards if card.energy_j is not None]
    counted = all(card.energy_method == "counter" for card in read)
    note = "by the driver's counter" if counted else "estimated from power"
    note += ", whole card" if any(card.parent_uuid for card in read) else ""
    note += f", {len(read)} of {len(cards)} GPUs" if len(read) < len(cards) else ""
    return Tile("Energy", wording.energy(totals.energy_j), note)


def _host_tiles(recording: Recording) -> list[Tile]:
    host, tiles = recording.host, []
    if cpu := host.summary.get("cpu_cores"):
        note = f"of {host.cpu_limit_cores:g}" if host.cpu_limit_cores else ""
        tiles.append(Tile("CPU", f"{cpu.mean:.1f} cores", note))
    if memory := host.summary.get("memory_mib"):
        note = f"of {wording.gib(host.memory_limit_mib)} GiB" if host.memory_limit_mib else ""
        tiles.append(Tile("Peak host memory", f"{wording.gib(memory.max)} GiB", note))
    return tiles


def _idle_tiles(totals: Totals) -> list[Tile]:
    held_s, waiting_s = totals.held_gpu_s, totals.waiting_gpu_s or 0
    if not held_s or totals.idle_gpu_s is None:
        return []
    size, unit = next(((s, u) for s, u in ((3600, "hours"), (60, "min")) if held_s >= 2 * s), (1, "s"))
    held = f"of {held_s / size:,.1f} held"
    if 100 * waiting_s >= _WORTH_SAYING_PCT * held_s:
        held += f"; {waiting_s / size:,.1f} waiting"
    idle = Tile("Idle", f"{totals.idle_gpu_s / size:,.1f} GPU-{unit}", held)
    if totals.usd is None or totals.idle_usd is None:
        return [idle]
    note = f"{wording.dollars(totals.idle_usd)} of it idle; {totals.price_source}"
    return [idle, Tile("Cost", wording.dollars(totals.usd), note)]


def _training_tiles(recording: Recording, totals: Totals) -> list[Tile]:
    training, step_s = recording.training, totals.step_time_s
    if not training or step_s is None or training.p90_s is None:
        return []
    words = words_for(training)
    rate = f", {wording.rate(training.samples_per_s)} {words.samples}/s" if training.samples_per_s else ""
    mean_s = training.mean_s or step_s
    mean = f"mean {wording.brief(mean_s)}, " if abs(mean_s - step_s) > _MEAN_DIFFERS * step_s else ""
    tiles = [
        Tile(words.step.title(), wording.brief(step_s), f"median; {mean}p90 {wording.brief(training.p90_s)}{rate}")
    ]
    if (inference := training.inference) and inference.tokens_per_s:
        padding = "" if inference.padding_share is None else f"{inference.padding_share:.0%} of the input was padding"
        tiles.append(Tile("Tokens", f"{wording.rate(inference.tokens_per_s)}/s", padding))
    if totals.mfu is not None:
        note = f"{'estimated, ' if totals.mfu_is_estimate else ''}of the {totals.mfu_precision} peak"
        tiles.append(Tile("MFU", f"{totals.mfu:.0%}", note))
    return tiles
