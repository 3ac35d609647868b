"""Finds the groups of a bench that were slower than their like, and the fewest ranks or nodes that explain them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpucal_flow.bench.model import Bench, Transfer, rank_list, size_label
from gpucal_flow.model.findings import Evidence, Finding

_SCOPES = {"intra-node": " within the node", "inter-node": " to other nodes", "all": ""}
_ACTIONS = {
    "slow-node": "Leave it out of jobs, and run `gpucal check --level burn` on it.",
    "slow-rank": "Check that GPU's PCIe link, NVLinks and network port: `gpucal check --level burn` on its node.",
    "slow-pair": "Both ends do better with others, or had no other partner: check the link or the switch between them.",
    "slow-group": "Run --tests pairwise on these nodes to narrow it down.",
}


@dataclass(frozen=True)
class _Graded:
    transfer: Transfer
    usual_gb_s: float
    is_slow: bool


@dataclass(frozen=True)
class _Suspect:
    host: str
    rank: int | None
    """None for the whole node."""
    scope: str
    """Which of its links: a key of _SCOPES."""


def slow_links(bench: Bench, tolerance_pct: float) -> Iterator[Finding]:
    """The slow nodes, ranks and groups. Pairs locate a fault best, so a group with a named part is left out."""
    named: list[set[int]] = []
    for test in ("pairwise", "all-reduce", "all-to-all"):
        graded = list(_grade(bench, test, tolerance_pct))
        slow = {i for i, one in enumerate(graded) if one.is_slow and not _is_explained(one.transfer, named)}
        links = _links_by_suspect(bench, graded)
        all_slow = {s: ours for s, ours in links.items() if len(ours) > 1 and all(graded[i].is_slow for i in ours)}
        while all_slow and slow & all_slow[suspect := max(all_slow, key=lambda s: len(all_slow[s] & slow))]:
            ours = all_slow.pop(suspect)
            slow -= ours
            on_its_node = {rank.rank for rank in bench.ranks if rank.host == suspect.host}
            named.append(on_its_node if suspect.rank is None else {suspect.rank})
            yield _suspect_finding(bench, suspect, [graded[i] for i in sorted(ours)])
        for one in _not_by_topology(bench, [graded[i] for i in sorted(slow)]):
            if not _is_explained(one.transfer, named):
                named.append(set(one.transfer.ranks))
                yield _group_finding(bench, one)


def _is_explained(transfer: Transfer, named: Sequence[set[int]]) -> bool:
    return any(ranks.issubset(transfer.ranks) for ranks in named)


def _grade(bench: Bench, test: str, tolerance_pct: float) -> Iterator[_Graded]:
    """Each transfer at the largest size, where a link sets the pace, against groups of its shape and GPU models."""
    alike: dict[object, list[Transfer]] = defaultdict(list)
    for transfer in (transfer for transfer in bench.transfers if transfer.test == test):
        models = frozenset(bench.ranks[rank].gpu for rank in transfer.ranks)
        alike[len(transfer.ranks), transfer.nodes, models].append(transfer)
    for transfers in alike.values():
        largest_bytes = max(transfer.size_bytes for transfer in transfers)
        transfers = [transfer for transfer in transfers if transfer.size_bytes == largest_bytes]
        if len(transfers) == 1:
            continue
        speeds = sorted(transfer.busbw_gb_s for transfer in transfers)
        # One slow node of three spoils two thirds of the links between them, so there the upper quartile is usual.
        # Within a node it is the median: a few pairs may have a bridge that the others were never meant to have.
        usual = speeds[len(speeds) * 3 // 4 if transfers[0].nodes > 1 else len(speeds) // 2]
        for transfer in transfers:
            best_gb_s = transfer.busbw_gb_s * transfer.time_s / transfer.best_time_s  # a hiccup is not a fault
            yield _Graded(transfer, usual, best_gb_s < usual * (1 - tolerance_pct / 100))


def _links_by_suspect(bench: Bench, graded: Sequence[_Graded]) -> dict[_Suspect, set[int]]:
    """Each suspect's transfers. Of two suspects with the same links, the one listed first is named."""
    links: dict[_Suspect, set[int]] = defaultdict(set)
    for index, one in enumerate(graded):
        scope = "intra-node" if one.transfer.nodes == 1 else "inter-node"
        for rank in one.transfer.ranks:
            for who in (None, rank):
                for which in (scope, "all"):
                    links[_Suspect(bench.ranks[rank].host, who, which)].add(index)
    return links


def _not_by_topology(bench: Bench, slow: Sequence[_Graded]) -> list[_Graded]:
    """The slow links, but for a node whose GPUs all have as many slow partners: that is two sockets, or a mesh."""
    inner = [one for one in slow if one.transfer.test == "pairwise" and one.transfer.nodes == 1]
    partners = Counter(rank for one in inner for rank in one.transfer.ranks)
    counts: dict[str, list[int]] = defaultdict(list)
    for rank in bench.ranks:
        counts[rank.host].append(partners[rank.rank])
    even = {host for host, each in counts.items() if len(each) > 2 and len(set(each)) == 1}
    by_design = {id(one) for one in inner if bench.host_of(one.transfer.ranks) in even}
    return [one for one in slow if id(one) not in by_design]


def _suspect_finding(bench: Bench, suspect: _Suspect, links: Sequence[_Graded]) -> Finding:
    who = f"Node {suspect.host}" if suspect.rank is None else f"Rank {suspect.rank} on {suspect.host}"
    kind = "slow-node" if suspect.rank is None else "slow-rank"
    noun = "pairs" if links[0].transfer.test == "pairwise" else "groups"
    lead = f"All {len(links)} of its {noun}{_SCOPES[suspect.scope]} are slow. "
    typical = sorted(links, key=lambda one: one.transfer.busbw_gb_s / one.usual_gb_s)[len(links) // 2]
    return _finding(kind, f"{who} is slow", lead, typical, suspect.host, {"rank": suspect.rank})


def _group_finding(bench: Bench, one: _Graded) -> Finding:
    ranks, host = one.transfer.ranks, bench.host_of(one.transfer.ranks)
    is_pair = one.transfer.test == "pairwise"
    if host and len(ranks) == sum(rank.host == host for rank in bench.ranks):
        return _finding("slow-node", f"Node {host} is slow", "Its ranks are slow together. ", one, host, {"rank": None})
    kind, noun = ("slow-pair", "pair") if is_pair else ("slow-group", "group")
    title = f"A slow {noun}: {rank_list(bench, ranks)}"
    return _finding(kind, title, "", one, host, {"ranks": ",".join(map(str, ranks))})


def _finding(kind: str, title: str, lead: str, one: _Graded, host: str | None, who: Evidence) -> Finding:
    transfer, speed = one.transfer, one.transfer.busbw_gb_s
    message = (
        f"{lead}In {transfer.test} at {size_label(transfer.size_bytes)}, busbw is {speed:,.4g} GB/s: "
        f"{speed / one.usual_gb_s:.0%} of the {one.usual_gb_s:,.4g} GB/s that is usual here."
    )
    evidence = {**who, "test": transfer.test, "busbw_gb_s": speed, "peers": one.usual_gb_s}
    return Finding(kind, "warn", title, message, _ACTIONS[kind], subject=host, evidence=evidence)
