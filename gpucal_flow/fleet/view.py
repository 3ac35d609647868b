"""From a Fleet to what is shown of it: failures first, and no longer for ten thousand nodes than for a hundred."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from gpucal_flow.fleet.model import FIGURES, FORMAT, Figure, Fleet, Node
from gpucal_flow.model.codec import Document
from gpucal_flow.model.findings import Finding, Status, ranked
from gpucal_flow.model.plain import to_plain
from gpucal_flow.report.build import SIMULATED
from gpucal_flow.report.causes import by_cause, sentences
from gpucal_flow.report.notes import kind_of
from gpucal_flow.report.page import LAYOUT_ASSETS, render_page
from gpucal_flow.report.view import Note, Section, Tile
from gpucal_flow.util.hosts import compact, is_host
from gpucal_flow.util.wording import counted

FLEET_ASSETS = tuple(str(Path(__file__).absolute().parent / "static" / name) for name in ("fleet.css", "fleet.js"))
_MAX_NOTES, _MAX_ROWS, _MAX_LIST_CHARACTERS = 40, 200, 140
# Beyond one node's, the evidence that tells kinds of finding apart: nodes differ in their GPUs, and in how they drift.
_FLEET_EVIDENCE = ("model", "value", "gpus")


@dataclass(frozen=True)
class FindingGroup:
    """The same finding on one node or on many."""

    nodes: str
    note: Note


@dataclass(frozen=True)
class Cell:
    name: str
    status: Status
    about: str


@dataclass(frozen=True)
class MapLayer:
    """One figure on the heat map, with an entry for each cell."""

    title: str
    unit: str
    values: list[float | None]
    worse_pct: list[int | None]
    """How much worse than the median GPU of its model."""


@dataclass(frozen=True)
class FleetReport:
    """The view model. It is stored in cards and XCom values: add fields freely, but never change what one means."""

    title: str
    facts: list[str]
    simulated: str | None
    status: Status
    headline: str
    tiles: list[Tile]
    exclude: str
    """The failing hosts as a node list, never cut short. It is pasted into shells, so a task's label stays out."""
    troubles: list[FindingGroup]
    cells: list[Cell] = field(default_factory=list)
    layers: list[MapLayer] = field(default_factory=list)
    tables: list[Section] = field(default_factory=list)


def build_fleet_report(fleet: Fleet) -> FleetReport:
    shown = [finding for finding in ranked(fleet.findings) if finding.status != "pass"]
    shown.sort(key=lambda finding: finding.status not in ("fail", "unknown"))  # first, all that leaves a node out
    of_node: dict[str | None, list[Finding]] = {}
    for finding in shown:
        of_node.setdefault(finding.subject, []).append(finding)
    causes = by_cause(shown, _gpus_of)
    titles: dict[str | None, list[str]] = {}
    for cause, _ in causes:
        titles.setdefault(cause.subject, []).append(cause.title)
    tables = [
        _node_table("Nodes to leave out", [n for n in fleet.nodes if not n.passes and n.is_host_known], of_node),
        _node_table("Tasks without a result", [node for node in fleet.nodes if not node.is_host_known], of_node),
        _node_table("Nodes with warnings", [node for node in fleet.nodes if node.status == "warn"], of_node),
        _spread_table(fleet),
    ]
    return FleetReport(
        title="GPU fleet",
        facts=_facts(fleet),
        simulated=SIMULATED if fleet.simulated else None,
        status=fleet.status,
        headline=_headline(fleet),
        tiles=_tiles(fleet),
        exclude=compact(n.host for n in fleet.nodes if not n.passes and n.is_host_known and is_host(n.host)),
        troubles=_finding_groups(causes),
        cells=[Cell(node.name, node.status, _about(node, titles.get(node.name, []))) for node in fleet.nodes],
        layers=[layer for key in FIGURES if (layer := _layer(fleet, key))],
        tables=[table for table in tables if table.rows],
    )


def fleet_payload(report: FleetReport) -> Document:
    return {"format": f"{FORMAT}-view", "report": to_plain(report)}


def fleet_page(report: FleetReport) -> str:
    return render_page(fleet_payload(report), assets=(*LAYOUT_ASSETS, *FLEET_ASSETS))


def _facts(fleet: Fleet) -> list[str]:
    models = Counter(node.model.removeprefix("NVIDIA ") for node in fleet.nodes if node.model)
    return [
        *([f"screening {fleet.screening_id}"] if fleet.screening_id else []),
        *(f"{counted(count, 'node')} of {model}" for model, count in models.most_common(4)),
        *([f"{fleet.created_at:%Y-%m-%d %H:%M %Z}"] if fleet.created_at else []),
    ]


def _headline(fleet: Fleet) -> str:
    hosts = [node for node in fleet.nodes if node.is_host_known]
    out, unplaced = sum(not node.passes for node in hosts), len(fleet.nodes) - len(hosts)
    if fleet.nodes and sum(finding.id == "result-not-visible" for finding in fleet.findings) == len(fleet.nodes):
        return "The join cannot see its nodes' results, so it cannot tell which are fit."
    if not hosts:
        return "No node has reported."
    silent = f"{counted(unplaced, 'task')} gave no result." if unplaced else ""
    if out:
        return f"Leave out {out:,} of {counted(len(hosts), 'node')}. {silent}".rstrip()
    everyone = "The one node" if len(hosts) == 1 else f"All {len(hosts):,} nodes"
    if unplaced:
        return f"{silent} {everyone} that reported passed."
    return f"{everyone} passed{', with warnings' if fleet.status == 'warn' else ''}."


