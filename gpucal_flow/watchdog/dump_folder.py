"""A folder of PyTorch flight-recorder dumps, one a rank, as a profile."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpucal_flow.diagnosis.rules.hangs import hang as hang_rule
from gpucal_flow.model.findings import Evidence, Finding
from gpucal_flow.model.hang import MAX_RANKS, RankState, Stack, rank_list
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recording import Context, Driver, Recording
from gpucal_flow.result import Profile
from gpucal_flow.storage.plain_pickle import parse_pickle
from gpucal_flow.util.bounded import parse_json, read_file
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.wording import counted
from gpucal_flow.watchdog.evidence import Place, frames_of, hang_of, stacks_of
from gpucal_flow.watchdog.flight_recorder import DEFAULT_GROUP, FlightRecord, read_record

# PyTorch keeps 2,000 entries by default, which take a few MiB with their stacks.
MAX_DUMP_BYTES = 64 * 2**20
_HEAD_BYTES = 4096
_PICKLE = b"\x80"
_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|profiling_name|process_group")
_OF_WORLD = re.compile(r"(?i)([0-9]+)[-_]?of[-_]?([0-9]+)")
_RANK = (re.compile(r"(?i)(?<!local.)(?<!node.)rank[-_]?([0-9]+)"), _OF_WORLD, re.compile(r"([0-9]+)[^0-9]*$"))
_NO_READINGS = Driver("disabled", detail="flight-recorder dumps hold no readings")
_ALL_COMPLETED = (
    "No rank waits in a collective",
    "every collective that was entered has completed",
    "If the job hung, it was outside a collective. Run it under gpucal run for each rank's stack.",
)
_NO_ENTRIES = (
    "The flight recorder has no entries",
    "no collective was recorded",
    "Unless the job stopped before its first collective, the recorder was off: set TORCH_NCCL_TRACE_BUFFER_SIZE=2000.",
)


@dataclass(frozen=True)
class _DumpedFrame:
    filename: str = ""
    line: int = 0
    name: str = ""


@dataclass(frozen=True)
class _DumpedStack:
    frames: list[_DumpedFrame] = field(default_factory=list)


def load_dumps(folder: Path) -> Profile:
    """Raises GpucalError, with the file's name, for any dump that cannot be used."""
    read = {rank: _read(rank, folder, path) for rank, path in sorted(_dump_files(folder).items())}
    records = [record for record, _ in read.values()]
    world_size = max(max(read) + 1, *(record.world_size for record in records))
    groups = {name: members for record in records for name, members in record.groups.items()}
    states = [record.state for record in records]
    if not any(state.waits_in for state in states):
        states = _given_up(records, {DEFAULT_GROUP: list(read), **groups})
    hang = hang_of(None, states, groups, world_size)
    recording = Recording(context=Context(task=folder.absolute().name), driver=_NO_READINGS)
    if not any(state.waits_in for state in states):
        missing = [rank for rank in range(world_size) if rank not in read]
        return Profile(recording, [_no_hang(len(read), missing, any(record.last for record in records))])
    # A rank that waits in nothing has left no sign of where it is.
    stacks = [read[state.rank][1] for state in states if state.waits_in and read[state.rank][1].frames]
    recording = replace(recording, state="failed", hang=hang, stacks=stacks_of(stacks, hang))
    return Profile(recording, list(hang_rule(recording)))


