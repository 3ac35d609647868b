"""gpucal report: show a saved profile, a log, or a whole Metaflow run."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import click

from gpucal_flow.cli import output
from gpucal_flow.loading import load
from gpucal_flow.multinode.run import merge
from gpucal_flow.report.view import Report
from gpucal_flow.result import Profile, recording_of, redacted, report_of
from gpucal_flow.runs.flow_run import load_run
from gpucal_flow.storage.files import write_atomically
from gpucal_flow.util.errors import GpucalError


class Reportable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...
    def to_html(self) -> str: ...


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--html", type=output.FILE, help="Write the report as one offline page.")
@click.option("--png", type=output.FILE, help="Write the charts as an image.")
@click.option("--pdf", type=output.FILE, help="Write the charts as a PDF.")
@click.option("--columns", metavar="NAMES", help="A log's columns, as given to nvidia-smi's --query-gpu.")
@click.option("--interval", metavar="SECONDS", help="The time between the polls of a log that has no timestamps.")
@click.option("--redact", "hide_names", is_flag=True, help="Hash UUIDs and the host's and user's names; blank secrets.")
@output.json_option
def report(
    sources: tuple[str, ...],
    html: Path | None,
    png: Path | None,
    pdf: Path | None,
    hide_names: bool,
    as_json: bool,
    **log: Any,
) -> None:
    """Show SOURCE: a saved profile, an nvidia-smi log, a Metaflow task (TrainFlow/812/train/3) or a whole run.

    A folder is read as PyTorch's flight-recorder dumps. Several profiles are
    taken as the nodes of one job, and shown as one.
    """

    def prepared(profile: Profile) -> Profile:
        return redacted(profile) if hide_names else profile

    refuse_to_overwrite(sources, [html, png, pdf])
    if len(sources) == 1 and not any(log.values()) and (run := load_run(sources[0], prepared)):
        if png or pdf:
            raise GpucalError(f"--png and --pdf draw one task: name one, as in {run.to_dict()['tasks'][0]['task']}")
        show(run, run.view(), html, as_json)
        return
    profile = prepared(load(sources[0], **log) if len(sources) == 1 else _merged(sources, log))
    for kind, path in (("png", png), ("pdf", pdf)):
        if path:
            image = io.BytesIO()
            profile.plot().savefig(image, format="pdf" if path.suffix.lower() == ".pdf" else kind, dpi=110)
            with output.writing(path):
                write_atomically(path, image.getvalue())
    show(profile, report_of(profile), html, as_json)
    if not as_json and (notes := recording_of(profile).driver.notes):
        output.say()
        output.say(" ".join(notes), "dim")


def _merged(sources: Sequence[str], log: dict[str, Any]) -> Profile:
    return merge([load(source, **log) for source in sources] if any(log.values()) else sources)


def show(result: Reportable, view: Report, html: Path | None, as_json: bool) -> None:
    if html:
        with output.writing(html):
            write_atomically(html, result.to_html().encode())
    if as_json:
        output.print_json(result.to_dict())
    else:
        output.print_summary(view)
        for table in view.tables:
            output.print_table(table)


def refuse_to_overwrite(sources: Sequence[str], paths: Sequence[Path | None]) -> None:
    for path in filter(None, paths):
        if path.is_file() and any(os.path.isfile(source) and path.samefile(source) for source in sources):  # noqa: PTH113
            raise GpucalError(f"{path} is what is being read, and would be overwritten")
