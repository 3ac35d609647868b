"""The witness for estimates: real steps on a CPU, weighed by torch's own allocator."""

import contextlib
import json
import tempfile
from pathlib import Path


def peak_gib(build, batch, *, loss=lambda output: output.loss, autocast=None, trains=True):
    """The peak over two steps with fused AdamW, weights included."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model, inputs = build().train(trains), batch()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
        for _ in range(2):
            cast = torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext()
            with torch.set_grad_enabled(trains), cast:
                output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
                value = loss(output) if trains else None
            if trains:
                value.backward()
                optimizer.step()
                optimizer.zero_grad()
            del output, value
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := str(Path(folder, "trace.json")))
        events = [e for e in json.loads(Path(path).read_text())["traceEvents"] if e.get("name") == "[memory]"]
    first = min(events, key=lambda event: event["ts"])["args"]
    return (
        max(event["args"]["Total Allocated"] for event in events) - first["Total Allocated"] + first["Bytes"]
    ) / 2**30
