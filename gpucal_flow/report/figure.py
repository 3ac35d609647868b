"""A Report as a still matplotlib figure, for notebooks and for PNG or PDF files."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gpucal_flow.model.recording import Recording
from gpucal_flow.model.series import Series
from gpucal_flow.report.text import summary_lines
from gpucal_flow.report.view import Chart, Report
from gpucal_flow.util.wording import clipped, printable

# The page's light palette, after Okabe and Ito.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a68d8", "#6b7280")
_TIME_UNITS = ((7200, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds"))
_WIDTH_IN, _ROW_IN, _LINE_IN = 12.0, 2.1, 0.2
_LINE_CHARACTERS = 150
# A "$" or a backslash in a name is text, whatever the user's matplotlibrc says.
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def draw_figure(recording: Recording, report: Report) -> Figure:
    """Made without pyplot, so that it needs no display and touches none of the user's state."""
    charts = [*report.lead_charts, *report.charts]
    texts = (clipped(line, 4 * _LINE_CHARACTERS) for _, line in summary_lines(report))
    lines = [part for text in texts for part in textwrap.wrap(text, _LINE_CHARACTERS)]
    rows = math.ceil(len(charts) / 2)
    figure = Figure(figsize=(_WIDTH_IN, rows * _ROW_IN + len(lines) * _LINE_IN + 0.5), layout="constrained")
    figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=10, **_AS_TEXT)
    seconds, unit = next((size, name) for from_s, size, name in _TIME_UNITS if recording.duration_s >= from_s)
    for position, chart in enumerate(charts):
        axes = figure.add_subplot(rows, 2, position + 1)
        drawn = _draw_chart(axes, chart, recording, report.outliers, seconds)
        for mark in report.marks:
            colour = "#b42318" if mark.is_fault else "#5b6573"
            axes.axvline(mark.t_s / seconds, color=colour, linewidth=0.8, linestyle=":")
        if position == 0 or len(chart.names) > 1:
            # Named afterwards, because matplotlib leaves out a label that starts with an underscore.
            legend = axes.legend(list(drawn), ["-"] * len(drawn), fontsize=7, ncols=4, framealpha=0.7)
            for text, name in zip(legend.get_texts(), drawn.values(), strict=True):
                text.set(text=printable(name), **_AS_TEXT)
        if position >= len(charts) - 2:
            axes.set_xlabel(unit)
    return figure


def _draw_chart(
    axes: Axes, chart: Chart, recording: Recording, outliers: list[int] | None, seconds: int
) -> dict[Line2D, str]:
    drawn = {}
    lines: list[tuple[str, Series | None]]
    if chart.scope == "gpu":
        devices = recording.devices if outliers is None else [recording.devices[index] for index in outliers]
        lines = [(device.label, device.series.get(chart.metrics[0])) for device in devices]
    else:
        lines = [(name, recording.host.series[key]) for name, key in zip(chart.names, chart.metrics, strict=True)]
    for index, (name, series) in enumerate([("Median and range", chart.spread), *lines], -1):  # the spread is grey
        if series is None:
            continue
        times = [min((i + 0.5) * series.step_s, recording.duration_s) / seconds for i in range(len(series.mean))]
        low, mean, high = (
            [math.nan if value is None else value * chart.scale for value in values]
            for values in (series.min, series.mean, series.max)
        )
        colour = _COLOURS[index % len(_COLOURS)]
        axes.fill_between(times, low, high, color=colour, alpha=0.15, linewidth=0)
        (line,) = axes.plot(times, mean, "." if len(mean) == 1 else "-", color=colour, linewidth=1.2)
        drawn[line] = name
    if chart.limit:
        axes.axhline(chart.limit.value * chart.scale, color="#6b7280", linewidth=0.8, linestyle="--")
    axes.set_title(f"{chart.title} ({chart.unit})", loc="left", fontsize=10)
    axes.set_xlim(0, max(recording.duration_s, 0.1) / seconds)
    axes.set_ylim(0, chart.top and chart.top * 1.03)
    axes.grid(axis="y", linewidth=0.4, alpha=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    return drawn
