"""NVIDIA's Xid errors: what each one means and whose fault it is.

The meanings follow NVIDIA's Xid catalogue. The verdicts are ours.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpucal_flow.health.verdicts import REPLACE_NODE, Verdict, each_gpu, unread
from gpucal_flow.record.findings import Blame, Finding, Status, ranked
from gpucal_flow.record.model import Device, Event, Recording
from gpucal_flow.record.wording import duration


class Xid(NamedTuple):
    meaning: str
    status: Status
    blame: Blame | None
    action: str | None


_DEBUG = "Look for an illegal memory access with compute-sanitizer. Suspect the GPU only if other jobs get it too."
RETRY = "Retry the step. If it recurs on this GPU, have the node checked."
RESET = "Run the step on another node. This GPU needs a reset before it takes more work."

_NVLINK_5_ERRORS = (144, 145, 146, 147, 148, 149, 150)
_DECIDED_BY_THE_LOG = (*_NVLINK_5_ERRORS, 154)
_GROUPS: dict[tuple[int, ...], Xid] = {
    (13,): Xid("a graphics engine exception", "warn", "code", _DEBUG),
    (31,): Xid("a GPU memory page fault", "warn", "code", _DEBUG),
    (8, 11, 32, 68, 69): Xid("a watchdog, command stream or decoder error", "warn", None, RETRY),
    (43,): Xid("a program's channel was stopped", "info", "code", None),
    (45,): Xid("clean-up after an earlier error or a kill", "info", None, None),
    (63,): Xid("a memory row was remapped", "info", "hardware", None),
    (92,): Xid("a high rate of corrected memory errors", "warn", "hardware", RETRY),
    (94,): Xid("a contained memory error", "warn", "hardware", RETRY),
    (48,): Xid("a double-bit memory error", "fail", "hardware", RESET),
    (64,): Xid("a memory row could not be remapped", "fail", "hardware", REPLACE_NODE),
    (95, 140): Xid("an uncontained memory error", "fail", "hardware", RESET),
    (54,): Xid("auxiliary power is missing", "fail", "hardware", REPLACE_NODE),
    (74,): Xid("an NVLink error", "fail", "hardware", RESET),
    # Only the kernel log says whether one of these was fatal; the number alone must not fail a GPU.
    _NVLINK_5_ERRORS: Xid("an NVLink error, often harmless", "warn", "hardware", RETRY),
    (79,): Xid("the GPU fell off the bus", "fail", "hardware", REPLACE_NODE),
    (62, 109, 110, 119, 120): Xid("the GPU's firmware halted or timed out", "fail", "hardware", RESET),
    (136, 143, 156, 158): Xid("a fatal link, start-up or timeout error", "fail", "hardware", RESET),
    (121, 137, 157, 160): Xid("a link or memory retirement notice", "warn", None, RETRY),
    (154,): Xid("the driver changed its recovery advice", "warn", "hardware", RETRY),
}
XIDS = {code: entry for codes, entry in _GROUPS.items() for code in codes}
_UNKNOWN = Xid("an error that gpucal does not know", "warn", None, "Look it up in NVIDIA's Xid catalogue.")
_NVLINK_ERROR = 74


def classify(code: int | None, gpus: int, fatal: bool | None = None) -> Xid:
    """`fatal` is what the kernel's log says of it, which the driver's event does not."""
    entry = XIDS.get(code or 0, _UNKNOWN)
    if code in _DECIDED_BY_THE_LOG and fatal is not None:
        meaning = entry.meaning.replace(", often harmless", " that the driver calls fatal")
        entry = entry._replace(meaning=meaning, status="fail", action=RESET) if fatal else entry._replace(status="info")
    is_link_error = code == _NVLINK_ERROR or code in _NVLINK_5_ERRORS
    return entry._replace(status="warn") if is_link_error and gpus < 2 and entry.status == "fail" else entry


def xid(recording: Recording) -> Iterator[Finding]:
    """The worst Xid decides, not the last. The driver tells us only of those that follow our start."""
    events = recording.events_of("xid")

    def finding(device: Device, event: Event) -> Finding:
        entry = classify(event.code, len(recording.devices))
        times = sum(e.count for e in events if (e.subject, e.code) == (event.subject, event.code))
        message = f"At {duration(event.t_s)}: {entry.meaning}" + (f", {times:,} times in all." if times > 1 else ".")
        title = f"Xid {event.code} on {device.label}"
        return Finding("xid", entry.status, title, message, entry.action, entry.blame, evidence={"xid": event.code})

    def judge(device: Device) -> Verdict:
        if found := [finding(device, event) for event in events if event.subject == device.uuid]:
            return ranked(sorted(found, key=lambda one: one.blame != "hardware"))[0]
        return unread(device, "xid_events") if "xid_events" in device.gaps else None

    return each_gpu(recording, "xid", judge, what="Xid errors", passed="The driver reported none")