def _tiles(fleet: Fleet) -> list[Tile]:
    statuses = Counter(node.status for node in fleet.nodes if node.is_host_known)
    unplaced = {node.name for node in fleet.nodes if not node.is_host_known}
    silent = sum(finding.id == "never-reported" and finding.subject not in unplaced for finding in fleet.findings)
    warned = f"{statuses['warn']:,} with warnings" if statuses["warn"] else ""
    return [
        Tile("Passed", f"{statuses['pass'] + statuses['warn']:,}", warned),
        Tile("Failed", f"{statuses['fail']:,}", f"{silent:,} never reported" if silent else ""),
        Tile("Unknown", f"{statuses['unknown']:,}", "left out too" if statuses["unknown"] else ""),
        Tile("GPUs", f"{sum(node.gpus or 0 for node in fleet.nodes if node.passes):,}", "on the nodes that passed"),
        *([Tile("Tasks without a result", f"{len(unplaced):,}", "on hosts unknown")] if unplaced else []),
    ]


def _gpus_of(finding: Finding) -> list[tuple[str | None, str]]:
    uuids = finding.evidence.get("uuids") or finding.evidence.get("uuid")
    return [(finding.subject, uuid) for uuid in str(uuids).split(",")] if uuids else []


def _finding_groups(causes: list[tuple[Finding, list[Finding]]]) -> list[FindingGroup]:
    alike: dict[tuple[object, ...], list[tuple[Finding, list[Finding]]]] = {}
    for finding, signs in causes:
        kind = (*kind_of(finding), *map(finding.evidence.get, _FLEET_EVIDENCE))
        alike.setdefault((*kind, finding.subject is None), []).append((finding, signs))
    groups = list(alike.values())
    troubles = [_merged([finding for finding, _ in group], group[0][1]) for group in groups[:_MAX_NOTES]]
    if rest := groups[_MAX_NOTES:]:
        note = Note(rest[0][0][0].status, f"{len(rest):,} more kinds of finding", "The JSON has them all.")
        troubles.append(FindingGroup("", note))
    return troubles


def _merged(alike: list[Finding], signs: list[Finding]) -> FindingGroup:
    """`signs` are those of the first."""
    first = alike[0]
    names = {finding.subject for finding in alike if finding.subject}
    nodes, title, message = compact(names), first.title, first.message
    if len(nodes) > _MAX_LIST_CHARACTERS:
        nodes = f"{nodes[:_MAX_LIST_CHARACTERS].rpartition(',')[0]},..."
    if len({finding.title for finding in alike}) > 1:  # by their GPUs, or as a probe that hung and one that failed do
        title, *others = dict.fromkeys(map(_title_for_any_gpu, alike))
        title += ", or the like" if others else ""
    if any(finding.message != message for finding in alike):
        message = f"On {first.subject}: {message}"
    count = f" ({len(names):,} nodes)" if len(names) > 2 else ""
    note = Note(first.status, title, message, first.action, first.blame, also=sentences(signs))
    return FindingGroup(f"{nodes}{count}", note)


def _title_for_any_gpu(finding: Finding) -> str:
    if not isinstance(label := finding.evidence.get("gpu"), str):
        return finding.title
    return finding.title.replace(label, "A GPU" if finding.title.startswith(label) else "a GPU")


def _about(node: Node, titles: list[str]) -> str:
    hardware = [f"{node.gpus} \N{MULTIPLICATION SIGN} {node.model}"] if node.model else []
    return ". ".join([*hardware, *dict.fromkeys(titles)])


def _node_table(title: str, nodes: list[Node], of_node: dict[str | None, list[Finding]]) -> Section:
    rows = [
        [node.name, node.status, " ".join(f"{one.title}. {one.message}" for one in of_node.get(node.name, []))]
        for node in nodes[:_MAX_ROWS]
    ]
    if rest := nodes[_MAX_ROWS:]:
        rows.append([f"{len(rest):,} more", "", compact(node.name for node in rest)])
    return Section(title, ["Node", "Status", "Why"], rows)


def _spread_table(fleet: Fleet) -> Section:
    rows = []
    for spread in fleet.spreads:
        figure = FIGURES.get(spread.figure, Figure(spread.figure))
        low, middle, high = (_number(value) for value in (spread.min, spread.median, spread.max))
        if spread.min < spread.max:
            low, high = f"{low} ({spread.min_node})", f"{high} ({spread.max_node})"
        label = f"{figure.label}, {figure.unit}" if figure.unit else figure.label
        rows.append([spread.model.removeprefix("NVIDIA "), label, f"{spread.count:,}", low, middle, high])
    return Section("Burn figures", ["Model", "Figure", "GPUs", "Min", "Median", "Max"], rows)


def _layer(fleet: Fleet, key: str) -> MapLayer | None:
    figure, values = FIGURES[key], [node.figures.get(key) for node in fleet.nodes]
    if all(value is None for value in values):
        return None
    medians = {spread.model: spread.median for spread in fleet.spreads if spread.figure == key}
    sign = -1 if figure.higher_is_better else 1
    worse_pct = [
        round(sign * 100 * (value - usual) / max(abs(usual), 1e-9))
        if value is not None and (usual := medians.get(node.model or ""))
        else None
        for node, value in zip(fleet.nodes, values, strict=True)
    ]
    return MapLayer(figure.label, figure.unit, values, worse_pct)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
