"""Finds the task's GPUs among those that NVML lists, and says what each one is."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from gpucal_flow.model.hardware import Device, Event, device_label
from gpucal_flow.model.metrics import GPU_METRICS
from gpucal_flow.sources import visibility
from gpucal_flow.sources.base import Environment, Unreadable
from gpucal_flow.sources.nvml.calls import MIB, Calls, text
from gpucal_flow.sources.visibility import VisibleDevice

_MAX_MIG_SLICES = 64


@dataclass(frozen=True)
class Found:
    device: Device
    handle: Any
    card: Any
    """The whole card's handle: power, temperature and clocks belong to it, not to a MIG slice."""
    gpu_instance: int | None = None
    separates_reserve: bool = True
    """False for a driver that has only the old memory call, which counts its own reserve as used."""
    absent_links: set[int] = field(default_factory=set)
    """NVLinks that it turned out not to have, which are not asked about again."""
    model_links: set[int] = field(default_factory=set)
    """NVLinks that were seen up on any card of its model. Those cards share the set."""


@dataclass
class Discovery:
    gpu_count: int
    found: list[Found] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def discover(environment: Environment) -> Discovery:
    return _Search(environment).run()


class _Search:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._result = Discovery(Calls(environment.guard).make("count", pynvml.nvmlDeviceGetCount))
        self._by_uuid: dict[str, Found] = {}
        self._broken: dict[str, Unreadable] = {}
        self._model_links: dict[str, set[int]] = {}

    def run(self) -> Discovery:
        gpus = [gpu for index in range(self._result.gpu_count) if (gpu := self._candidate(index))]
        value = os.environ.get(visibility.VARIABLE)
        assigned = value is not None
        if value and not self._environment.known and self._order_is_in_doubt(value, gpus):
            from gpucal_flow.sources.cuda_order import cuda_order

            if order := Calls(self._environment.guard).attempt("CUDA order", cuda_order):
                gpus = [gpu for uuid in order for gpu in gpus if gpu.uuid == uuid]
            else:
                assigned = False
                self._result.notes.append(
                    "This node mixes GPU models and CUDA did not say how it numbers them, so the GPUs shown "
                    "may not be the task's. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name GPUs by UUID."
                )
        for uuid in self._environment.known or visibility.visible_uuids(value, gpus):
            if uuid in self._by_uuid:
                self._result.found.append(self._described(self._by_uuid[uuid], assigned))
            else:
                self._report_missing(uuid)
        return self._result

    def _candidate(self, index: int) -> VisibleDevice | None:
        label = device_label(index)
        calls = Calls(self._environment.guard, label)
        try:
            handle = calls.make("handle", lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
            uuid = calls.make("UUID", lambda: text(pynvml.nvmlDeviceGetUUID(handle)))
        except Unreadable as error:
            if error.problem == "unsupported":  # denied by a device cgroup, so CUDA does not number it either
                return None
            self._broken[label] = error
            return VisibleDevice(label)
        card = Found(Device(uuid=uuid, vendor="nvidia", index=index), handle, handle)
        self._by_uuid[uuid] = card
        if not calls.attempt("MIG mode", lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]):
            return VisibleDevice(uuid)
        count = calls.attempt("MIG count", lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)) or 0
        slices = tuple(one for i in range(min(count, _MAX_MIG_SLICES)) if (one := self._slice(card, i)))
        if not slices:
            self._result.notes.append(f"{label} is in MIG mode and has no slice that this task may use.")
        return VisibleDevice(uuid, slices=slices)

    def _slice(self, card: Found, index: int) -> VisibleDevice | None:
        device = replace(card.device, mig_index=index, parent_uuid=card.device.uuid)
        calls = Calls(self._environment.guard, device.label)
        try:
            handle = calls.make("handle", lambda: pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card.handle, index))
            uuid = calls.make("UUID", lambda: text(pynvml.nvmlDeviceGetUUID(handle)))
        except Unreadable:
            return None
        instance = calls.attempt("GPU instance", lambda: pynvml.nvmlDeviceGetGpuInstanceId(handle))
        compute = calls.attempt("compute instance", lambda: pynvml.nvmlDeviceGetComputeInstanceId(handle))
        self._by_uuid[uuid] = Found(replace(device, uuid=uuid), handle, card.handle, instance)
        return VisibleDevice(uuid, aliases=(f"MIG-{card.device.uuid}/{instance}/{compute}",))

    def _order_is_in_doubt(self, value: str, gpus: list[VisibleDevice]) -> bool:
        """NVML numbers GPUs by PCI address; CUDA puts the fastest first, unless told otherwise."""
        if not visibility.is_by_index(value) or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return False
        return len({self._name(self._by_uuid[g.uuid]) for g in gpus if g.uuid in self._by_uuid} - {None}) > 1

    def _name(self, found: Found) -> str | None:
        calls = Calls(self._environment.guard, found.device.label)
        return calls.attempt("name", lambda: text(pynvml.nvmlDeviceGetName(found.handle)))

    def _described(self, found: Found, assigned: bool) -> Found:
        calls = Calls(self._environment.guard, found.device.label)
        try:
            memory = calls.make("memory", lambda: pynvml.nvmlDeviceGetMemoryInfo(found.handle, pynvml.nvmlMemory_v2))
            reserved_mib = _plausible_mib(memory.reserved)
        except Unreadable as error:  # a passing fault must not change what "used" means for the rest of the run
            found, reserved_mib = replace(found, separates_reserve=error.problem != "unsupported"), None
            memory = calls.attempt("memory (old)", lambda: pynvml.nvmlDeviceGetMemoryInfo(found.handle))
        capability = calls.attempt("capability", lambda: pynvml.nvmlDeviceGetCudaComputeCapability(found.card))
        device = replace(
            found.device,
            name=self._name(found),
            pci_bus_id=calls.attempt("PCI address", lambda: text(pynvml.nvmlDeviceGetPciInfo(found.card).busId)),
            compute_capability=capability and "{}.{}".format(*capability),
            memory_total_mib=None if memory is None else _plausible_mib(memory.total) or None,
            memory_reserved_mib=reserved_mib,
            assigned=assigned,
        )
        return replace(
            found, device=device, model_links=self._model_links.setdefault(device.name or device.uuid, set())
        )

    def _report_missing(self, key: str) -> None:
        """`key` is a known GPU's UUID, or the label of one that would not even give its UUID."""
        label = self._environment.known.get(key, key)
        error = self._broken.get(label, Unreadable("the driver no longer lists it", "lost"))
        kind = "device-lost" if error.problem == "lost" else "device-unreadable"
        known = key in self._environment.known
        detail = error.reason if known else f"{label}: {error.reason}"
        self._result.events.append(Event(self._environment.clock(), kind, detail, key if known else None))


def _plausible_mib(size_bytes: int) -> int | None:
    return round(size_bytes / MIB) if size_bytes / MIB <= GPU_METRICS["memory_used_mib"].highest else None
