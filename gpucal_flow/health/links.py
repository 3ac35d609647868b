"""PCIe, NVLink and XGMI, and the fabric that joins them."""

from collections.abc import Iterator

from gpucal_flow.health.verdicts import REPLACE_NODE, Unread, Verdict, each_gpu, peers_of
from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.record.wording import counted


def pcie(recording: Recording) -> Iterator[Finding]:
    """Against peers, never against the card's maximum: healthy cloud T4s and L40Ss run at x8 of x16."""

    def judge(device: Device) -> Verdict:
        link, peers = device.condition, peers_of(device, recording)
        if link.pcie_width is None:
            return Unread("the driver does not give it")
        widths = [peer.condition.pcie_width or 0 for peer in peers]
        speeds = [generation for peer in peers if (generation := peer.condition.pcie_generation)]
        replays = device.counters.get("pcie_replays")
        allowed = recording.criteria.max_pcie_replays_per_min * max(recording.duration_s / 60, 1)
        if _is_below_most(link.pcie_width, widths):
            message = f"It runs at x{link.pcie_width}, and others of its model at x{max(widths)}."
        elif link.pcie_generation and _is_below_most(link.pcie_generation, speeds):
            message = f"Under load it runs at generation {link.pcie_generation}, and its peers at {max(speeds)}."
        elif replays and replays.change > allowed:
            message = f"It had to send {counted(replays.change, 'packet')} again."
        else:
            return None
        action = "Have the card reseated, and its slot and riser checked."
        return Finding("pcie", "warn", f"{device.label} has a poor PCIe link", message, action, "hardware")

    return each_gpu(recording, "pcie", judge, what="PCIe link", passed="No worse than its peers'")


def gpu_links(recording: Recording) -> Iterator[Finding]:
    devices = [device for device in task_devices(recording) if needs_its_links(device)]
    if len(devices) < 2:
        return
    if not any(device.condition.links_up for device in devices):
        message = "Every link is down on every GPU, as in a virtual machine that was not given them."
        action = "Expect slow collectives, or use a whole node."
        yield Finding("gpu-links", "warn", "The GPUs are not linked", message, action, "environment")
        return
    broken = [d for d in devices if d.held_s.get("links_down", -1) >= recording.criteria.sustained_s]
    # A switch takes every link. Without one, part of a board shows links down to the GPUs that it was not given.
    most_up = max(device.condition.links_up or 0 for device in devices)
    broken = [device for device in broken if device.condition.fabric or (device.condition.links_up or 0) < most_up]
    for device in broken:
        down, up = device.condition.links_down or 0, device.condition.links_up or 0
        title, message = f"{device.label} has links down", f"{down} of its {down + up} links to other GPUs stayed down."
        yield Finding("gpu-links", "fail", title, message, REPLACE_NODE, "hardware", device.uuid, {"down": down})
    for device in (noisy := [device for device in devices if device.condition.link_error]):
        title, action = f"{device.label} has had link errors", "Have the node's XGMI links checked."
        yield Finding("gpu-links", "warn", title, "The driver flags XGMI errors.", action, "hardware", device.uuid)
    if not broken and not noisy:
        yield Finding("gpu-links", "pass", "Links between GPUs", "No link stayed down.")


def fabric(recording: Recording) -> Iterator[Finding]:
    devices = [device for device in task_devices(recording) if device.condition.fabric]
    stuck = [device for device in devices if device.held_s.get("fabric", -1) >= recording.criteria.sustained_s]
    for device in stuck:
        yield Finding(
            "fabric",
            "fail",
            f"{device.label} has not joined the NVLink fabric",
            f'Its registration is "{device.condition.fabric}", and CUDA does not start until it is complete.',
            "Check that nvidia-fabricmanager is running, in the same version as the driver.",
            "environment",
            device.uuid,
        )
    if devices and not stuck:
        yield Finding("fabric", "pass", "NVLink fabric", "No GPU stayed unregistered.")


def needs_its_links(device: Device) -> bool:
    """A PCIe card without a bridge shows every NVLink down, and some V100 boards wire only a few."""
    on_a_fabric = device.condition.fabric is not None or "SXM4" in (device.name or "") or device.vendor == "amd"
    return on_a_fabric and device.condition.links_up is not None


def _is_below_most(value: int, others: list[int]) -> bool:
    """A board that gives half of its slots fewer lanes is built that way."""
    return sum(other > value for other in others) > len(others) / 2 > 0 and others.count(value) < len(others) / 3
