"""Whether a node's GPUs can work together."""

import re
from collections.abc import Iterator

from gpucal_flow.health.rules.occupancy import is_shared
from gpucal_flow.health.rules.verdicts import HARDWARE_ERROR, REPLACE_NODE
from gpucal_flow.model.conditions import AllReduce
from gpucal_flow.model.findings import Blame, Evidence, Finding, Status
from gpucal_flow.model.recording import Device, Recording

_FIND_OUT = (
    "Run `NCCL_DEBUG=WARN torchrun --nproc-per-node gpu -m gpucal_flow bench --quick` here. The usual causes are "
    "a small /dev/shm, PCIe ACS or the IOMMU, and a stopped fabric manager. "
    "If the job's GPUs never talk, skip all-reduce."
)
_FIND_THE_LINK = "Find the slow link: `torchrun --nproc-per-node gpu -m gpucal_flow bench --tests pairwise`."


def fit_for_all_reduce(recording: Recording) -> list[Device]:
    """Whole cards that held their load. NCCL does not run between MIG slices."""
    return [
        device
        for device in recording.devices
        if device.probe
        and device.probe.outcome == "done"
        and not device.probe.figures.get("wrong_results")
        and not is_shared(device)
    ]


def all_reduce(recording: Recording) -> Iterator[Finding]:
    if recording.criteria.level != "burn" or recording.state == "running" or len(recording.devices) < 2:
        return
    if recording.burn and recording.burn.all_reduce:
        yield _verdict(recording.burn.all_reduce, recording)
    else:
        yield Finding("all-reduce", "skipped", "All-reduce", "Fewer than two whole GPUs came through the load.")


def _verdict(done: AllReduce, recording: Recording) -> Finding:
    reference = recording.criteria.reference_all_reduce_gb_s

    def finding(status: Status, title: str, why: str, action: str | None = None, blame: Blame | None = None) -> Finding:
        evidence: Evidence = {"gpus": done.gpus, "busbw_gb_s": done.busbw_gb_s}
        title = f"The all-reduce among {done.gpus} GPUs {title}"
        return Finding("all-reduce", status, title, why, action, blame, evidence=evidence | {"reference": reference})

    if done.outcome == "unavailable":
        return finding("unknown", "did not run", f"The reason: {done.detail}.", None, "environment")
    if done.outcome == "wrong":
        return finding("fail", "gave a wrong sum", "An exact sum came back different.", REPLACE_NODE, "hardware")
    if done.busbw_gb_s is None:
        title, why = "hung" if done.outcome == "hung" else "failed", f"In the probe: {done.detail}."
        if re.search(HARDWARE_ERROR, done.detail or ""):
            return finding("fail", title, why, REPLACE_NODE, "hardware")
        return finding("fail", title, why, _FIND_OUT, None if done.outcome == "hung" else "environment")
    speed = f"{done.busbw_gb_s:,.4g} GB/s of bus bandwidth"
    if reference is None:
        return finding("pass", "summed correctly", f"{speed}: ungraded, with no measured reference.")
    why = f"{speed}: {done.busbw_gb_s / reference:.0%} of a measured reference ({reference:,.4g})."
    if done.busbw_gb_s < reference * recording.criteria.min_reference_pct / 100:
        return finding("fail", "is slow", why, _FIND_THE_LINK)
    return finding("pass", "summed correctly", why)
