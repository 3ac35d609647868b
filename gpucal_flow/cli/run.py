"""gpucal run: profile a command."""

import os
import sys
from pathlib import Path

import click

from gpucal_flow.cli import output
from gpucal_flow.command.command_line import task_name
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.result import Profile, report_of
from gpucal_flow.session import Session
from gpucal_flow.sinks.files import html_file, json_file, xcom_file
from gpucal_flow.sinks.sink import FunctionSink
from gpucal_flow.storage.files import is_stream
from gpucal_flow.wrapper.watched_command import WatchedCommand


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", type=output.FILE, help="Write the profile here, as JSON; kept current while CMD runs.")
@click.option("--html", type=output.FILE, help="Write the report here, as one offline page.")
@click.option("--xcom", type=output.FILE, help="Write a profile small enough for an Airflow XCom value here.")
@click.option("--samples", type=output.FILE, help="Stream every reading to this CSV file.")
@click.option("--interval", metavar="SECONDS", help="Time between readings.  [default: 1]")
@click.option("--torch/--no-torch", default=None, help="Time PyTorch's steps and their phases.  [default: torch]")
@click.option("--price-per-hour", metavar="USD", help="The price of all that CMD holds.  [default: the catalogue's]")
@click.option("--flops-per-step", metavar="N", help="The work in one step of all ranks, for MFU.")
@click.option("--stacks/--no-stacks", default=None, help="Name the lines behind idle time or hangs.  [default: stacks]")
@click.option(
    "--hang-after", "hang_after_s", metavar="SECONDS", help="No progress for this long is a hang.  [default: 300]"
)
@click.option("--stop-on", multiple=True, metavar="hang|idle", help="Save the evidence, end CMD and exit with 124.")
@click.option(
    "--idle-after", "idle_after_s", metavar="SECONDS", help="How long is idle, for --stop-on.  [default: 1800]"
)
@click.option("--export", multiple=True, metavar="otlp|mlflow|wandb", help="Also send the metrics and findings there.")
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARGS]...")
def run(
    out: Path | None,
    html: Path | None,
    xcom: Path | None,
    samples: Path | None,
    interval: str | None,
    command: tuple[str, ...],
    **options: object,
) -> int:
    """Run CMD, watch its GPUs, and exit with its exit code."""
    settings = resolve_settings(interval, samples, **{name: value for name, value in options.items() if value != ()})
    for option, path in {"--out": out, "--html": html, "--xcom": xcom, "--samples": samples}.items():
        output.require_writable(option, path)
    watched = WatchedCommand(command, settings)
    sinks = [sink(path) for sink, path in ((json_file, out), (html_file, html)) if path]
    sinks.append(FunctionSink("the summary", lambda profile: _summarize(profile, watched), "inline"))
    if xcom:  # `--xcom /dev/stdout` must be the last line, and a file need not wait for a slow reader
        sinks.insert(len(sinks) if is_stream(xcom) else 0, xcom_file(xcom))
    session = Session(settings, Context(task=task_name(command)), sinks, is_command=True)
    return watched.run(session)


def _summarize(profile: Profile, watched: WatchedCommand) -> None:
    """Print the summary after all that the command wrote, on standard error: standard output is the command's."""
    watched.flush()
    try:
        output.print_summary(report_of(profile), stderr=True)
    except (OSError, SystemExit):  # nobody is listening, and what is left unwritten would change our exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
