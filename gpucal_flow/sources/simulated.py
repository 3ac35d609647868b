"""Made-up GPUs, for the demo and for long runs on a fake clock. Chosen only by GPUCAL_SIMULATE."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpucal_flow.model.conditions import GpuCondition
from gpucal_flow.model.hardware import Device, Driver, Event
from gpucal_flow.model.metrics import THROTTLE_REASONS
from gpucal_flow.model.reading import Inspection, Inventory, Message, Reading, Topology

# An H100 80GB as nvidia-smi reports one.
_TOTAL_MIB, _RESERVED_MIB, _IDLE_W, _LIMIT_W, _BOOST_MHZ, _LIMIT_C = 81559, 480, 70, 700, 1980, 87
_SLICE_MIB = 20096
# While NCCL waits for a peer.
_SPIN_W, _SPIN_SMS_PCT = 120, 12
_WARM_UP_S = 2.0
_HEATING_S = 12.0
_HEATING_IN_A_CHECK_S = 0.7  # far faster than a real card, so that a short burn shows the whole story


def _training(gpu: int, t_s: float) -> float:
    """Steady work, with a pause for a checkpoint every 20 s."""
    return 0.0 if t_s < _WARM_UP_S else 0.15 if t_s % 20 > 18.5 else 0.95 - 0.012 * gpu


def _slow_input(gpu: int, t_s: float) -> float:
    """The timetable of examples/demo_flow.py: it loads for 8 s, and then tokenises for 3 s of every 5.

    A reading stands for the second before it, so this is the load in the middle of that.
    """
    return 0.95 if (looped_s := t_s - 0.5 - 8) >= 0 and looped_s % 5 >= 3 else 0.0


def _rank_0_is_away(t_s: float) -> bool:
    """It loads each shard of the data alone, which takes as long as training on it."""
    return _WARM_UP_S <= t_s % 40 < _WARM_UP_S + 20


@dataclass(frozen=True)
class Scenario:
    """A fault that concerns one GPU is given to the last."""

    load: Callable[[int, float], float] = _training
    """How busy a GPU is at a time, from 0 to 1."""
    waits: Callable[[int, float], bool] = lambda gpu, t_s: False
    """Whether a GPU spins in a collective at a time, whatever its load."""
    gpus: int = 4
    memory_share: float = 0.62
    lost_at_s: float = math.inf
    idle_c: float = 31
    extra_heat_c: float = 0
    power_limit_w: float = _LIMIT_W
    mig: bool = False
    probe_fault: str | None = None

    def heat_c(self, gpu: int, load: float) -> float:
        """The temperature that a GPU would settle at if nothing slowed it."""
        extra_c = self.extra_heat_c if gpu == self.gpus - 1 else 0
        return self.idle_c + gpu + (38 * self.power_limit_w / _LIMIT_W + extra_c) * load

    def speed(self, gpu: int) -> float:
        """Its share of a healthy card's, under full load."""
        too_hot = self.heat_c(gpu, 1) > _LIMIT_C
        return (0.8 if too_hot else 1) * math.sqrt(self.power_limit_w / _LIMIT_W) * (2 / 7 if self.mig else 1)


SCENARIOS = {
    "healthy": Scenario(),
    "healthy-node": Scenario(gpus=8),
    "idle": Scenario(lambda gpu, t_s: 0.0, gpus=1),
    "input-bound": Scenario(lambda gpu, t_s: 0.9 if t_s % 5 > 3 else 0.02, memory_share=0.24),
    "slow-input": Scenario(_slow_input),
    "unused-gpu": Scenario(lambda gpu, t_s: 0.0 if gpu == 3 else _training(gpu, t_s)),
    "waiting-ranks": Scenario(
        lambda gpu, t_s: 0.0 if t_s < _WARM_UP_S or _rank_0_is_away(t_s) else 0.97,
        lambda gpu, t_s: gpu > 0 and _rank_0_is_away(t_s),
        gpus=8,
    ),
    "memory-near-limit": Scenario(gpus=2, memory_share=0.98),
    "lost-gpu": Scenario(lost_at_s=10.0),
    "poor-cooling": Scenario(extra_heat_c=35),
    "hot-room": Scenario(idle_c=54),
    "power-capped": Scenario(power_limit_w=350),
    "mig": Scenario(gpus=2, mig=True),
    "wrong-results": Scenario(probe_fault="wrong-results"),
    "hung-probe": Scenario(probe_fault="hung"),
}


