"""Profiles whose cards have all that a card can show."""

from dataclasses import replace

import gpucal_flow as gc
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.hang import Frame, Stack
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.recording import Context
from gpucal_flow.model.training import Inference
from gpucal_flow.result import Profile, judge, recording_of
from tests.support import loops, multinode, nodes, simulation

CONTEXT = Context("metaflow", "EmbedFlow/812/embed/3", 0, requested_gpus=4, price_per_hour=600)
# Of 4 GPUs and 120 s, which cost $20.
IDLE_LINES = [
    IdleLine(file, line, "embed", text, 4 * idle_s, idle_s / 6, idle_s, kind, call, spans_s=spans_s)
    for file, line, text, idle_s, kind, call, spans_s in (
        ("flow.py", 48, "tokens = tokenizer(batch, padding=True)", 42, "tokenize", "Tokenizer.encode", [[30, 120]]),
        ("flow.py", 31, "table = pq.read_table(url)", 24, "download", "pyarrow.parquet.read_table", [[0, 24]]),
        ("data.py", 9, None, 3, "decode", "PIL.Image.open", [[30, 60], [90, 120]]),
        ("flow.py", 60, "torch.save(vectors, path)", 2, "save", "torch.save", [[118, 120]]),
    )
]
_WAITING = [Frame("torch/distributed/distributed_c10d.py", 2935, "all_reduce"), Frame("train.py", 88, "step", True)]
_STUCK = [Frame("queue.py", 171, "get"), Frame("train.py", 61, "next_batch", True), Frame("train.py", 86, "step", True)]
STACKS = [Stack([9], _STUCK, "rank 9"), Stack([*range(9), *range(10, 16)], _WAITING, "ranks 0-8, 10-15")]


def starved(**changes):
    """A step whose loop waits for its data, with the lines that it waited at."""
    loop = loops.job(loops.rank(data=0.15))
    return simulation.profile(
        "input-bound", **{"context": CONTEXT, "training": loop, "idle_lines": IDLE_LINES, **changes}
    )


def job(count, gpus=8, odd=(), lost=(), **options):
    """The first GPU of each `odd` node works half of the time, and the `lost` nodes left no profile."""

    def timetable(index):
        return lambda gpu, t_s: nodes.H100.idle if index in odd and gpu == 0 and t_s % 40 > 20 else nodes.H100.work

    def node(index):
        context = Context(task="torchrun train.py", job_id="7", node_index=index, node_count=count, price_per_hour=30)
        return multinode.node(index, count, gpus, timetable=timetable(index), context=context, **options)

    return gc.merge([node(index) for index in range(count) if index not in lost])


def everything():
    """Two nodes, with batches, idle lines and a hang."""
    merged = job(2, odd=[1], phases={"data": 0.15})
    inference = Inference(items=6400, tokens=819_200, tokens_per_s=16_650, padding_share=0.12)
    batches = replace(recording_of(merged).training, kind="inference", inference=inference)
    recording = replace(recording_of(merged), training=batches, idle_lines=IDLE_LINES, stacks=STACKS)
    hang = Finding(
        "hang",
        "warn",
        "The job hangs: rank 9 on gpu-01 has not entered all_reduce",
        "The other 15 ranks have waited in it for 6 min, and their GPUs have done no work in that time.",
        "See why rank 9 is stuck at train.py:61. Every rank must enter every collective, in the same order.",
        "code",
        evidence={"culprit_ranks": "9"},
        topic="usage",
        lost_gpu_s=1500,
    )
    return Profile(recording, [hang, *judge(recording).findings])
