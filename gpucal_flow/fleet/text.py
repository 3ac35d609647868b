"""A FleetReport as lines for a terminal or a task's log, and as Markdown for a ticket."""

import re

from gpucal_flow.fleet.view import FindingGroup, FleetReport
from gpucal_flow.model.findings import Status
from gpucal_flow.report.view import Section
from gpucal_flow.util.wording import printable

# What could start markup, a link, an entity or a table's next cell. An underscore inside a word cannot.
_MARKUP = re.compile(r"[\\`*<>\[\]|&~$@]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.")


def fleet_lines(report: FleetReport) -> list[tuple[Status | None, str]]:
    """The lines, each with the status that a terminal may colour it by."""
    lines: list[tuple[Status | None, str]] = [(None, ", ".join([report.title, *report.facts]))]
    if report.simulated:
        lines.append(("warn", report.simulated))
    lines.append((report.status, f"{report.headline} {report.exclude}".rstrip()))
    for group in report.troubles:
        lines.append((group.note.status, f"[{group.note.status}] {_sentence(group)}"))
        lines += [(None, f"  also: {sign}") for sign in group.note.also]
        if group.note.action:
            lines.append((None, f"  -> {group.note.action}"))
    return [(status, printable(line)) for status, line in lines]


def fleet_markdown(report: FleetReport) -> str:
    blocks = [f"# {report.title}: {report.status}", _text(" · ".join(report.facts))]
    blocks += [f"> **{report.simulated}**"] if report.simulated else []
    blocks.append(f"**{report.headline}**")
    blocks += [f"    {printable(report.exclude)}"] if report.exclude else []
    values = [f"{tile.value} ({tile.note})" if tile.note else tile.value for tile in report.tiles]
    blocks.append(_table(Section("", [tile.label for tile in report.tiles], [values])))
    if report.troubles:
        blocks += ["## Findings", "\n".join(map(_bullet, report.troubles))]
    for table in report.tables:
        blocks += [f"## {table.title}", _table(table)]
    return "\n\n".join(blocks) + "\n"


def _sentence(group: FindingGroup) -> str:
    return f"{group.nodes}{': ' if group.nodes else ''}{group.note.title}. {group.note.message}"


def _bullet(group: FindingGroup) -> str:
    note = group.note
    # In a code span a node list needs no backslashes, so it can be copied from the raw file too.
    nodes = f" `{printable(group.nodes).replace('`', '')}`" if group.nodes else ""
    action = f" → {_text(note.action)}" if note.action else ""
    return f"- **{note.status}**{nodes}: {_text(note.title)}. {_text(note.message)}{action}"


def _table(section: Section) -> str:
    rows = [section.columns, ["---"] * len(section.columns), *section.rows]
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