class SimulatedSource:
    def __init__(self, scenario: str, clock: Callable[[], float], is_burning: Callable[[], bool] | None = None) -> None:
        """With `is_burning`, this is a check: the GPUs are idle except while it says so."""
        self._name = scenario
        self._scenario = SCENARIOS[scenario]
        self._clock = clock
        self._is_burning = is_burning
        self._noise = random.Random(0)
        kind = "MIG" if self._scenario.mig else "GPU"
        self._uuids = [f"{kind}-simulated-{index}" for index in range(self._scenario.gpus)]
        self._usable_mib = _SLICE_MIB if self._scenario.mig else _TOTAL_MIB - _RESERVED_MIB
        self._has_worked = [False] * len(self._uuids)
        self._temperature_c = [self._scenario.heat_c(index, 0) for index in range(len(self._uuids))]
        self._energy_j = [0.0] * len(self._uuids)
        self._previous_s: float | None = None

    def open(self) -> Inventory:
        mig = self._scenario.mig
        devices = [
            Device(
                uuid=uuid,
                name="Simulated H100 80GB" + (" MIG 2g.20gb" if mig else ""),
                vendor="nvidia",
                index=0 if mig else index,
                mig_index=index if mig else None,
                parent_uuid="GPU-simulated-0" if mig else None,
                pci_bus_id=f"00000000:{16 + (0 if mig else index):02X}:00.0",
                compute_capability="9.0",
                memory_total_mib=_SLICE_MIB if mig else _TOTAL_MIB,
                memory_reserved_mib=0 if mig else _RESERVED_MIB,
                assigned=True,
            )
            for index, uuid in enumerate(self._uuids)
        ]
        note = f"The GPU readings come from the simulated scenario '{self._name}'."
        return Inventory(Driver("ready", "580.0", "13.0", gpu_count=len(devices), notes=[note]), devices)

    def read(self, slow: bool) -> Iterator[Message]:
        t_s = self._clock()
        if self._previous_s is None and not self._scenario.mig:
            yield Topology({a: {b: "X" if a == b else "NV18" for b in self._uuids} for a in self._uuids})
        previous_s, self._previous_s = self._previous_s or 0.0, t_s
        for gpu, uuid in enumerate(self._uuids):
            values = self._values(gpu, t_s, t_s - previous_s, slow)
            if uuid == self._uuids[-1] and t_s >= self._scenario.lost_at_s:
                yield Reading(t_s, uuid, {}, dict.fromkeys(values, "the GPU has fallen off the bus"))
                if previous_s < self._scenario.lost_at_s:
                    yield Event(t_s, "xid", "Xid 79", uuid, code=79)
                    yield Event(t_s, "device-lost", "the GPU has fallen off the bus", uuid)
                continue
            gaps = {"fan_pct": "not supported"} if slow else {}
            for key in ("utilization_pct", "memory_activity_pct") if self._scenario.mig else ():
                del values[key]
                gaps[key] = "the driver does not report it for a MIG slice"
            yield Reading(t_s, uuid, values, gaps)

    def inspect(self, with_processes: bool) -> list[Message]:
        condition = GpuCondition(
            remapped_rows=0,
            remap_failed=False,
            repair_pending=False,
            recovery_action="none",
            temperature_limit_c=_LIMIT_C,
            default_power_limit_w=_LIMIT_W,
            pcie_width=16,
            pcie_generation=5,
            pcie_replays=0,
            links_up=None if self._scenario.mig else 18,
            links_down=None if self._scenario.mig else 0,
            fabric="ready",
            processes=[] if with_processes else None,
        )
        return [Inspection(self._clock(), uuid, condition) for uuid in self._uuids]

    def _values(self, gpu: int, t_s: float, span_s: float, slow: bool) -> dict[str, float | Sequence[float]]:
        scenario = self._scenario
        wanted = 1.04 * self._is_burning() if self._is_burning else scenario.load(gpu, t_s)
        spinning = [] if self._is_burning else [rank for rank in range(scenario.gpus) if scenario.waits(rank, t_s)]
        spins = gpu in spinning
        load = 0.0 if spins else min(wanted * self._noise.uniform(0.97, 1.04), 1.0)
        self._has_worked[gpu] = load > 0 or bool(spinning) or (self._has_worked[gpu] and not self._is_burning)
        share = scenario.memory_share * (1 - 0.01 * gpu) * (1 - math.exp(-t_s / 1.5))
        memory_mib = round(self._usable_mib * share) if self._has_worked[gpu] else 0

        pace = min(span_s / (_HEATING_IN_A_CHECK_S if self._is_burning else _HEATING_S), 1)
        warmer_c = self._temperature_c[gpu] + (scenario.heat_c(gpu, load) - self._temperature_c[gpu]) * pace
        self._temperature_c[gpu], too_hot = min(warmer_c, _LIMIT_C), warmer_c > _LIMIT_C
        free_w = _IDLE_W + (_LIMIT_W - _IDLE_W) * load**2 * (0.75 if too_hot else 1)
        free_w = _SPIN_W * self._noise.uniform(0.99, 1.01) if spins else free_w
        power_w = min(free_w, scenario.power_limit_w)
        self._energy_j[gpu] += power_w * span_s
        clock_mhz = (_BOOST_MHZ - 150 * load**4) * (0.8 if too_hot else math.sqrt(power_w / free_w))
        reason = "software_thermal" if too_hot else "power_cap" if free_w > 0.95 * scenario.power_limit_w else ""

        values: dict[str, float | Sequence[float]] = {
            "utilization_pct": (100 * load, 94 * load, min(103 * load, 100)),
            "memory_used_mib": memory_mib,
            "memory_activity_pct": 48 * load,
            "power_w": power_w,
            "temperature_c": round(self._temperature_c[gpu]),
            "sm_clock_mhz": clock_mhz if self._has_worked[gpu] else 345,
            "throttle_reasons": THROTTLE_REASONS.get(reason, 0),
            "sm_activity_pct": 86 * load,
            "sm_occupancy_pct": 31 * load,
            "tensor_activity_pct": 52 * load,
            "dram_activity_pct": 41 * load,
            "pcie_rx_mib_s": 1900 * load,
            "pcie_tx_mib_s": 140 * load,
            "nvlink_rx_mib_s": 21000 * load,
            "nvlink_tx_mib_s": 21000 * load,
        }
        if spins:
            values.update(utilization_pct=100, sm_activity_pct=_SPIN_SMS_PCT)
        if slow:
            values.update(energy_j=self._energy_j[gpu], task_memory_mib=memory_mib, memory_clock_mhz=2619)
            values.update(power_limit_w=scenario.power_limit_w, ecc_corrected=0, ecc_uncorrected=0, xid_events=1)
        return values
