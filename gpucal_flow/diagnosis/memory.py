"""How close the task came to running out of GPU memory."""

from collections.abc import Iterator

from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Recording
from gpucal_flow.record.ownership import owned_devices, task_devices
from gpucal_flow.record.wording import gib

# A polled peak is a lower bound, and one longer batch can take the rest.
_NEAR_LIMIT = 0.95


def memory_near_limit(recording: Recording) -> Iterator[Finding]:
    for device in task_devices(recording):
        used, usable_mib = device.summary.get("memory_used_mib"), device.memory_usable_mib
        if used is None or not usable_mib or used.max < _NEAR_LIMIT * usable_mib:
            continue
        message = f"It peaked at {gib(used.max)} of {gib(usable_mib)} usable GiB ({used.max / usable_mib:.0%})."
        action = (
            "Lower the batch size or use a larger GPU. Ignore this if your framework takes the whole card "
            "at the start, as JAX, TensorFlow and vLLM do."
        )
        own = device.summary.get("task_memory_mib")
        # The task's share is read seldom, so compare it with the usual level and not with the peak.
        shared = own is not None and own.max < used.p50 / 2
        if own and shared:
            message += f" Only {gib(own.max)} GiB of that was this task's."
            action = "Stop the other processes on this GPU, or give the task a GPU of its own."
        # Full before the work began, on a GPU that nothing ties to the task: a neighbour's, most likely.
        is_ours = device in owned_devices(recording) or recording.context.requested_gpus or used.min < 0.9 * used.max
        if not is_ours:
            message += " It was as full when this task began, and nothing shows that the task used it."
        yield Finding(
            "memory-near-limit",
            "warn" if is_ours else "info",
            f"{device.label} nearly ran out of memory",
            message,
            action if is_ours else None,
            "environment" if shared or not is_ours else "code",
            device.uuid,
            {"peak_mib": used.max, "usable_mib": usable_mib},
            topic="usage",
        )
