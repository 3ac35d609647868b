"""Chooses the vendor by the devices that are found, not by the tools that are installed."""

from collections.abc import Iterable
from importlib import import_module
from typing import NamedTuple

from gpucal_flow.model.hardware import Driver
from gpucal_flow.model.reading import Inventory, Message
from gpucal_flow.sources.base import Environment, Source
from gpucal_flow.sources.node import system_root
from gpucal_flow.util.errors import describe


class Vendor(NamedTuple):
    source: str
    """Its Source, as "module:class". It is made with an Environment, and imported only when it is tried."""
    kernel_path: str
    """What exists, under the root, while its kernel driver is loaded."""
    binding: str
    """The distribution that its Source needs."""


# In order of preference. The first is always tried, since a container or WSL may hide its path.
VENDORS = [
    Vendor("gpucal_flow.sources.nvml.source:NvmlSource", "proc/driver/nvidia", "nvidia-ml-py"),
    Vendor("gpucal_flow.sources.amd.source:AmdSource", "sys/class/kfd", "gpucal-flow"),
]


class AnyVendor:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._sources: dict[Vendor, Source] = {}
        self._chosen = VENDORS[0]

    def open(self) -> Inventory:
        self._chosen, *others = VENDORS
        inventory = self._open(self._chosen)
        # A desktop's built-in graphics must not stand in for an NVIDIA driver that is slow to start.
        if inventory.driver.state != "ready" and not _is_loaded(self._chosen):
            for vendor in filter(_is_loaded, others):
                if (found := self._open(vendor)).driver.gpu_count or found.driver.state == "error":
                    self._chosen = vendor
                    return found
        return inventory

    def read(self, slow: bool) -> Iterable[Message]:
        return source.read(slow) if (source := self._sources.get(self._chosen)) else ()

    def inspect(self, with_processes: bool) -> Iterable[Message]:
        return source.inspect(with_processes) if (source := self._sources.get(self._chosen)) else ()

    def _open(self, vendor: Vendor) -> Inventory:
        if vendor not in self._sources:
            module, _, name = vendor.source.partition(":")
            try:
                self._sources[vendor] = getattr(import_module(module), name)(self._environment)
            except ImportError as error:
                detail = f"{vendor.binding} could not be imported ({describe(error)})"
                return Inventory(Driver("error", problem="no-binding", detail=detail))
        return self._sources[vendor].open()


def _is_loaded(vendor: Vendor) -> bool:
    return (system_root() / vendor.kernel_path).exists()
