"""Waiting on conditions, and looking at processes."""

import contextlib
import socket
import time
from pathlib import Path


def wait_for(condition, timeout_s=60, every_s=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(every_s)
    return value


def until(watch, condition, timeout_s=60):
    """Wait until a running watch's Profile meets `condition`."""
    return wait_for(lambda: condition(watch.result), timeout_s)


def has_read(count=1, key="memory_used_mib"):
    def condition(profile):
        summaries = [device.summary.get(key) for device in profile.devices]
        return summaries and all(summary and summary.count >= count for summary in summaries)

    return condition


def samplers(script):
    """The PIDs of the live samplers that read this test's script."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_sampler = b"gpucal_flow.monitor.sampler" in (process / "cmdline").read_bytes()
            if is_sampler and f"={script.path}\0".encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def problems(profile):
    """The findings that are not passes or notes on what was not checked, by id."""
    return {f.id: f for f in reversed(profile.findings) if f.status not in ("pass", "skipped") and not f.optional}


def events(profile, kind):
    return [event for event in profile.to_dict()["events"] if event["kind"] == kind]
