"""gpucal pick: the cheapest machine that a job fits on."""

from typing import Any

import click

from gpucal_flow.cli import output
from gpucal_flow.sizing.pick import run


@click.command()
@click.argument("evidence", nargs=-1)
@click.option("--step", metavar="NAME", help="The step to size, where the evidence has several.")
@click.option("--vram-gib", metavar="G", help="The memory that the job uses on each GPU.")
@click.option("--headroom-pct", metavar="P", help="Add this much to it.  [default: 5 with --vram-gib]")
@click.option("--gpus", metavar="N", help="The fewest GPUs in one instance.  [default: as sized, or 1]")
@click.option("--gpu", multiple=True, metavar="NAME", help="Only this GPU, such as A100 or a100-80gb. May be repeated.")
@click.option("--provider", multiple=True, metavar="NAME", help="aws, gcp, azure, lambda, runpod or vast. Likewise.")
@click.option("--exclude", multiple=True, metavar="NAME", help="A provider, GPU, instance or region. Likewise.")
@click.option("--bf16/--no-bf16", default=None, help="Whether the GPU must have bf16.  [default: if the job uses it]")
@click.option("--min-compute-capability", metavar="X.Y", help="Such as 8.9.")
@click.option("--min-cpus", metavar="N", help="The host's vCPUs.")
@click.option("--min-ram-gib", metavar="G", help="The host's memory.")
@click.option("--spot/--no-spot", default=None, help="Count spot prices too.  [default: no]")
@click.option("--max-usd-per-hour", metavar="USD", help="For the whole instance.")
@click.option("--budget-usd", metavar="USD", help="For the whole run. Needs a measured step time.")
@click.option("--deadline-hours", metavar="H", help="For the whole run. Needs a measured step time.")
@click.option("--total-steps", metavar="N", help="The length of a run.  [default: the profile's]")
@click.option("--rank", metavar="hour|cost|speed", help="Price an hour, cost a run, or run time.  [default: hour]")
@click.option("--prices", type=output.FILE, help="Your own fleet and rates, as CSV, in place of the shipped table.")
@click.option("--live", is_flag=True, help="Fetch today's prices through gpuhunt.")
@click.option("--timeout-s", metavar="S", help="How long --live may take.  [default: 30]")
@output.json_option
def pick(evidence: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Rank the machines that a job fits on. Exits with 1 when none does.

    EVIDENCE is the JSON of gpucal estimate, measurements, or both. "-" is standard input. Measurements are profiles, a
    folder of them, the JSON of gpucal history, a step's history (TrainFlow/train) or a run (TrainFlow/latest).
    """
    result = run.pick(*("/dev/stdin" if source == "-" else source for source in evidence), **options)
    if as_json:
        output.print_json(result.to_dict())
    else:
        for line in str(result).splitlines():
            output.say(line)
    return 0 if result.candidates else 1
