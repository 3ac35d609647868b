"""gpucal history: which steps waste the most, over many runs."""

from pathlib import Path

import click

from gpucal_flow.cli import output
from gpucal_flow.cli.report import refuse_to_overwrite
from gpucal_flow.runs.gathering import as_time
from gpucal_flow.runs.history import result
from gpucal_flow.storage.files import write_atomically


@click.command()
@click.argument("sources", nargs=-1, metavar="[FLOW or FOLDER]...")
@click.option("--since", metavar="AGE", help="Only tasks that began since then, such as 7d, 12h or 2026-12-01.")
@click.option("--html", type=output.FILE, help="Write one offline page with charts.")
@click.option("--csv", type=output.FILE, help="Write a row for each step.")
@output.json_option
def history(sources: tuple[str, ...], since: str | None, html: Path | None, csv: Path | None, as_json: bool) -> None:
    """Rank the steps of many runs by their idle GPU time, with each one's trend and what to ask for.

    A source is a Metaflow flow (TrainFlow, or TrainFlow/train), a folder of profiles, or the URL of Airflow or of one
    of its DAGs. Without one, every Metaflow flow is read.
    """
    refuse_to_overwrite(sources, [html, csv])
    for option, path in (("--html", html), ("--csv", csv)):
        output.require_writable(option, path)
    found = result.history(*sources, since=as_time("--since", since))
    for path, text in ((html, found.to_html), (csv, found.to_csv)):
        if path:
            with output.writing(path):
                write_atomically(path, text().encode(errors="replace"))
    if as_json:
        output.print_json(found.to_dict())
    else:
        output.print_lines(result.lines_of(found))
