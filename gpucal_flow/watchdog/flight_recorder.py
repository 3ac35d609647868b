"""What one rank's PyTorch flight recorder says: what it has completed, and what it waits in.

NCCL's marks an entry "completed". gloo's only retires it, leaves out sends and receives, and lists no group's members.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpucal_flow.model.hang import MAX_RANKS, Collective, RankState
from gpucal_flow.model.plain import from_plain
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.wording import clipped, printable

MAX_ENTRIES = 200_000
DEFAULT_GROUP = "0"
# Such as "nccl:all_reduce", or "nccl:recv 3<-0", whose numbers are places in the group.
_NAME = re.compile(r"(?:\w+:)?_?(?P<name>\w{0,64})(?: \d+(?:->|<-)(?P<peer>\d{1,9}))?")


@dataclass(frozen=True)
class _DumpedEntry:
    """The keys that we use. `seq_id` is from before PyTorch 2.4."""

    profiling_name: str = ""
    process_group: list[str] = field(default_factory=list)
    collective_seq_id: int | None = None
    seq_id: int | None = None
    is_p2p: bool = False
    state: str = ""
    retired: bool = False


@dataclass(frozen=True)
class _GroupConfig:
    ranks: str = ""


class FlightRecord(NamedTuple):
    state: RankState
    groups: dict[str, list[int]]
    """The members of each of its groups, where it lists them."""
    world_size: int
    """At least."""
    last: Collective | None
    """The last that it entered, completed or not."""
    entry: Mapping[str, Any]
    """That of its oldest wait, or else its last, as it was dumped."""


def read_record(rank: int, dump: object) -> FlightRecord:
    """Raises GpucalError if it is not a dump."""
    if not isinstance(dump, dict) or not dump.keys() & {"entries", "pg_config"}:
        raise GpucalError('it is not a flight-recorder dump: it has no "entries"')
    dumped = dump.get("entries", [])
    if isinstance(dumped, list) and len(dumped) > MAX_ENTRIES:
        raise GpucalError(f"it has over {MAX_ENTRIES:,} entries")
    entries, groups = from_plain(list[_DumpedEntry], dumped, "entries"), _groups(dump.get("pg_config", {}))
    waits: dict[str, tuple[Collective, int]] = {}
    completed: dict[str, int] = {}
    collective = None
    for index, entry in enumerate(entries):
        group = clipped(entry.process_group[0], 64) if entry.process_group else DEFAULT_GROUP
        collective = _collective(entry, group, groups.get(group, []))
        is_done = entry.retired or entry.state == "completed"
        if is_done and collective.name == "coalesced":  # the entries that it gathered are never marked
            waits.pop(group, None)
        if group not in waits:
            if collective.seq is not None:
                completed[group] = collective.seq if is_done else collective.seq - 1
            if not is_done:
                waits[group] = collective, index
    shown = next((index for _, index in waits.values()), -1)
    return FlightRecord(
        RankState(rank, [wait for wait, _ in waits.values()], completed),
        {name: members for name, members in groups.items() if name},
        max((max(members, default=-1) for members in groups.values()), default=-1) + 1,
        collective,
        dumped[shown] if dumped else {},
    )


def _collective(entry: _DumpedEntry, group: str, members: list[int]) -> Collective:
    found = _NAME.match(entry.profiling_name)
    name = printable(found["name"] if found else "") or "a collective"
    if entry.is_p2p or name in ("send", "recv"):
        place = int(found["peer"]) if found and found["peer"] else len(members)
        return Collective(name, group, peer=members[place] if place < len(members) else None)
    return Collective(name, group, entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id)


def _groups(config: object) -> dict[str, list[int]]:
    """Members come as text, such as "[0, 4]"."""
    groups = {}
    for name, group in from_plain(dict[str, _GroupConfig], config, "pg_config").items():
        groups[clipped(name, 64)] = members = [int(rank[:10]) for rank in re.findall(r"[0-9]+", group.ranks)]
        if max(members, default=0) >= MAX_RANKS or len(members) > MAX_RANKS:
            raise GpucalError(f"pg_config has over {MAX_RANKS:,} ranks")
    return groups
