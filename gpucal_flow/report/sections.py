"""The per-GPU table, and the details that are folded away under it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.metrics import METRICS
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.series import Summary
from gpucal_flow.model.totals import Totals
from gpucal_flow.report import training
from gpucal_flow.report.charts import distinct_events
from gpucal_flow.report.nodes import others_of
from gpucal_flow.report.view import Section, table_of
from gpucal_flow.util import wording

_DASH = "\N{EN DASH}"
_MAX_EVENT_ROWS, _MAX_JOB_ROWS = 40, 60
LINK_NAMES = {
    "X": "Self",
    "NV#": "A bonded set of # NVLinks",
    "PIX": "At most one PCIe bridge",
    "PXB": "Several PCIe bridges",
    "PHB": "A PCIe host bridge",
    "NODE": "Between host bridges in one NUMA node",
    "SYS": "Between NUMA nodes",
    "XGMI": "AMD's direct link",
    "PCIE": "PCIe",
}


def _statistic(key: str, say: Callable[[Summary], str]) -> Callable[[Device], str | None]:
    return lambda device: say(device.summary[key]) if key in device.summary else None


def _throttling(device: Device) -> str | None:
    if "throttle_reasons" in device.gaps:
        return None
    spells = (f"{why.replace('_', ' ')} {wording.duration(t.total_s)}" for why, t in device.throttle.items())
    return ", ".join(spells) or "no"


_GPU_COLUMNS: dict[str, Callable[[Device], str | None]] = {
    "Busy p95": _statistic("utilization_pct", lambda s: f"{s.p95:.0f}%"),
    "Waiting": _statistic("collective_wait_pct", lambda s: f"{s.mean:.0f}%"),
    "SMs": _statistic("sm_activity_pct", lambda s: f"{s.mean:.0f}%"),
    "Tensor": _statistic("tensor_activity_pct", lambda s: f"{s.mean:.0f}%"),
    "Peak memory": _statistic("memory_used_mib", lambda s: f"{wording.gib(s.max)} GiB"),
    "Task's share": _statistic("task_memory_mib", lambda s: f"{wording.gib(s.max)} GiB"),
    "Power": _statistic("power_w", lambda s: f"{s.mean:.0f} W"),
    "Hottest": _statistic("temperature_c", lambda s: f"{s.max:.0f} °C"),
    "Energy": lambda device: None if device.energy_j is None else wording.energy(device.energy_j),
    "Throttled": _throttling,
}


def gpu_table(recording: Recording, totals: Totals, outliers: Sequence[int] | None = None) -> Section:
    """Of a large job: its outliers, and for comparison the other GPU whose use is the median."""
    busy = {d.uuid: pct for d, pct in zip(recording.devices, totals.device_busy_pct, strict=False) if pct is not None}
    shown, labels = recording.devices, {}
    if outliers is not None:
        others = sorted(others_of(recording, outliers), key=lambda device: busy.get(device.uuid, 0))
        typical = others[len(others) // 2]
        shown = [*(recording.devices[index] for index in outliers), typical]
        labels[typical.uuid] = f"{typical.label}, the median of {'the other' if outliers else 'all'} {len(others):,}"
    columns = {
        "GPU": lambda device: labels.get(device.uuid, device.label),
        "Busy": lambda device: f"{busy[device.uuid]:.0f}%" if device.uuid in busy else None,
        **_GPU_COLUMNS,
    }
    return table_of("GPUs", columns, shown)


_BURN_COLUMNS = {
    "TFLOPS": "{tflops:,.4g}",
    "Memory": "{memory_gb_s:,.0f} GB/s",
    "From host": "{host_copy_gb_s:.1f} GB/s",
    "All-reduce": "{all_reduce_busbw_gb_s:,.4g} GB/s",
    "Idle": "{idle_c:.0f} °C",
    "Steady": "{steady_c:.0f} °C",
    "Slowed after": "{throttled_after_s:.0f} s",
    "Clock": "{clock_mhz:.0f} MHz ± {clock_variation_pct:.1f}%",
    "Power": "{power_w:.0f} W ± {power_variation_pct:.1f}%",
    "New ECC": "{new_ecc_corrected:.0f} + {new_ecc_uncorrected:.0f} uncorrected",
    "Wrong": "{wrong_results:,.0f} of {gemms:,.0f}",
}


def burn_table(recording: Recording) -> Section:
    def cell(template: str, figures: dict[str, float]) -> str:
        try:
            return template.format_map(figures)
        except KeyError:
            return _DASH

    rows = [
        [device.label, *(cell(template, device.probe.figures) for template in _BURN_COLUMNS.values())]
        for device in recording.devices
        if device.probe and device.probe.figures
    ]
    return Section("Burn-in", ["Burn-in", *_BURN_COLUMNS], rows)


def folded(
    recording: Recording, findings: Sequence[Finding], totals: Totals, outliers: Sequence[int] | None
) -> list[Section]:
    described = (
        recording
        if outliers is None
        else replace(recording, devices=[recording.devices[i] for i in outliers], topology=[])
    )
    passed = [[finding.title, finding.message] for finding in findings if finding.status == "pass"]
    unchecked = [[f.title, f.message] for f in findings if f.optional or f.status == "skipped"]
    unchecked += [["The totals or the recommendation could not be worked out", totals.gap]] if totals.gap else []
    sections = [
        Section("Drivers and devices", rows=set_up_rows(described)),
        training.set_up_section(recording),
        _interconnect(described),
        Section("Events", ["When", "Where", "What"], _events(recording)),
        Section("Checks that passed", rows=passed),
        Section("Not checked", rows=unchecked),
        Section("What could not be read", ["Reading", "Where", "Why"], unread_rows(recording)),
        Section("Load this profile", code=_loading_code(recording)),
    ]
    return [_cut_short(section) if recording.hosts else section for section in sections if section.rows or section.code]


def _cut_short(section: Section) -> Section:
    """Each node has its own checks and gaps."""
    if (more := len(section.rows) - _MAX_JOB_ROWS) <= 0:
        return section
    return replace(section, rows=[*section.rows[:_MAX_JOB_ROWS], [f"and {more:,} more, in the profile"]])


def unread_rows(recording: Recording) -> list[list[str]]:
    """[readings, where, why], with the readings that share a reason and a place on one row."""
    where: dict[tuple[str, str], list[Device]] = {}
    for device in recording.devices:
        for gap in device.gaps.items():
            where.setdefault(gap, []).append(device)
    places = [(key, wording.gpu_list(devices), why) for (key, why), devices in where.items()]
    rows: dict[tuple[str, str], list[str]] = {}
    for key, place, why in [*places, *((key, "host", why) for key, why in recording.host.gaps.items())]:
        rows.setdefault((place, why), []).append(METRICS[key].label if key in METRICS else key)
    if recording.training and recording.training.gap:
        rows["training", recording.training.gap] = ["Step phases"]
    return [[", ".join(labels), place, why] for (place, why), labels in rows.items()]


def set_up_rows(recording: Recording) -> list[list[str]]:
    driver, host = recording.driver, recording.host
    rows = [
        ("Driver", driver.version),
        ("CUDA (driver)", driver.cuda_version),
        ("Chosen by", driver.visibility),
        *(("Note", note) for note in driver.notes),
        *((d.label, " · ".join(filter(None, (d.name, d.uuid, d.pci_bus_id)))) for d in recording.devices),
        ("Host", " · ".join(filter(None, (host.name, host.platform)))),
        *recording.software.items(),
        ("Git commit", recording.context.git_commit),
        ("Image", recording.context.image),
        ("Started", recording.started_at and recording.started_at.isoformat(" ", "seconds")),
        ("Interval", recording.interval_s and f"{recording.interval_s:g} s"),
        ("Samples", recording.context.samples_path),
    ]
    return [[name, value] for name, value in rows if value]


def _interconnect(recording: Recording) -> Section:
    if len(recording.devices) < 2:
        return Section("Interconnect")
    labels = [device.label for device in recording.devices]
    rows = [[label, *(link or _DASH for link in row)] for label, row in zip(labels, recording.topology, strict=False)]
    used = {"NV#" if cell.startswith("NV") else cell for row in rows for cell in row[1:]}
    legend = "\n".join(f"{name:<5}{meaning}" for name, meaning in LINK_NAMES.items() if name in used)
    return Section("Interconnect", ["", *labels], rows, legend or None)


def _events(recording: Recording) -> list[list[str]]:
    events = distinct_events(recording)
    rows = [
        [
            wording.duration(event.t_s),
            recording.label_of(event.subject) or "",
            event.detail + (f" (and {event.count - 1:,} more times)" if event.count > 1 else ""),
        ]
        for event in events[:_MAX_EVENT_ROWS]
    ]
    more = len(events) - len(rows)
    return rows + ([["", "", f"and {more} more, in the profile's events"]] if more else [])


def _loading_code(recording: Recording) -> str:
    context = recording.context
    if recording.log:
        source = recording.log.load_arguments
    elif context.orchestrator == "metaflow":
        source = repr(context.task)
    elif context.orchestrator == "airflow":
        source = repr(context.artifact) if context.artifact else 'ti.xcom_pull(task_ids=..., key="gpu_profile")'
    else:
        source = '"profile.json"'
    return f"import gpucal_flow as gc\n\nprofile = gc.load({source})\nprofile.findings, profile.to_records()"
