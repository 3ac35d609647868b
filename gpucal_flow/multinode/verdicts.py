"""A job's findings: who waited for whom is judged across the nodes, and all else is what each node found."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpucal_flow.diagnosis.rules.conflicts import without_conflicts
from gpucal_flow.diagnosis.rules.evidence import with_hosts
from gpucal_flow.diagnosis.rules.hangs import hang
from gpucal_flow.diagnosis.rules.phases import straggler
from gpucal_flow.diagnosis.rules.waiting import waiting_ranks
from gpucal_flow.diagnosis.rules.waste import max_lost_gpu_s, waste_of
from gpucal_flow.model.findings import Finding, apply_rules, capped, ranked
from gpucal_flow.model.recording import Recording
from gpucal_flow.multinode.hangs import with_nodes_apart
from gpucal_flow.multinode.joining import first_to_fail
from gpucal_flow.multinode.node import NodeProfile
from gpucal_flow.util.wording import counted, some_of

# Faults of one id are listed by GPU up to here, and as one finding beyond.
_MAX_LISTED = 16
_ENDINGS = {"failed": "failed", "interrupted": "was killed"}
# From its own node, a wait for another looks like one of these, whose advice would be for the wrong node.
_OF_IDLENESS = ("gpu-idle", "idle-line", "idle-start", "idle-middle", "idle-tail", "periodic-stalls")
_EXPLAINED_SHARE = 0.5


def job_findings(job: Recording, nodes: Sequence[NodeProfile]) -> list[Finding]:
    across = [with_hosts(finding, job) for finding in apply_rules([straggler, hang, waiting_ranks], job)]
    across = [with_nodes_apart(finding, job, nodes) if finding.id == "hang" else finding for finding in across]
    superseded = {finding.id for finding in across} | {"failure-cause"}
    if any(finding.status == "warn" for finding in across):  # it would only ask what the GPUs waited for
        superseded.add("gpu-underused")
    held_up, host_of = _held_up(nodes, across), {device.uuid: device.host for device in job.devices}
    own = [
        (host_of.get(finding.subject or "") or node.name, finding)  # so once for a GPU that two of them saw
        for node in nodes
        for finding in node.findings
        if finding.id not in superseded and not (finding.id in _OF_IDLENESS and node.name in held_up)
    ]
    findings = [*_cause(nodes), *_absent_nodes(job), *across, *_grouped(own, len({node.name for node in nodes}))]
    return without_conflicts(capped(findings, max_lost_gpu_s(job)))


def _held_up(nodes: Sequence[NodeProfile], across: Sequence[Finding]) -> set[str]:
    """The nodes whose GPUs idled mostly because they waited for another node."""
    causes = [finding for finding in across if finding.status == "warn" and "hosts" in finding.evidence]
    culprits = {name for finding in causes for name in str(finding.evidence["hosts"]).split(",")}
    others = [node for node in nodes if node.name not in culprits] if causes else []
    idle_s = sum(waste.idle_gpu_s or 0 for node in others if (waste := waste_of(node.recording)))
    is_explained = sum(finding.lost_gpu_s or 0 for finding in causes) >= _EXPLAINED_SHARE * idle_s
    return {node.name for node in others} if is_explained else set()


def _cause(nodes: Sequence[NodeProfile]) -> Iterator[Finding]:
    if node := first_to_fail(nodes):
        yield from (_on(finding, [node.name]) for finding in node.findings if finding.id == "failure-cause")


def _absent_nodes(job: Recording) -> Iterator[Finding]:
    by_state: dict[str, list[str]] = {}
    for host in job.hosts:
        by_state.setdefault(host.member.state if host.member else "", []).append(str(host.name))
    total = counted(len(job.hosts), "node")
    if missing := by_state.get("missing"):
        yield Finding(
            "node-missing",
            "info" if job.state == "running" else "warn",
            f"{len(missing):,} of {total} {'has' if len(missing) == 1 else 'have'} no profile",
            f"The figures leave out {some_of(missing)}, and the cause of a wait or a failure may be there.",
            None if job.state == "running" else "Add each node's profile. If one wrote none, read its log.",
            evidence={"hosts": ",".join(missing)},
            topic="usage",
        )
    if running := _not_heard_from(job):
        message = f"The figures of {some_of(running)} end with the last update that was seen."
        yield Finding("node-running", "unknown", f"{len(running):,} of {total} had not ended", message, topic="usage")
    if ended := [(name, ending) for state, ending in _ENDINGS.items() for name in by_state.get(state, ())]:
        yield Finding(
            "node-failed",
            "fail",
            f"{len(ended):,} of {total} did not finish",
            f"{some_of([f'{name} {ending}' for name, ending in ended])}.",
            evidence={"hosts": ",".join(name for name, _ in ended)},
            topic="usage",
        )


def _not_heard_from(job: Recording) -> list[str]:
    """The nodes that have given no update since another ended. A killed node's last snapshot looks the same."""
    members = [(str(host.name), host.member) for host in job.hosts if host.member]
    ended_s = max((one.end_s or 0 for _, one in members if one.state not in ("running", "missing")), default=-1)
    is_over = job.state != "running"
    return [name for name, one in members if one.state == "running" and (is_over or (one.end_s or 0) <= ended_s)]


def _grouped(own: Sequence[tuple[str, Finding]], host_count: int) -> Iterator[Finding]:
    """What many nodes found is said once, by its costliest case."""
    groups: dict[tuple[object, ...], dict[tuple[str, str | None], Finding]] = {}
    for name, finding in own:
        kind = (finding.status, finding.id, finding.evidence.get("file"), finding.evidence.get("line"))
        groups.setdefault(kind, {}).setdefault((name, finding.subject), finding)
    for (status, *_), group in groups.items():
        is_a_fault = status in ("warn", "fail")
        if is_a_fault and len(group) <= _MAX_LISTED and all(f.topic == "health" and f.subject for f in group.values()):
            yield from (_on(finding, [name]) for (name, _), finding in group.items())
            continue
        order = {id(finding): name for (name, _), finding in group.items()}
        cases = ranked(group.values())
        hosts = list(dict.fromkeys(order[id(finding)] for finding in cases))
        lost_s = [finding.lost_gpu_s for finding in cases if finding.lost_gpu_s is not None]
        subject = cases[0].subject if len(cases) == 1 else None
        finding = replace(cases[0], subject=subject, lost_gpu_s=round(sum(lost_s), 3) if lost_s else None)
        if status == "pass":
            yield finding
        elif len(hosts) < host_count:
            yield _on(finding, hosts)
        else:
            yield replace(finding, message=f"Found on every node. On {hosts[0]}: {finding.message}")


def _on(finding: Finding, hosts: Sequence[str]) -> Finding:
    also = f" Also found on {some_of(hosts[1:])}." if hosts[1:] else ""
    evidence = {**finding.evidence, "hosts": ",".join(hosts)}
    return replace(finding, title=f"{hosts[0]}: {finding.title}", message=finding.message + also, evidence=evidence)
