"""gc.history, and RunHistory: the public object over many runs."""

from datetime import date, timedelta
from pathlib import Path
from typing import Any

from gpucal_flow.model.plain import to_plain
from gpucal_flow.report.page import LAYOUT_ASSETS, framed, render_page
from gpucal_flow.runs.gathering import as_time, gather
from gpucal_flow.runs.history.model import FORMAT, VERSION, HistoryRecord
from gpucal_flow.runs.history.rollup import roll_up
from gpucal_flow.runs.history.text import Line, history_csv, history_lines
from gpucal_flow.runs.history.view import history_report

_STATIC = Path(__file__).absolute().parent / "static"
_ASSETS = (*LAYOUT_ASSETS, "scales.js", *(str(_STATIC / name) for name in ("history.css", "trend.js", "history.js")))


def history(*sources: object, since: str | date | timedelta | None = None) -> "RunHistory":
    """Rank the steps of many runs by the GPU time that they wasted, with each one's trend and what to ask for.

    :param sources: flows (`"TrainFlow"`, `"TrainFlow/train"`), folders of profiles, Airflow's URL, or profiles; by
        default, every Metaflow flow
    :param since: only tasks that began after this: an age such as `"7d"`, a date or a time
    """
    each = [one for source in sources for one in (source if isinstance(source, (list, tuple)) else [source])]
    start = as_time("since", since)
    return RunHistory(roll_up(gather(each if sources else None, start)))


class RunHistory:
    """What many runs held, wasted and cost. Get one from `gpucal_flow.history()`."""

    def __init__(self, record: HistoryRecord) -> None:
        self._record = record

    @property
    def steps(self) -> list[dict[str, Any]]:
        """A dict for each step, the most idle first, as in [the JSON](history.md#json)."""
        return list(to_plain(self._record.steps))

    def to_dict(self) -> dict[str, Any]:
        """The whole history in plain JSON types, as `gpucal history --json` prints it."""
        return {"format": FORMAT, "version": VERSION, **to_plain(self._record)}

    def to_csv(self) -> str:
        """A row for each step. No cell is a formula to a spreadsheet."""
        return history_csv(self._record)

    def to_html(self) -> str:
        """One page with charts, which needs no network."""
        return history_page(self._record)

    def __str__(self) -> str:
        return "\n".join(line for _, line in lines_of(self))

    def __repr__(self) -> str:
        simulated = ", simulated" if self._record.simulated else ""
        return f"<RunHistory: {len(self._record.steps):,} steps, {self._record.runs:,} runs{simulated}>"

    def _repr_html_(self) -> str:
        return framed(self.to_html())


def history_page(record: HistoryRecord, periods: dict[str, bool] | None = None) -> str:
    """`periods` is for a server: each value of its `since`, and whether this page is that one's."""
    payload = {"format": f"{FORMAT}-view", "report": to_plain(history_report(record)), "periods": periods or {}}
    return render_page(payload, assets=_ASSETS)


def lines_of(history: RunHistory) -> list[Line]:
    return history_lines(history_report(history._record))
