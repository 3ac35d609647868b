"""The view model. Renderers draw it and decide nothing.

It is stored beside the profile in cards and XCom values, where a later release's page may draw it:
add fields freely, but never change what one means.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gpucal_flow.model.findings import Status
from gpucal_flow.model.series import Series

_T = TypeVar("_T")


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    note: str = ""
    status: Status | None = None
    id: str | None = None
    """Set on those that Airflow's tab lists for each task: "busy", "peak-memory" and "energy"."""
    link: str | None = None
    """The id of one of the payload's "pages", like every link here."""


@dataclass(frozen=True)
class Note:
    """A finding, or several alike, as it is shown."""

    status: Status
    title: str
    message: str
    action: str | None = None
    blame: str | None = None
    in_headline: bool = False
    """The headline says its title, so it is not said again."""
    cost: str | None = None
    also: list[str] = field(default_factory=list)
    """The other findings that are signs of the same cause."""
    link: str | None = None
    key: str | None = None
    """Stays the same through a live page's updates, as its title does not."""


def headlined(notes: Sequence[Note]) -> list[Note]:
    """The notes of a Report whose headline says the first one's title."""
    return [replace(note, in_headline=place == 0) for place, note in enumerate(notes)]


@dataclass(frozen=True)
class Limit:
    value: float
    label: str


@dataclass(frozen=True)
class Chart:
    """Names its series instead of holding them: a line for each GPU, or for each of the host's metrics."""

    title: str
    unit: str
    scope: str
    """"gpu" or "host"."""
    metrics: list[str]
    names: list[str] = field(default_factory=list)
    """The legend of a host chart."""
    scale: float = 1.0
    """From the stored unit to `unit`."""
    top: float | None = None
    limit: Limit | None = None
    spread: Series | None = None
    """Of a job with too many GPUs for a line each: the lowest, the median and the highest of their means."""


@dataclass(frozen=True)
class Mark:
    t_s: float
    end_s: float | None
    text: str
    is_fault: bool = True


@dataclass(frozen=True)
class Section:
    title: str
    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    code: str | None = None
    links: list[str | None] = field(default_factory=list)
    """For the first cell of each row."""


def table_of(title: str, columns: Mapping[str, Callable[[_T], str | None]], items: Sequence[_T]) -> Section:
    """A column with nothing in it is left out."""
    cells = {name: column for name, say in columns.items() if any(column := [say(item) for item in items])}
    return Section(title, list(cells), [[c or "\N{EN DASH}" for c in row] for row in zip(*cells.values(), strict=True)])


@dataclass(frozen=True)
class Share:
    """One part of a bar."""

    label: str
    share: float
    text: str


@dataclass(frozen=True)
class Bar:
    title: str
    parts: list[Share]


@dataclass(frozen=True)
class Band:
    """A region that the user marked."""

    name: str
    spans_s: list[list[float]]


@dataclass(frozen=True)
class CodeRow:
    """A line of the user's that ran while the GPUs idled."""

    place: str
    """Such as "flow.py:48"."""
    text: str
    about: str
    """The kind of wait, and the library call beneath the line."""
    time: str
    cost: str | None
    when: list[float]
    """For equal parts of the run, how much of each it left the GPUs idle, from 0 to 1."""


@dataclass(frozen=True)
class StackRow:
    """The ranks of a hung job that are at one place."""

    who: str
    where: str
    frames: list[str]
    """As a traceback lists them, the innermost last."""
    is_culprit: bool = False


@dataclass(frozen=True)
class NextTime:
    sentence: str
    details: Section


@dataclass(frozen=True)
class Report:
    title: str
    facts: list[str]
    simulated: str | None
    """The warning that every output of a simulated run carries."""
    status: Status
    headline: str
    tiles: list[Tile]
    notes: list[Note]
    gpu_labels: list[str]
    lead_charts: list[Chart]
    charts: list[Chart]
    marks: list[Mark]
    tables: list[Section]
    folded: list[Section]
    phases: list[Share] = field(default_factory=list)
    bands: list[Band] = field(default_factory=list)
    next_time: NextTime | None = None
    error: str | None = None
    """What the work ended with, if it failed."""
    phases_title: str = "The mean step"
    memory_bar: Bar | None = None
    idle_lines: list[CodeRow] = field(default_factory=list)
    stacks: list[StackRow] = field(default_factory=list)
    outliers: list[int] | None = None
    """Where the charts have a `spread`, the indices of the only GPUs that get a line."""
