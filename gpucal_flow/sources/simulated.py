"""Made-up GPUs, for the demo and for long runs on a fake clock. Chosen only by GPUCAL_SIMULATE."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpucal_flow.record.metrics import THROTTLE_REASONS
from gpucal_flow.record.model import Device, Driver, Event
from gpucal_flow.record.reading import Inventory, Message, Reading, Topology

# An H100 80GB as nvidia-smi reports one.
_TOTAL_MIB, _RESERVED_MIB, _IDLE_W, _LIMIT_W, _BOOST_MHZ = 81559, 480, 70, 700, 1980
_WARM_UP_S = 2.0
_COOLING_S = 12.0


def _training(gpu: int, t_s: float) -> float:
    """Steady work, with a pause for a checkpoint every 20 s."""
    return 0.0 if t_s < _WARM_UP_S else 0.15 if t_s % 20 > 18.5 else 0.95 - 0.012 * gpu


@dataclass(frozen=True)
class Scenario:
    load: Callable[[int, float], float] = _training
    """How busy a GPU is at a time, from 0 to 1."""
    gpus: int = 4
    memory_share: float = 0.62
    lost_at_s: float = math.inf
    """When the last GPU falls off the bus."""


SCENARIOS = {
    "healthy": Scenario(),
    "healthy-node": Scenario(gpus=8),
    "idle": Scenario(lambda gpu, t_s: 0.0, gpus=1),
    "input-bound": Scenario(lambda gpu, t_s: 0.9 if t_s % 5 > 3 else 0.02, memory_share=0.24),
    "unused-gpu": Scenario(lambda gpu, t_s: 0.0 if gpu == 3 else _training(gpu, t_s)),
    "memory-near-limit": Scenario(gpus=2, memory_share=0.98),
    "lost-gpu": Scenario(lost_at_s=10.0),
}


class SimulatedSource:
    def __init__(self, scenario: str, clock: Callable[[], float]) -> None:
        self._name = scenario
        self._scenario = SCENARIOS[scenario]
        self._clock = clock
        self._noise = random.Random(0)
        self._uuids = [f"GPU-simulated-{index}" for index in range(self._scenario.gpus)]
        self._has_worked = [False] * len(self._uuids)
        self._temperature_c = [31.0 + index for index in range(len(self._uuids))]
        self._energy_j = [0.0] * len(self._uuids)
        self._previous_s: float | None = None

    def open(self) -> Inventory:
        devices = [
            Device(
                uuid=uuid,
                name="Simulated H100 80GB",
                vendor="nvidia",
                index=index,
                pci_bus_id=f"00000000:{index + 16:02X}:00.0",
                compute_capability="9.0",
                memory_total_mib=_TOTAL_MIB,
                memory_reserved_mib=_RESERVED_MIB,
                assigned=True,
            )
            for index, uuid in enumerate(self._uuids)
        ]
        note = f"The GPU readings come from the simulated scenario '{self._name}'."
        return Inventory(Driver("ready", "580.0", "13.0", gpu_count=len(devices), notes=[note]), devices)

    def read(self, slow: bool) -> Iterator[Message]:
        t_s = self._clock()
        if self._previous_s is None:
            yield Topology({a: {b: "X" if a == b else "NV18" for b in self._uuids} for a in self._uuids})
        previous_s, self._previous_s = self._previous_s or 0.0, t_s
        for gpu, uuid in enumerate(self._uuids):
            values = self._values(gpu, t_s, t_s - previous_s, slow)
            if uuid != self._uuids[-1] or t_s < self._scenario.lost_at_s:
                yield Reading(t_s, uuid, values, {"fan_pct": "not supported"} if slow else {})
                continue
            yield Reading(t_s, uuid, {}, dict.fromkeys(values, "the GPU has fallen off the bus"))
            if previous_s < self._scenario.lost_at_s:
                yield Event(t_s, "xid", "Xid 79", uuid, code=79)
                yield Event(t_s, "device-lost", "the GPU has fallen off the bus", uuid)

    def _values(self, gpu: int, t_s: float, span_s: float, slow: bool) -> dict[str, float | Sequence[float]]:
        load = min(self._scenario.load(gpu, t_s) * self._noise.uniform(0.96, 1.04), 1.0)
        self._has_worked[gpu] |= load > 0
        share = self._scenario.memory_share * (1 - 0.01 * gpu) * (1 - math.exp(-t_s / 1.5))
        memory_mib = round((_TOTAL_MIB - _RESERVED_MIB) * share) if self._has_worked[gpu] else 0
        power_w = _IDLE_W + (_LIMIT_W - _IDLE_W) * load**2
        settled_c = 31 + gpu + 38 * load
        self._temperature_c[gpu] += (settled_c - self._temperature_c[gpu]) * min(span_s / _COOLING_S, 1)
        self._energy_j[gpu] += power_w * span_s
        values: dict[str, float | Sequence[float]] = {
            "utilization_pct": (100 * load, 94 * load, min(103 * load, 100)),
            "memory_used_mib": memory_mib,
            "memory_activity_pct": 48 * load,
            "power_w": power_w,
            "temperature_c": round(self._temperature_c[gpu]),
            "sm_clock_mhz": _BOOST_MHZ - 150 * load**4 if self._has_worked[gpu] else 345,
            "throttle_reasons": THROTTLE_REASONS["power_cap"] if load > 0.97 else 0,
            "sm_activity_pct": 86 * load,
            "sm_occupancy_pct": 31 * load,
            "tensor_activity_pct": 52 * load,
            "dram_activity_pct": 41 * load,
            "pcie_rx_mib_s": 1900 * load,
            "pcie_tx_mib_s": 140 * load,
            "nvlink_rx_mib_s": 21000 * load,
            "nvlink_tx_mib_s": 21000 * load,
        }
        if slow:
            values.update(energy_j=self._energy_j[gpu], task_memory_mib=memory_mib, power_limit_w=_LIMIT_W)
            values.update(memory_clock_mhz=2619, ecc_corrected=0, ecc_uncorrected=0, xid_events=1)
        return values
