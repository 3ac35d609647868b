"""What passes between the monitor and the sampler.

To the sampler: its SamplerConfig as one JSON line, then single bytes, STOP or LOAD_BEGINS. From it: JSON lines, each a
list of messages, such as one poll's. A Reading is an array; any other message is an object under its class's name.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpucal_flow.model.conditions import NodeCondition
from gpucal_flow.model.hardware import Event, Host
from gpucal_flow.model.plain import from_plain, to_plain
from gpucal_flow.model.reading import CallTimes, Inspection, Inventory, Message, Reading, Topology

ANY = "*"
STOP, LOAD_BEGINS = b"S", b"L"


@dataclass(frozen=True)
class SetAside:
    """A call that the sampler must not make. `call` or `gpu` may be ANY."""

    call: str
    gpu: str


@dataclass(frozen=True)
class SamplerConfig:
    """The sampler's first line of input."""

    task_pid: int
    origin_s: float
    """The run's start on the monotonic clock, which all processes share."""
    interval_s: float
    simulate: str | None = None
    breadcrumb_fd: int | None = None
    known: dict[str, str] = field(default_factory=dict)
    set_aside: list[SetAside] = field(default_factory=list)
    time_calls: bool = False
    is_check: bool = False
    """A check wants the slow readings, the condition and the processes all the time."""


_KINDS: dict[str, type[Message]] = {
    kind.__name__: kind for kind in (Inventory, Topology, Inspection, Host, NodeCondition, Event, CallTimes)
}


def pack(messages: Iterable[Message]) -> bytes:
    items = [m if isinstance(m, Reading) else {type(m).__name__: to_plain(m)} for m in messages]
    return json.dumps(items, separators=(",", ":")).encode() + b"\n"


def unpack(lines: bytes) -> Iterator[Message]:
    for item in itertools.chain.from_iterable(json.loads(b"[%b]" % b",".join(lines.splitlines()))):
        if isinstance(item, list):
            yield Reading(*item)
        else:
            ((name, fields),) = item.items()
            yield from_plain(_KINDS[name], fields)
