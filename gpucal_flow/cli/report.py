"""gpucal report: show a saved profile."""

import io
from pathlib import Path

import click

from gpucal_flow.api.loading import load
from gpucal_flow.api.result import redacted, report_of
from gpucal_flow.cli import output
from gpucal_flow.record.errors import GpucalError
from gpucal_flow.stores.files import write_atomically


@click.command()
@click.argument("source")
@click.option("--html", type=output.FILE, help="Write the report as one offline page.")
@click.option("--png", type=output.FILE, help="Write the charts as an image.")
@click.option("--pdf", type=output.FILE, help="Write the charts as a PDF.")
@click.option("--redact", "hide_names", is_flag=True, help="Hash UUIDs and the host's name, for sharing.")
@output.json_option
def report(source: str, html: Path | None, png: Path | None, pdf: Path | None, hide_names: bool, as_json: bool) -> None:
    """Show SOURCE: a saved profile, or a Metaflow task such as TrainFlow/812/train/3."""
    profile = redacted(load(source)) if hide_names else load(source)
    for path in (html, png, pdf):
        if path and path.exists() and Path(source).exists() and path.samefile(source):
            raise GpucalError(f"{path} is the profile itself, and would be overwritten")
    if html:
        with output.writing(html):
            write_atomically(html, profile.to_html().encode())
    for kind, path in (("png", png), ("pdf", pdf)):
        if path:
            image = io.BytesIO()
            profile.plot().savefig(image, format="pdf" if path.suffix.lower() == ".pdf" else kind, dpi=110)
            with output.writing(path):
                write_atomically(path, image.getvalue())
    if as_json:
        output.print_json(profile.to_dict())
    else:
        view = report_of(profile)
        output.print_summary(view)
        for table in view.tables:
            output.print_table(table)
