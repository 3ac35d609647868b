"""Many runs of a step, each judged by the real rules."""

import functools
from dataclasses import replace
from datetime import datetime, timedelta, timezone

from gpucal_flow.model.failure import RootError
from gpucal_flow.model.recording import Context, Host, Recording, Request
from gpucal_flow.model.series import Series, Summary
from gpucal_flow.model.training import Region, Training
from gpucal_flow.result import judge
from gpucal_flow.runs.summaries import summary_of
from tests.support import simulation

H100 = "NVIDIA H100 80GB HBM3"
START = datetime(2026, 11, 1, 2, tzinfo=timezone.utc)
GPU_OOM = {"state": "failed", "error": "CUDA out of memory", "root_error": RootError("OOM", "cuda-out-of-memory")}
RAM_OOM = {"state": "failed", "error": "MemoryError", "root_error": RootError("MemoryError", "memory-error")}


@functools.cache
def _device():
    device = simulation.recording("healthy", 2).devices[0]
    return replace(device, name=H100, series={}, throttle={}, assigned=True)


def _level(peak, low=None):
    low = peak if low is None else low
    return Summary(600, low, (low + peak) / 2, (low + peak) / 2, peak, peak, peak)


def recording(run, step="train", *, flow="F", task=1, attempt=0, day=None, gpu_gib=10, ram_gib=3, cores=1.5, **more):
    """A step that asks for 1 GPU, 8 CPUs and 32 GiB. Run `n` begins on day `n`. `more` are fields or options."""
    cpu, memory, busy, host = (more.pop(*it) for it in (("cpu", 8), ("memory", 32768), ("busy", 95), ("host", "n1")))
    step_s, duration_s = more.pop("step_s", None), more.pop("duration_s", 3600)
    readings = {"utilization_pct": _level(busy), "memory_used_mib": _level(gpu_gib * 1024, 0)}
    on = [100 if tick % 20 < busy / 5 else 0 for tick in range(100)]
    series = {"utilization_pct": Series(duration_s / 100, on, on, on)}
    device = replace(_device(), uuid=f"GPU-{host}", summary=readings, series=series, **more.pop("device", {}))
    context = Context(
        "metaflow",
        f"{flow}/{run}/{step}/{task}",
        attempt,
        1,
        cpu,
        memory,
        requests=[Request("resources", {"gpu": "1", "cpu": str(cpu), "memory": str(memory)})],
    )
    fields = {
        "started_at": START + timedelta(days=run if day is None else day, hours=2 * attempt, seconds=task),
        "duration_s": duration_s,
        "context": replace(context, **more.pop("context", {})),
        "driver": replace(simulation.recording("idle", 1).driver),
        "devices": [device],
        "host": Host(name=host, summary={"cpu_cores": _level(cores), "memory_mib": _level(ram_gib * 1024)}),
        "training": step_s and Training(count=int(duration_s / step_s), mean_s=step_s, p50_s=step_s),
        "saving": Region("saving", 1, 0.1, [[duration_s - 0.1, duration_s]]),
    }
    return Recording(**(fields | more))


def profile(*args, **kwargs):
    return judge(recording(*args, **kwargs))


def task(*args, **kwargs):
    made = profile(*args, **kwargs).to_dict()
    return summary_of(made, made["context"]["task"] or "file")
