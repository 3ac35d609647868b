"""Recent faults in the kernel's log, for the task's GPUs and for the machine."""

from collections.abc import Iterator

from gpucal_flow.health.verdicts import REPLACE_NODE
from gpucal_flow.health.xids import RESET, RETRY, Xid, classify
from gpucal_flow.record.conditions import KernelLine
from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.record.wording import counted, duration

_MACHINE = "Have the node checked, above all if it happens again."
_FAULTS = {
    "off-the-bus": Xid("the GPU fell off the bus", "fail", "hardware", REPLACE_NODE),
    "amdgpu-dead": Xid("the GPU could not be started or reset", "fail", "hardware", REPLACE_NODE),
    "amdgpu-memory": Xid("an uncorrectable hardware error", "fail", "hardware", RESET),
    "amdgpu-reset": Xid("a timeout or a reset of the GPU", "warn", None, RETRY),
    "amdgpu-page-fault": Xid("a GPU memory page fault", "warn", "code", "Look for an illegal memory access."),
    "machine-check": Xid("a machine check in the CPU or its memory", "warn", "hardware", _MACHINE),
    "lock-up": Xid("a CPU lock-up", "warn", "environment", _MACHINE),
}


def kernel_log(recording: Recording) -> Iterator[Finding]:
    node, minutes = recording.host.condition, recording.criteria.kernel_log_minutes
    if node is None or not recording.devices:
        return
    if node.kernel_log is None:
        message = f"It could not be read ({node.kernel_log_gap})."
        yield Finding("kernel-log", "unknown", "Kernel log not checked", message, optional=True)
        return
    recent = (line for line in node.kernel_log if line.t_s is None or line.t_s >= -60 * minutes)
    findings = [finding for line in recent if (finding := _finding(line, recording))]
    yield from findings
    if not findings:
        message = f"No fault of this task's GPUs or of the machine in the last {minutes:g} minutes."
        yield Finding("kernel-log", "pass", "Kernel log", message)


def _finding(line: KernelLine, recording: Recording) -> Finding | None:
    devices = task_devices(recording)
    gpu = next((device for device in devices if line.address and _is_at(device, line.address)), None)
    if line.kind == "sxid":
        if not line.fatal or len(devices) < 2:
            return None
        fault = Xid(f"a fatal NVSwitch error, SXid {line.code}", "fail", "hardware", REPLACE_NODE)
    elif line.address and gpu is None:
        return None  # a neighbour's GPU
    elif line.kind == "xid":
        fault = classify(line.code, len(devices), line.fatal)
        fault = fault._replace(meaning=f"Xid {line.code}, {fault.meaning}")
    elif line.kind in _FAULTS:
        fault = _FAULTS[line.kind]
    else:
        return None

    during = line.t_s is not None and line.t_s >= 0
    heard = gpu and any((e.subject, e.code) == (gpu.uuid, line.code) for e in recording.events_of("xid"))
    if fault.status == "info" or (heard and not line.fatal):
        return None
    # An earlier job's bug is not this one's, and on a shared card the log does not say whose it was.
    if fault.blame != "hardware" and line.address and (not during or (gpu and gpu.parent_uuid)):
        return None
    when = (
        "at an unknown time"
        if line.t_s is None
        else f"{duration(abs(line.t_s))} {'into' if during else 'before'} this run"
    )
    return Finding(
        "kernel-log",
        "warn" if line.t_s is None else fault.status,
        f"The kernel logged a fault {f'of {gpu.label}' if gpu else 'of this machine'}",
        f"It logged {fault.meaning}, last {when} ({counted(line.count, 'line')}).",
        fault.action,
        fault.blame,
        gpu.uuid if gpu else recording.host.name,
        {"kind": line.kind, "xid": line.code, "t_s": line.t_s},
    )


def _is_at(device: Device, address: str) -> bool:
    """NVML writes 00000000:9B:00.0 for the kernel's 0000:9b:00."""
    return (device.pci_bus_id or "").lower().partition(".")[0].endswith(address)
