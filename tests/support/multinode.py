"""The profiles of a job's nodes, on fake clocks."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

from gpucal_flow.model.recording import Context
from gpucal_flow.result import judge
from tests.support import loops, nodes

START = datetime(2026, 12, 1, 9, tzinfo=timezone.utc)


def working(gpu, t_s):
    return nodes.H100.work


def node(index, of=2, gpus=2, seconds=120, timetable=working, late_s=0.0, clock_s=0.0, phases=None, **changes):
    """Node `index` of a job. It starts `late_s` into the job, on a clock that is `clock_s` ahead.

    `timetable(gpu, t_s)` is in the job's time. `phases` gives its ranks steps, which begin 30 s into the job.
    """
    interval_s = changes.pop("interval_s", 1.0)
    own = nodes.recording(lambda gpu, t_s: timetable(gpu, t_s + late_s), seconds, gpus, interval_s=interval_s)
    devices = [replace(device, uuid=f"GPU-{index}-{device.index}") for device in own.devices]
    if phases is not None:
        ranks = (loops.rank(number=index * gpus + gpu, start_s=30 - late_s, **phases) for gpu in range(gpus))
        ranks = [replace(rank, gpu=device.uuid) for rank, device in zip(ranks, devices, strict=True)]
        changes["training"] = loops.job(*ranks, world_size=of * gpus)
    known = {
        "devices": devices,
        "host": replace(own.host, name=f"gpu-{index:02}"),
        "started_at": START + timedelta(seconds=late_s + clock_s),
        "context": Context(task="torchrun train.py", price_per_hour=30),
    }
    return judge(replace(own, **known | changes))
