"""Reads the figures in PyTorch's out-of-memory message, as CUDACachingAllocator.cpp has worded it since 1.x."""

import re

_SIZE = r"(\d{1,12}(?:\.\d+)?) (bytes|[KMG]iB)"
_MIB = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}
REQUEST = rf"Tried to allocate {_SIZE}"
_FIGURES = {
    "requested": REQUEST,
    "free": rf"{_SIZE} (?:is )?free",
    "total": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",  # 2.1 misspells it
    "allocated": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
    "unallocated": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "allowed": rf"{_SIZE} allowed;",  # only under set_per_process_memory_fraction
}
_RESERVED = rf"{_SIZE} reserved in total"  # before 2.1
_THIS_PROCESS, _A_PROCESS = rf"this process has {_SIZE}", rf"Process \d+ has {_SIZE} memory in use"


def figures_in(message: str) -> dict[str, float]:
    """In MiB, by the names of `RootError.figures_mib`. Those that it does not give are left out."""
    figures = {name: sizes[0] for name, pattern in _FIGURES.items() if (sizes := _sizes(pattern, message))}
    if (reserved := _sizes(_RESERVED, message)) and "allocated" in figures:
        figures["unallocated"] = max(reserved[0] - figures["allocated"], 0)
    processes = _sizes(_A_PROCESS, message)
    if _sizes(_THIS_PROCESS, message):
        figures["other_processes"] = sum(processes)
    elif "allocated" in figures:
        # In a container it does not know its own PID. Its own entry is the least that covers what it has reserved.
        reserved_mib = figures["allocated"] + figures.get("unallocated", 0)
        if own := min((size for size in processes if size >= reserved_mib), default=None):
            figures["other_processes"] = sum(processes) - own
    return {name: round(mib, 2) for name, mib in figures.items()}


def _sizes(pattern: str, message: str) -> list[float]:
    found = ([*filter(None, match.groups())] for match in re.finditer(pattern, message))
    return [float(number) * _MIB[unit] for number, unit in found]
