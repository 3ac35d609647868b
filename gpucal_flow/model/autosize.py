"""What `autosize=True` did to a task's request. Field names are the stored keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Autosize:
    """The request in force is the Context's `requested_cpus` and `requested_memory_mib`."""

    outcome: str
    """"resized", or why the written request stands: a key of `OUTCOMES` in sizing/advice/resize.py."""
    written_cpus: float | None = None
    written_memory_mib: float | None = None
    runs: int = 0
    """The good runs that it rests on."""
    not_counted: str | None = None
    """Why the last run is not among too few good ones: a key of `NOT_COUNTED` in sizing/advice/resize.py."""