def has_dumps(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(_begins_like_a_dump(head) for head in _heads(folder).values())
    return False


def _given_up(records: list[FlightRecord], groups: dict[str, list[int]]) -> list[RankState]:
    """A collective that timed out is retired like any other. It shows as a rank's last, which a peer never reached."""
    lowest: dict[str, int] = {}
    by_rank = {record.state.rank: record.state for record in records}
    for name in {name for state in by_rank.values() for name in state.completed}:
        peers = [by_rank[rank] for rank in groups.get(name, by_rank) if rank in by_rank]
        lowest[name] = min((one.completed[name] for one in peers if name in one.completed), default=0)
    states = []
    for state, last in ((record.state, record.last) for record in records):
        if last and last.group and last.seq and last.seq > lowest.get(last.group, last.seq):
            states.append(replace(state, waits_in=[last], completed={**state.completed, last.group: last.seq - 1}))
        else:
            states.append(state)
    return states


def _no_hang(count: int, missing: list[int], has_entries: bool) -> Finding:
    title, seen, action = _ALL_COMPLETED if has_entries else _NO_ENTRIES
    message = f"In {counted(count, 'dump')}, {seen}."
    message += f" There is no dump from {rank_list(missing)}." if missing else ""
    evidence: Evidence = {"missing_ranks": ",".join(map(str, missing))} if missing else {}
    return Finding("flight-recorder", "unknown", title, message, action, evidence=evidence, topic="usage")


def _read(rank: int, folder: Path, path: Path) -> tuple[FlightRecord, Stack]:
    try:
        data = read_file(folder / path, MAX_DUMP_BYTES, "flight-recorder dump")
        record = read_record(rank, _parse_json(data) if data.lstrip().startswith(b"{") else parse_pickle(data))
        frames = from_plain(_DumpedStack, record.entry).frames
    except GpucalError as error:
        raise GpucalError(f"{path}: {error}") from None
    places = (Place(frame.filename, frame.line, frame.name) for frame in frames)
    return record._replace(entry={}), Stack([rank], frames_of(places))


def _parse_json(data: bytes) -> object:
    try:
        return parse_json(data.decode(errors="replace"))
    except json.JSONDecodeError:
        raise GpucalError("it is cut short, or is not JSON") from None


def _dump_files(folder: Path) -> dict[int, Path]:
    """By rank, within the folder. A file is one if it begins like a dump, or is named like one that does."""
    heads = _heads(folder)
    dumps = [path for path, head in heads.items() if _begins_like_a_dump(head)]
    numbered = {path: parts for path in heads if (parts := _pattern_and_rank(path.name))}
    # If none begins like one, say what is wrong with those that were meant to be.
    meant = [path for path in numbered if heads[path].startswith(_PICKLE) or re.search("trace|rank|dump", path.name)]
    patterns = {numbered[path][0] for path in dumps or meant if path in numbered}
    found: dict[int, Path] = {}
    for path, (pattern, rank) in numbered.items():
        if pattern in patterns and found.setdefault(rank, path) != path:
            raise GpucalError(f"{found[rank]} and {path} are both of rank {rank}: keep one job's, named by global rank")
        if pattern in patterns and (of := _OF_WORLD.search(path.name)) and rank == int(of[1]) >= int(of[2]):
            raise GpucalError(f"{path}: ranks are counted from 0")
    if dumps and not found:
        raise GpucalError(f"{dumps[0]}: a dump's name must have its rank, as in nccl_trace_rank_3")
    if not found:
        raise GpucalError("it is a folder with no flight-recorder dumps. For many profiles, use gpucal history")
    return found


def _pattern_and_rank(name: str) -> tuple[str, int] | None:
    found = next(filter(None, (pattern.search(name) for pattern in _RANK)), None)
    return (re.sub(r"[0-9]+", "#", name), int(found[1])) if found and int(found[1]) < MAX_RANKS else None


def _begins_like_a_dump(head: bytes) -> bool:
    return head.lstrip().startswith((_PICKLE, b"{")) and bool(_KEYS.search(head))


def _heads(folder: Path) -> dict[Path, bytes]:
    """By their paths within the folder: of its own files, or if only its subfolders have dumps, of theirs."""

    def heads_of(paths: Iterable[Path]) -> dict[Path, bytes]:
        names = sorted(path.relative_to(folder) for path in paths if os.path.isfile(path))  # noqa: PTH113
        return {name: _head(folder / name) for name in names if not any(part[0] == "." for part in name.parts)}

    own = heads_of(folder.iterdir())
    if any(map(_begins_like_a_dump, own.values())):
        return own
    below = heads_of(folder.glob("*/*"))
    return below if any(map(_begins_like_a_dump, below.values())) else own


def _head(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:  # if it matters, reading it says why not
        return file.read(_HEAD_BYTES)
    return b""
