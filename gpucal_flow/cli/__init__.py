"""The `gpucal` command: one thin file for each subcommand, and one place that catches errors."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.wording import printable
from gpucal_flow.version import __version__

BAD_USAGE = 2
INTERRUPTED = 130
# Each is the function of that name in the module of that name.
COMMANDS = (
    "run",
    "report",
    "compare",
    "history",
    "lint",
    "check",
    "fleet",
    "bench",
    "estimate",
    "calibrate",
    "pick",
    "doctor",
)


class _OnDemand(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None


@click.group(cls=_OnDemand, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpucal")
def gpucal() -> None:
    """Is this GPU fit to use, is the work using it well, and which GPU should it ask for next time?"""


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
