"""From a Recording and its findings to a Report: first, the answer that fits on one screen."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from gpucal_flow.record import wording
from gpucal_flow.record.findings import Finding, overall_status, ranked
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.report import charts, sections
from gpucal_flow.report.view import Note, Report, Tile

SIMULATED = "Simulated data: these GPU readings were not measured."
NO_VALUE = "unknown"


def build_report(recording: Recording, findings: Sequence[Finding]) -> Report:
    notes = _notes(recording, findings)
    # The work's failure leads even when nothing is wrong with the GPUs, and must not look like a pass.
    failure = next((finding for finding in findings if finding.topic == "failure"), None)
    status = failure.status if failure else overall_status(findings)
    lead_charts, other_charts = charts.choose(recording)
    return Report(
        title=recording.context.task or "GPU profile",
        facts=_facts(recording),
        simulated=SIMULATED if recording.simulated else None,
        status=status,
        headline=f"{notes[0].title}." if notes and status != "pass" else _all_clear(recording, status),
        tiles=_tiles(recording, findings),
        notes=notes,
        gpu_labels=[device.label for device in recording.devices],
        lead_charts=lead_charts,
        charts=other_charts,
        marks=charts.marks(recording),
        tables=[t for t in (sections.burn_table(recording), sections.gpu_table(recording)) if t.rows],
        folded=sections.folded(recording, findings),
    )


def _facts(recording: Recording) -> list[str]:
    models = Counter((d.name or "unknown GPU").removeprefix("NVIDIA ") for d in recording.devices)
    elapsed = wording.duration(recording.duration_s)
    states = {
        "running": "running for",
        "finished": "ran",
        "failed": "failed after",
        "interrupted": "last seen at",
    }
    attempt = recording.context.attempt
    return [
        *(
            []
            if attempt is None
            else [f"{'try' if recording.context.orchestrator == 'airflow' else 'attempt'} {attempt}"]
        ),
        *(f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in models.items()),
        f"{states[recording.state]} {elapsed}",
    ]


def _notes(recording: Recording, findings: Sequence[Finding]) -> list[Note]:
    """The same finding on several GPUs is one note, with the first one's evidence."""
    alike: dict[tuple[object, ...], list[Finding]] = {}
    for finding in ranked(findings):
        if finding.status not in ("pass", "skipped") and not finding.optional:
            label = recording.label_of(finding.subject)
            title = finding.title.replace(label, "") if label else (finding.title, finding.message)
            alike.setdefault((finding.id, finding.status, finding.action, title), []).append(finding)
    notes = []
    for first, *others in alike.values():
        title, message = first.title or first.id, first.message
        if others and (label := recording.label_of(first.subject)):
            subjects = {finding.subject for finding in (first, *others)}
            gpus = wording.gpu_list([device for device in recording.devices if device.uuid in subjects])
            title = title.replace(label, f"Each of {gpus}" if title.startswith(label) else gpus)
            message = message if label in message else f"{label}: {message}"
        notes.append(Note(first.status, title, message, first.action, first.blame))
    return notes


def _all_clear(recording: Recording, status: str) -> str:
    if status != "pass":
        return "Nothing was judged."
    devices = task_devices(recording)
    if level := recording.criteria.level:
        return f"The {level} check passed on {wording.counted(len(devices), 'GPU')}."
    so_far = " so far" if recording.state == "running" else ""
    busy = _mean(devices, "utilization_pct")
    if busy is None:
        return f"No problems found{so_far}."
    subject = "the GPU was" if len(devices) == 1 else "the GPUs were"
    return f"No problems found{so_far}: {subject} busy {busy:.0f}% of the time."


