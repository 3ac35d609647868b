"""The hang of a whole job, from what each node's watchdog saw of its own ranks."""

from collections.abc import Sequence
from dataclasses import replace

from gpucal_flow.diagnosis.rules.culprits import culprits_of
from gpucal_flow.diagnosis.rules.hangs import standing_hang
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.hang import grouped_stacks, joined
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.time_shift import shifted_hang
from gpucal_flow.multinode.node import NodeProfile
from gpucal_flow.util.wording import some_of


def with_hang(job: Recording, nodes: Sequence[NodeProfile]) -> Recording:
    hung = [(node, hang) for node in nodes if (hang := standing_hang(node.recording))]
    hang = joined([shifted_hang(hang, node.start_s) for node, hang in hung]) if hung else None
    culprits = culprits_of(hang).reasons.keys() if hang else set()
    stacks = grouped_stacks([stack for node, _ in hung for stack in node.recording.stacks])
    return replace(
        job,
        hang=hang,
        stacks=sorted(stacks, key=lambda stack: culprits.isdisjoint(stack.ranks)),
        hang_after_s=next(filter(None, (node.recording.hang_after_s for node in nodes)), None),
        stopped_on=next(filter(None, (node.recording.stopped_on for node in nodes)), None),
    )


def with_nodes_apart(finding: Finding, job: Recording, nodes: Sequence[NodeProfile]) -> Finding:
    """Where ranks wait and no rank is to blame, it names the nodes that did not hang with them."""
    if not (job.hang and job.hang_after_s) or "hosts" in finding.evidence or not culprits_of(job.hang).waiting:
        return finding
    # One whose profile ends near the time at which its watchdog was due may have hung too.
    early_s, late_s = ((job.hang.start_s or 0) + share * job.hang_after_s for share in (0.5, 1.5))
    quiet = [node for node in nodes if node.recording.hang_after_s == job.hang_after_s and not node.recording.hang]
    ended = [node.name for node in quiet if node.end_s < early_s and node.recording.state != "running"]
    if not (hosts := list(dict.fromkeys(ended or [node.name for node in quiet if node.end_s > late_s]))):
        return finding
    why = "had ended by then" if ended else "went on with other work"
    return replace(
        finding,
        title=f"{finding.title}, waiting for {some_of(hosts)}",
        message=f"The task on {some_of(hosts)} {why}. {finding.message}",
        action=f"Read the log of {some_of(hosts)}, to see what kept its ranks from the collective.",
        evidence={**finding.evidence, "hosts": ",".join(hosts)},
    )
