"""The `gpucal` command: one thin file for each subcommand, and one place that catches errors."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from gpucal_flow.cli.check import check
from gpucal_flow.cli.doctor import doctor
from gpucal_flow.cli.report import report
from gpucal_flow.cli.run import run
from gpucal_flow.record.errors import GpucalError
from gpucal_flow.record.version import __version__
from gpucal_flow.record.wording import printable

BAD_USAGE = 2
INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, commands=[run, report, check, doctor])
@click.version_option(__version__, prog_name="gpucal")
def gpucal() -> None:
    """Is this GPU fit to use, and is the work using it well?"""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        sys.exit(gpucal.main(arguments or ["--help"], prog_name="gpucal", standalone_mode=False))
    except (GpucalError, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"gpucal: {printable(message)}", err=True)
        sys.exit(BAD_USAGE)
    except click.Abort:
        sys.exit(INTERRUPTED)
