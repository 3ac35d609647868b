"""What a caller asks of the GPUs. It is stored with the Recording, so that rules stay pure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Criteria:
    min_gpus: int | None = None
    min_free_memory_gib: float | None = None
    max_temperature_c: float | None = None
    gpu_name: str | None = None
    min_driver_version: str | None = None
    min_compute_capability: str | None = None
