"""Figures and lists as people say them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gpucal_flow.util.grouping import consecutive_runs

if TYPE_CHECKING:  # the model's own errors are worded here
    from gpucal_flow.model.recording import Context, Device

# As spreadsheets put them into numbers and times.
_SPACES = "\t\u00a0\u2009\u202f\u3000"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 120:
        return f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def brief(seconds: float) -> str:
    """A short duration, such as a step's or a phase's."""
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 10 else duration(seconds)
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1 if seconds >= 0.001 else 2}f} ms"


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def dollars(usd: float) -> str:
    return f"${usd:,.0f}" if usd >= 10 else f"${usd:.2f}" if usd >= 0.005 or not usd else "under $0.01"


def gib(mib: float) -> str:
    """The GiB as a number alone, so that two can share a unit."""
    return f"{mib / 1024:.1f}"


def memory_size(mib: float) -> str:
    return f"{gib(mib)} GiB" if mib >= 1024 else f"{mib:,.0f} MiB"


def energy(joules: float) -> str:
    watt_hours = joules / 3600
    if watt_hours >= 1000:
        return f"{watt_hours / 1000:,.1f} kWh"
    return f"{watt_hours:.1f} Wh" if watt_hours >= 0.1 else f"{joules:,.0f} J"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def gpu_list(devices: Sequence["Device"]) -> str:
    """The GPUs as text, such as "GPU 3" or "GPUs 0-2, 7"."""
    if len(hosts := list(dict.fromkeys(str(device.host) for device in devices))) > 1:
        return f"{counted(len(devices), 'GPU')} on {some_of(hosts)}"
    indices = [d.index for d in devices if d.index is not None and d.mig_index is None]
    if len(devices) == 1 or len(indices) < len(devices):
        return ", ".join(device.label for device in devices)
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in consecutive_runs(indices))
    return f"{devices[0].host} GPUs {spans}" if devices and devices[0].host else f"GPUs {spans}"


def unit_of_work(context: "Context", otherwise: str = "job") -> str:
    return {"metaflow": "step", "airflow": "task"}.get(context.orchestrator or "", otherwise)


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """A text for each run of consecutive numbers, such as "0-7" or "9, 10"."""
    return [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in consecutive_runs(numbers)]


def some_of(names: Sequence[str], most: int = 3) -> str:
    """The names as text, such as "a, b, c and 5 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c in _SPACES else "\N{REPLACEMENT CHARACTER}" for c in text)


def clipped(text: str, max_chars: int) -> str:
    """The text without its middle: a message names the file at its start, and the fix at its end."""
    return text if len(text) <= max_chars else f"{text[: max_chars // 2 - 2]}...{text[-(max_chars // 2 - 1) :]}"
