"""A GPU's condition: repairs, limits and links. Dozens of calls, so a profiled run makes them seldom."""

import ctypes
from functools import partial
from typing import Any

import pynvml

from gpucal_flow.record.conditions import GpuCondition, Process
from gpucal_flow.sources.nvml.calls import Calls
from gpucal_flow.sources.nvml.discovery import Found
from gpucal_flow.sources.nvml.topology import link_states

_RECOVERY_FIELD = 230
_RECOVERY_ACTIONS = {
    0: "none",
    1: "reset the GPU",
    2: "reboot the node",
    3: "drain peer-to-peer work",
    4: "drain and reset the GPU",
    5: "recover its IMEX domain",
    6: "reset its bus",
    7: "reboot the system",
}
_FABRIC_STATES = {1: "not started", 2: "starting", 3: "ready"}
_MAX_OPERATING_THRESHOLD, _SLOWDOWN_THRESHOLD = 3, 1
_VGPU_GUEST = 2
_NOT_AVAILABLE = 0xFFFFFFFF  # what a call that does not fail leaves in a field that it cannot fill
# No card's limit is this low.
_LOWEST_REAL_LIMIT_C = 65


class _OldFabricInfo(ctypes.Structure):
    """Our own, because nvidia-ml-py 12.535 gives the first field the wrong length."""

    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def inspect_gpu(gpu: Found, calls: Calls, processes: list[Process] | None) -> GpuCondition:
    def ask(call: str, function: str, *arguments: Any) -> Any:
        answer = calls.attempt(call, lambda: getattr(pynvml, f"nvmlDevice{function}")(gpu.card, *arguments))
        return None if _NOT_AVAILABLE in (answer if isinstance(answer, tuple) else (answer,)) else answer

    rows = ask("remapped rows", "GetRemappedRows")
    pages = [None] if rows else [ask("retired pages", "GetRetiredPages", cause) for cause in (0, 1)]
    pending = rows[2] if rows else ask("pending pages", "GetRetiredPagesPendingStatus")
    default_mw = ask("default power limit", "GetPowerManagementDefaultLimit")
    mode = ask("virtualisation", "GetVirtualizationMode")
    links = list(link_states(gpu, calls).values()) if gpu.device.mig_index is None else []
    return GpuCondition(
        remapped_rows=rows[1] if rows else None,
        remap_failed=bool(rows[3]) if rows else None,
        retired_pages=None if None in pages else sum(len(listed or ()) for listed in pages),
        repair_pending=None if pending is None else bool(pending),
        recovery_action=calls.attempt("recovery action", partial(_recovery_action, gpu)),
        temperature_limit_c=_temperature_limit_c(ask),
        default_power_limit_w=default_mw / 1000 if default_mw else None,
        pcie_width=ask("PCIe width", "GetCurrPcieLinkWidth") or None,
        pcie_generation=ask("PCIe generation", "GetCurrPcieLinkGeneration") or None,
        pcie_replays=ask("PCIe replays", "GetPcieReplayCounter"),
        links_up=links.count(True) if links else None,
        links_down=links.count(False) if links else None,
        fabric=calls.attempt("fabric", lambda: _fabric(gpu, pynvml.c_nvmlGpuFabricInfo_v2_t(), "GetGpuFabricInfoV"))
        or calls.attempt("fabric (old)", lambda: _fabric(gpu, _OldFabricInfo(), "GetGpuFabricInfo")),
        virtual=None if mode is None else mode == _VGPU_GUEST,
        processes=processes,
    )


def _recovery_action(gpu: Found) -> str | None:
    (answer,) = pynvml.nvmlDeviceGetFieldValues(gpu.card, [_RECOVERY_FIELD])
    code = answer.value.uiVal
    return None if answer.nvmlReturn else _RECOVERY_ACTIONS.get(code, f"take recovery action {code}")


def _fabric(gpu: Found, info: Any, function: str) -> str | None:
    getattr(pynvml, f"nvmlDevice{function}")(gpu.card, ctypes.byref(info))
    state = _FABRIC_STATES.get(info.state)
    return "failed" if state == "ready" and info.status else state


def _temperature_limit_c(ask: Any) -> float | None:
    """Ada and later give only the margin that is left; earlier cards give the limit itself."""
    margin = ask("temperature margin", "GetMarginTemperature")
    # Some cards give a margin of zero whatever their temperature.
    if margin and (now := ask("temperature (old)", "GetTemperature", 0)) is not None:
        limit = now + margin
    else:
        threshold = partial(ask, "temperature limit", "GetTemperatureThreshold")
        limit = threshold(_MAX_OPERATING_THRESHOLD) or threshold(_SLOWDOWN_THRESHOLD) or 0
    return float(limit) if _LOWEST_REAL_LIMIT_C <= limit < 150 else None
