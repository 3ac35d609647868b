"""The hang of a whole job, from what each node's watchdog saw of its own ranks."""

from collections.abc import Sequence
from dataclasses import replace

from gpucal_flow.diagnosis.rules.culprits import culprits_of
from gpucal_flow.diagnosis.rules.hangs import standing_hang
from gpucal_flow.model.hang import Hang, grouped, joined
from gpucal_flow.model.recording import Recording
from gpucal_flow.multinode.node import NodeProfile


def with_hang(job: Recording, nodes: Sequence[NodeProfile]) -> Recording:
    hung = [(node, hang) for node in nodes if (hang := standing_hang(node.recording))]
    hang = joined([_shifted(hang, node.start_s) for node, hang in hung]) if hung else None
    culprits = culprits_of(hang).reasons.keys() if hang else set()
    stacks = grouped([stack for node, _ in hung for stack in node.recording.stacks])
    return replace(
        job,
        hang=hang,
        stacks=sorted(stacks, key=lambda stack: culprits.isdisjoint(stack.ranks)),
        hang_after_s=next(filter(None, (node.recording.hang_after_s for node in nodes)), None),
        stopped_on=next(filter(None, (node.recording.stopped_on for node in nodes)), None),
    )


def _shifted(hang: Hang, by_s: float) -> Hang:
    start_s, end_s = (None if t_s is None else round(t_s + by_s, 3) for t_s in (hang.start_s, hang.end_s))
    return replace(hang, start_s=start_s, end_s=end_s)
