"""The AMD source: finds the task's GPUs in KFD, then polls each one's files."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpucal_flow.model.hardware import Device, Driver, Event, device_label
from gpucal_flow.model.metrics import GPU_METRICS, GPU_TALLIES
from gpucal_flow.model.reading import Inspection, Inventory, Message, Reading, Topology
from gpucal_flow.sources.amd import kfd
from gpucal_flow.sources.amd.card import SysfsCard
from gpucal_flow.sources.amd.smi import Described, ask_smi
from gpucal_flow.sources.base import Environment, Unreadable
from gpucal_flow.sources.node import system_root
from gpucal_flow.sources.process_tree import is_count, read_text
from gpucal_flow.sources.processes import Listed, Ownership

# These describe the whole card, and would be wrong for a partition of it.
_NOT_FOR_A_PARTITION = ("utilization_pct", "memory_activity_pct", "memory_used_mib")


class AmdSource:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._root = system_root()
        self._ownership = Ownership(environment.task_pids)
        self._all: list[kfd.KfdNode] = []
        self._cards: dict[kfd.KfdNode, SysfsCard] = {}
        self._lost: set[kfd.KfdNode] = set()
        self._is_first_read = True

    def open(self) -> Inventory:
        self._all = kfd.find_nodes(self._root)
        nodes, chosen_by = kfd.visible(self._all, os.environ)
        if self._environment.known:
            nodes = [node for node in self._all if node.uuid in self._environment.known]
        self._cards = {node: SysfsCard(node.card) for node in nodes}
        lacking = any(not (card.name() and card.memory_mib("total")) for card in self._cards.values())
        from_smi = self._smi() if lacking else {}
        devices = []
        for node, card in self._cards.items():
            extra = from_smi.get(node.address, Described(None, None))
            total_mib = None if node.is_partition else card.memory_mib("total") or extra.memory_mib
            devices.append(
                Device(
                    uuid=node.uuid,
                    name=card.name() or extra.name or (node.architecture and f"AMD {node.architecture}"),
                    vendor="amd",
                    index=node.index,
                    parent_uuid=node.card_uuid if node.is_partition else None,
                    pci_bus_id=node.address,
                    memory_total_mib=round(total_mib) if total_mib else None,
                    assigned=chosen_by is not None,
                )
            )
        version = read_text(self._root / "sys/module/amdgpu/version").strip() or None
        return Inventory(Driver("ready", version, gpu_count=len(self._all), visibility=chosen_by), devices)

    def read(self, slow: bool) -> Iterator[Message]:
        for node in self._cards:
            try:
                yield from self._environment.guard(
                    "sysfs", device_label(node.index), partial(self._read_one, node, slow)
                )
            except Unreadable as error:
                yield Reading(self._environment.clock(), node.uuid, {}, dict.fromkeys(GPU_METRICS, error.reason))
        if self._is_first_read:
            self._is_first_read = False
            yield Topology({a.uuid: {b.uuid: _link(a, b) for b in self._cards} for a in self._cards})
            for uuid in self._environment.known.keys() - {node.uuid for node in self._cards}:
                yield Event(self._environment.clock(), "device-lost", "the driver no longer lists it", uuid)

    def inspect(self, with_processes: bool) -> Iterator[Message]:
        for node, card in self._cards.items():
            with contextlib.suppress(Unreadable):
                if node not in self._lost:
                    condition = self._environment.guard("sysfs condition", device_label(node.index), card.condition)
                    up, down = self._links(node)
                    processes = self._ownership.processes(self._processes(node)) if with_processes else None
                    condition = replace(condition, links_up=up, links_down=down, processes=processes)
                    yield Inspection(self._environment.clock(), node.uuid, condition)

    def _smi(self) -> dict[str, Described]:
        try:
            return self._environment.guard("amd-smi", "", ask_smi)
        except Unreadable:
            return {}

    def _read_one(self, node: kfd.KfdNode, slow: bool) -> list[Message]:
        t_s, card = self._environment.clock(), self._cards[node]
        if not (self._root / f"sys/class/kfd/kfd/topology/nodes/{node.number}").exists():
            newly_lost, self._lost = node not in self._lost, self._lost | {node}
            return [Event(t_s, "device-lost", "the driver no longer lists it", node.uuid)] if newly_lost else []
        found = card.values(slow)
        unfit = _NOT_FOR_A_PARTITION if node.is_partition else ()
        reading = Reading(t_s, node.uuid, {k: v for k, v in found.items() if v is not None and k not in unfit}, {})
        for key in (GPU_METRICS | GPU_TALLIES) if self._is_first_read else found:
            if key not in reading.values:
                reading.gaps[key] = "sysfs has it for the whole card only" if key in unfit else "sysfs does not have it"
        if slow:
            share = self._ownership.task_memory_mib(self._processes(node))
            if isinstance(share, Unreadable):
                reading.gaps["task_memory_mib"] = share.reason
            else:
                reading.values["task_memory_mib"] = share
                reading.gaps.pop("task_memory_mib", None)
        return [reading]

    def _processes(self, node: kfd.KfdNode) -> Listed:
        """KFD gives the host's PIDs, and lists a process under every GPU, mostly with nothing on it."""
        files = self._root.glob(f"sys/class/kfd/kfd/proc/[0-9]*/vram_{node.gpu_id}")
        sizes = ((int(path.parent.name), read_text(path).strip()) for path in files)
        return [(pid, int(size) / 2**20) for pid, size in sizes if is_count(size) and int(size)]

    def _links(self, node: kfd.KfdNode) -> tuple[int | None, int | None]:
        """KFD lists only working links, so one is down if others in the hive have more."""
        if not node.hive or node.is_partition:
            return None, None
        most = max(len(peer.xgmi_peers) for peer in self._all if peer.hive == node.hive)
        return len(node.xgmi_peers), most - len(node.xgmi_peers)


def _link(a: kfd.KfdNode, b: kfd.KfdNode) -> str:
    return "X" if a == b else "XGMI" if b.number in a.xgmi_peers or a.number in b.xgmi_peers else "PCIE"
