"""A Recording as flat rows, ready for pandas."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from gpucal_flow.model.reading import HOST
from gpucal_flow.model.recording import Measured, Recording
from gpucal_flow.model.training import PHASES, Steps, Training

_CONTEXT_COLUMNS = ("orchestrator", "task", "attempt", "user", "project")
_STEP_COLUMNS = ("mean_s", "p50_s", "p90_s", "longest_s", "samples_per_s", "clock")


def reading_records(recording: Recording) -> list[dict[str, Any]]:
    """A row for each time bucket of each GPU and of each host."""
    subjects: list[tuple[str, str, str | None, Measured]] = [(d.uuid, d.label, d.host, d) for d in recording.devices]
    subjects += [(HOST, HOST, host.name, host) for host in recording.hosts or [recording.host]]
    records = []
    for subject, label, host, measured in subjects:
        who = {"subject": subject, "label": label, **_identity(recording, host)}
        rows: dict[float, dict[str, Any]] = {}
        for key, series in measured.series.items():
            for i, (low, mean, high) in enumerate(zip(series.min, series.mean, series.max, strict=True)):
                row = rows.setdefault(round(i * series.step_s, 3), {})
                row.update({key: mean, f"{key}_min": low, f"{key}_max": high})
        for t_s, row in sorted(rows.items()):
            time = recording.started_at and recording.started_at + timedelta(seconds=t_s)
            records.append({"timestamp": time, "elapsed_s": t_s, **who, **row})
    return records


def step_records(recording: Recording) -> list[dict[str, Any]]:
    """A row for each process that made steps, or one for the job where a smaller copy dropped its ranks."""
    training = recording.training or Training()
    processes: Sequence[Steps] = training.ranks or [training]
    of_gpu = {device.uuid: device.host for device in recording.devices}
    of_rank = {rank: host.name for host in recording.hosts if host.member for rank in host.member.ranks}
    return [
        {
            **_identity(recording, of_rank.get(getattr(steps, "rank", -1)) or of_gpu.get(getattr(steps, "gpu", ""))),
            "rank": getattr(steps, "rank", None),
            "gpu": getattr(steps, "gpu", None),
            "steps": steps.count,
            **{name: getattr(steps, name, None) for name in _STEP_COLUMNS},
            **{f"{phase}_s": steps.phases_s.get(phase) for phase in PHASES},
        }
        for steps in processes
        if steps.count
    ]


def _identity(recording: Recording, host: str | None) -> dict[str, Any]:
    context = {name: getattr(recording.context, name) for name in _CONTEXT_COLUMNS}
    return {"simulated": recording.simulated, **context, "host": host or recording.host.name}
