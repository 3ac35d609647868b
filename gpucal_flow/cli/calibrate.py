"""gpucal calibrate: measure the real job for a few steps."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from gpucal_flow.cli import output
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.sizing.estimate.calibrate import Trial, run_trial
from gpucal_flow.sizing.estimate.calibration import Calibration
from gpucal_flow.storage.files import write_json
from gpucal_flow.util.arguments import as_count, as_number
from gpucal_flow.util.wording import brief, counted, dollars, duration

_NOT_CALIBRATED = 1
# The first three steps are not timed.
_MIN_STEPS = 5
_DEFAULTS = {"steps": 20, "timeout": 900, "interval": 0.25}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--total-steps", metavar="N", help="Project the time and cost of N steps.")
@click.option("--price-per-hour", metavar="USD", help="The price of all that CMD holds.  [default: the catalogue's]")
@click.option(
    "--steps",
    type=click.IntRange(_MIN_STEPS),
    metavar="N",
    help=f"The fewest optimizer steps to wait for.  [default: {_DEFAULTS['steps']}]",
)
@click.option("--timeout", metavar="SECONDS", help=f"Give up after this long.  [default: {_DEFAULTS['timeout']}]")
@click.option("--interval", metavar="SECONDS", help=f"Time between readings.  [default: {_DEFAULTS['interval']}]")
@click.option("--out", type=output.FILE, help="Write the profile here, for gpucal pick or gpucal report.")
@output.json_option
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARGS]...")
def calibrate(
    total_steps: str | None,
    price_per_hour: str | None,
    out: Path | None,
    as_json: bool,
    command: tuple[str, ...],
    **options: object,
) -> int:
    """Run CMD until its steps and its memory have settled, then stop it. Exits with 1 if they never do."""
    defaults = {name: value for name, value in _DEFAULTS.items() if options[name] is None}
    options |= defaults
    timeout_s = as_number("timeout", options["timeout"], 0.1, 7 * 86_400)
    projected_steps = None if total_steps is None else as_count("--total-steps", total_steps, 10**12, lowest=1)
    trial = Trial(int(str(options["steps"])), timeout_s, projected_steps)
    settings = resolve_settings(options["interval"], price_per_hour=price_per_hour)
    output.require_writable("--out", out)

    stdout = sys.stderr.fileno() if as_json else None  # with --json, standard output is ours alone
    with _signals_noted() as signals:
        result, profile = run_trial(command, trial, settings, lambda: bool(signals), stdout)
    try:
        if out:
            with output.writing(out):
                write_json(out, profile.to_dict())
    finally:  # a full disk must not lose the result too
        if as_json:
            output.print_json(result.to_dict() | {"defaults": defaults})
        else:
            _show(result, defaults)
    return 128 + signals[0] if signals else 0 if result.calibrated else _NOT_CALIBRATED


@contextlib.contextmanager
def _signals_noted() -> Iterator[list[int]]:
    """We must outlive the signal, to stop the job."""
    signals: list[int] = []

    def note(number: int, frame: object) -> None:
        signals.append(number)

    with contextlib.ExitStack() as restore:
        for number in (getattr(signal, name) for name in ("SIGHUP", "SIGINT", "SIGTERM") if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield signals


def _show(result: Calibration, defaults: dict[str, float]) -> None:
    if result.simulated:
        output.say("Simulated: the GPU's readings are not from real hardware.", "yellow")
    if result.calibrated:
        output.say(f"Calibrated by measuring {counted(result.steps, 'step')}.", "bold")
    else:
        output.say(f"Not calibrated: {result.reason}.", "yellow")
    for line in _figures(result):
        output.say(line)
    if defaults:
        output.say("Defaults used: " + " ".join(f"--{name} {value:g}" for name, value in defaults.items()))


def _figures(result: Calibration) -> Iterator[str]:
    so_far = "" if result.calibrated else " so far"
    sizes = {"on the card": result.peak_gib, "of tensors": result.allocated_gib}
    if peaks := ", ".join(f"{size:.1f} GiB {what}" for what, size in sizes.items() if size is not None):
        provision = f" Provision {result.required_gib:.1f} GiB for each GPU." if result.required_gib else ""
        yield f"Peak memory{so_far}: {peaks}.{provision}"
    if result.step_s and result.mean_step_s:
        start = f", after {duration(result.startup_s)} to start" if result.startup_s else ""
        yield f"Step time{so_far}: {brief(result.step_s)} (mean {brief(result.mean_step_s)}){start}."
    if result.total_steps and result.projected_s:
        cost = "; give --price-per-hour for the cost"
        if result.projected_usd is not None and result.usd_per_hour is not None:
            cost = (
                f" and {dollars(result.projected_usd)}, at ${result.usd_per_hour:,.2f} an hour ({result.price_source})"
            )
        yield f"Projected for {counted(result.total_steps, 'step')}: {duration(result.projected_s)}{cost}."
    if not result.steps:
        yield "Steps are those of torch's optimizers. In any other loop, call gpucal_flow.step() after each."
    yield from result.notes
