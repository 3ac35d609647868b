"""What filled a GPU that ran out of memory, from the figures in PyTorch's error."""

from gpucal_flow.model.recording import Recording
from gpucal_flow.report.view import Bar, Share
from gpucal_flow.util.wording import memory_size

_PARTS = {"allocated": "tensors", "unallocated": "reserved but unused", "other_processes": "other processes"}


def memory_bar(recording: Recording) -> Bar | None:
    figures = recording.root_error.figures_mib if recording.root_error else {}
    if not figures.keys() >= {"requested", "total", "free", "allocated"} or figures["total"] <= 0:
        return None
    parts_mib = {label: figures.get(key, 0) for key, label in _PARTS.items()}
    parts_mib["the rest"] = max(figures["total"] - figures["free"] - sum(parts_mib.values()), 0)
    parts_mib["free"] = figures["free"]
    parts = [Share(label, round(mib / figures["total"], 4), memory_size(mib)) for label, mib in parts_mib.items()]
    return Bar(f"The GPU's memory when it was asked for {memory_size(figures['requested'])} more", parts)