def _tiles(recording: Recording, findings: Sequence[Finding]) -> list[Tile]:
    devices = task_devices(recording)
    health = overall_status(finding for finding in findings if finding.topic == "health")
    checks = [finding for finding in findings if finding.topic == "health"]
    passed = len({f.id for f in checks if f.status == "pass"} - {f.id for f in checks if f.status in ("warn", "fail")})
    health_tile = Tile("Health", health, f"{wording.counted(passed, 'check')} passed", health)
    if not devices:
        return [*_host_tiles(recording), health_tile]
    if recording.criteria.level:
        return [*_check_tiles(devices), health_tile]
    return [_busy_tile(recording, devices), _memory_tile(devices), _energy_tile(devices), health_tile]


def _check_tiles(devices: list[Device]) -> list[Tile]:
    rest = [(d.memory_usable_mib, d.at_rest.memory_used_mib) for d in devices if d.at_rest]
    free = [usable - used for usable, used in rest if usable is not None and used is not None]
    hottest = [device.summary["temperature_c"].max for device in devices if "temperature_c" in device.summary]
    speeds = [d.probe.figures["tflops"] for d in devices if d.probe and "tflops" in d.probe.figures]
    return [
        Tile("Free memory", f"{wording.gib(min(free))} GiB" if free else NO_VALUE, "on the fullest GPU, at rest"),
        Tile("Hottest", f"{max(hottest):.0f} °C" if hottest else NO_VALUE),
        *([Tile("Sustained", f"{min(speeds):,.4g} TFLOPS", "on the slowest GPU")] if speeds else []),
    ]


def _busy_tile(recording: Recording, devices: list[Device]) -> Tile:
    busy = _mean(devices, "utilization_pct")
    if busy is None:
        return Tile("Busy", NO_VALUE, devices[0].gaps.get("utilization_pct", ""))
    count = max(d.summary["utilization_pct"].count for d in devices if "utilization_pct" in d.summary)
    which = f"{wording.gpu_list(devices)}, " if len(devices) < len(recording.devices) else ""
    return Tile("Busy", f"{busy:.0f}%", f"{which}from {wording.counted(count, 'sample')}")


def _memory_tile(devices: list[Device]) -> Tile:
    read = [device for device in devices if "memory_used_mib" in device.summary]
    if not read:
        return Tile("Peak memory", NO_VALUE, devices[0].gaps.get("memory_used_mib", ""))
    fullest = max(read, key=lambda device: device.summary["memory_used_mib"].max)
    capacity = f" of {wording.gib(fullest.memory_total_mib)}" if fullest.memory_total_mib else ""
    peak = wording.gib(fullest.summary["memory_used_mib"].max)
    return Tile("Peak memory", f"{peak}{capacity} GiB", f"on {fullest.label}")


def _energy_tile(devices: list[Device]) -> Tile:
    # MIG slices all report their card's energy, which must be counted once.
    cards = {device.parent_uuid or device.uuid: device for device in devices}
    read = [card for card in cards.values() if card.energy_j is not None]
    if not read:
        return Tile("Energy", NO_VALUE, devices[0].gaps.get("power_w", ""))
    counted = all(card.energy_method == "counter" for card in read)
    note = "by the driver's counter" if counted else "estimated from power"
    note += ", whole card" if any(card.parent_uuid for card in read) else ""
    note += f", {len(read)} of {len(cards)} GPUs" if len(read) < len(cards) else ""
    return Tile("Energy", wording.energy(sum(card.energy_j or 0 for card in read)), note)


def _host_tiles(recording: Recording) -> list[Tile]:
    host, tiles = recording.host, []
    if cpu := host.summary.get("cpu_cores"):
        note = f"of {host.cpu_limit_cores:g}" if host.cpu_limit_cores else ""
        tiles.append(Tile("CPU", f"{cpu.mean:.1f} cores", note))
    if memory := host.summary.get("memory_mib"):
        note = f"of {wording.gib(host.memory_limit_mib)} GiB" if host.memory_limit_mib else ""
        tiles.append(Tile("Peak host memory", f"{wording.gib(memory.max)} GiB", note))
    return tiles


def _mean(devices: list[Device], key: str) -> float | None:
    means = [device.summary[key].mean for device in devices if key in device.summary]
    return fmean(means) if means else None
