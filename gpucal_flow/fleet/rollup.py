"""Which nodes should a job leave out? Pure rules over the results of many nodes' checks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from gpucal_flow.fleet import outliers
from gpucal_flow.fleet.admission import ANY_SCREENING, Screening, rejection, resolved, staleness
from gpucal_flow.fleet.drift import drift
from gpucal_flow.fleet.model import FIGURES, Fleet, Node, Spread
from gpucal_flow.fleet.results import NodeResult, joined
from gpucal_flow.model.findings import Finding, Status, ranked
from gpucal_flow.util.hosts import compact, in_order
from gpucal_flow.util.wording import counted

# Unlike a profile's: a warning must not let a node pass whose check never ran.
_NODE_STATUSES: tuple[Status, ...] = ("fail", "unknown", "warn")


def roll_up(results: Sequence[NodeResult], screening: Screening) -> Fleet:
    screening = resolved(screening, results)
    results, findings = _match_expected(results, screening)
    by_host: dict[str, list[NodeResult]] = {}
    for result in sorted(results, key=lambda result: (in_order(result.host), in_order(result.source or ""))):
        by_host.setdefault(result.host, []).append(result)
    among_real = any(result.was_read and not result.simulated for result in results)
    accepted: dict[str, NodeResult] = {}
    sources: dict[str, dict[str, Status]] = {}
    for host, own in by_host.items():
        admitted = []
        for claim in [own] if screening.one_per_host else [[result] for result in own]:
            rejected = rejection(claim, screening, among_real=among_real)
            findings += [rejected] if rejected else []
            admitted += [] if rejected else claim
            status = _worst(finding.status for finding in ([rejected] if rejected else claim[0].problems))
            sources.setdefault(host, {}).update({result.source: status for result in claim if result.source})
        if admitted:
            accepted[host] = joined(admitted)
            findings += [replace(problem, subject=host) for problem in accepted[host].problems]
    peers = list(accepted.values())
    for rule in (outliers.slow_gpus, drift, outliers.slow_driver, outliers.leaked_processes):
        findings += rule(peers)
    findings += outliers.clock_skew(peers, screening.now)

    verdicts = {(finding.subject, finding.status) for finding in findings}
    nodes = [_node(own[0], accepted.get(host), sources[host], verdicts) for host, own in by_host.items()]
    return Fleet(
        simulated=not among_real and any(result.simulated for result in results),
        screening_id=None if screening.id == ANY_SCREENING else screening.id,
        created_at=screening.now,
        findings=ranked([*findings, *_summary(nodes)]),
        nodes=nodes,
        spreads=list(_spreads(peers)),
    )


def awaited(results: Sequence[NodeResult], screening: Screening) -> list[str]:
    """The expected hosts from which this screening has no readable result yet."""
    screening = resolved(screening, results)
    reported = {result.host for result in results if result.was_read and not staleness(result, screening)}
    return [host for host in screening.expected or () if host not in reported]


def _match_expected(results: Sequence[NodeResult], screening: Screening) -> tuple[list[NodeResult], list[Finding]]:
    """The results, plus the expected nodes that are missing, less other screenings' strays; and findings on those."""
    if screening.expected is None:
        return list(results), []
    expected, kept, left_over, findings = set(screening.expected), list[NodeResult](), list[str](), list[Finding]()
    for result in results:
        if result.host in expected or (result.was_read and not staleness(result, screening)):
            kept.append(result)
        elif result.was_read:
            left_over.append(result.host)
        else:  # its name may be no node's, and Slurm refuses a whole list for one such name
            title, message = f"{result.source} is no expected node's result", f"It cannot be read: {result.read_error}."
            findings.append(Finding("unreadable-result", "warn", title, message, "Remove it."))
    reported = {result.host for result in kept}
    kept += [NodeResult(host=host, missing_reason="No result was found.") for host in expected - reported]
    notes = [
        ("unexpected-nodes", "Results of nodes that were not expected are included", reported - expected),
        ("left-over-results", "Earlier results of nodes that were not expected are left out", left_over),
    ]
    return kept, findings + [Finding(check, "info", title, compact(hosts)) for check, title, hosts in notes if hosts]


def _worst(statuses: Iterable[Status]) -> Status:
    present = set(statuses)
    return next((status for status in _NODE_STATUSES if status in present), "pass")


def _node(
    first: NodeResult, accepted: NodeResult | None, sources: dict[str, Status], verdicts: set[tuple[str | None, Status]]
) -> Node:
    status = _worst(status for status in _NODE_STATUSES if (first.name, status) in verdicts)
    node = Node(host=first.host, status=status, name=first.name, source=first.source, sources=sources)
    node = replace(node, is_host_known=first.is_host_known)
    if accepted is None:
        return node
    model, worst = accepted.model, {}
    for key, figure in FIGURES.items():
        values = [gpu.figures[key] for gpu in accepted.gpus if gpu.model == model and key in gpu.figures]
        if values and figure.higher_is_better is not None:
            worst[key] = min(values) if figure.higher_is_better else max(values)
    return replace(node, gpus=len(accepted.gpus), model=model, figures=worst)


def _summary(nodes: Sequence[Node]) -> Iterator[Finding]:
    if not nodes:
        action = "Run `gpucal check --out-dir` on each node, with a folder that they share."
        yield Finding("no-results", "unknown", "No node has reported", "No checks ran.", action)
    elif passing := sum(node.passes for node in nodes):
        hosts = sum(node.is_host_known for node in nodes)
        yield Finding("nodes", "pass", "Nodes", f"{passing:,} of {counted(hosts, 'node')} passed.")


def _spreads(results: Sequence[NodeResult]) -> Iterator[Spread]:
    readings: dict[tuple[str, str], tuple[list[float], list[str]]] = {}
    for result in results:
        for gpu in result.gpus:
            for figure, value in gpu.figures.items():
                values, names = readings.setdefault((gpu.model, figure), ([], []))
                values.append(value)
                names.append(result.name)
    places = {figure: place for place, figure in enumerate(FIGURES)}
    for model, figure in sorted(readings, key=lambda key: (key[0], places.get(key[1], len(places)), key[1])):
        values, names = readings[model, figure]
        low, high = min(values), max(values)
        yield Spread(
            model=model,
            figure=figure,
            count=len(values),
            min=low,
            median=round(median(values), 6),
            max=high,
            min_node=names[values.index(low)],
            max_node=names[values.index(high)],
        )
