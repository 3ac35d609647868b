"""The witness for estimates: real steps on a CPU, weighed by torch's own allocator."""

import contextlib
import gc as collector
import json
import tempfile
from pathlib import Path

import gpucal_flow as gc


def peak_gib(build, batch, *, loss=lambda output: output.loss, autocast=None, trains=True):
    """The peak over two steps with fused AdamW, weights included."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    collector.collect()  # an earlier run's tensors, if freed during this one, would be taken off its peak
    with _one_thread(torch), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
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


@contextlib.contextmanager
def _one_thread(torch):
    """A CPU's kernels take scratch space for each thread, which would make the peak depend on the machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def transformer():
    from torch import nn

    # With dropout, a CPU keeps the whole attention matrix and a GPU does not.
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(2000, 128), layers, nn.Linear(128, 2000))


def convolutional_net():
    from torch import nn

    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 32), (32, 64), (64, 128))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(128 * 64, 10))


NETS = {
    "transformer": (transformer, (8, 128), "int64"),
    "convolutional net": (convolutional_net, (16, 3, 64, 64), "float32"),
}


def trace_error(name):
    import torch

    build, shape, dtype = NETS[name]

    def batch():
        return torch.zeros(shape, dtype=getattr(torch, dtype))

    return gc.estimate(build, batch()).allocated_gib / peak_gib(build, batch, loss=torch.mean) - 1
