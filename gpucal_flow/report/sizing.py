"""The end of a card: what to ask for next time."""

import json
import math
from collections.abc import Callable, Sequence

from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Recording
from gpucal_flow.record.wording import counted
from gpucal_flow.report.view import Section
from gpucal_flow.sizing.advice import Advice, Amount, Cheaper, advise
from gpucal_flow.sizing.offers import hourly
from gpucal_flow.sizing.usage import DOUBTS

_DASH = "\N{EN DASH}"
_POD = """\
from kubernetes.client import models as k8s

executor_config={{"pod_override": k8s.V1Pod(spec=k8s.V1PodSpec(containers=[k8s.V1Container(
    name="base",
    resources=k8s.V1ResourceRequirements(requests={requests}, limits={limits}),
)]))}}"""


def next_time(recording: Recording, findings: Sequence[Finding]) -> tuple[str, Section] | None:
    """One sentence, and a table with the line to paste."""
    advice = advise(recording, findings)
    if advice is None:
        return None
    amounts = {"GPUs": advice.gpus, "GPU memory": advice.gpu_memory_gib, "CPUs": advice.cpus, "RAM": advice.ram_gib}
    rows = [_row(name, amount, " GiB" if name in ("GPU memory", "RAM") else "") for name, amount in amounts.items()]
    if advice.doubt == "gpu-out-of-memory" and (card_gib := advice.gpu_memory_gib.requested):
        rows[1][-1] = f"over {_figure(card_gib)} GiB"
    if cheaper := advice.cheaper:
        offer = cheaper.offer
        there = f"{hourly(offer.usd_per_hour)} on {offer.label} ({offer.priced_on})"
        rows.append(["List price an hour", hourly(cheaper.now_usd_per_hour), _DASH, there])
    write = _LINES_TO_PASTE.get(recording.context.orchestrator or "")
    code = write(advice, recording) if write else None
    sentence = _sentence(advice, has_request=bool(write or recording.context.requested_gpus))
    return sentence, Section("Next time", ["Next time", "Requested", "Used", "Suggested"], rows, code)


def _row(name: str, amount: Amount, unit: str) -> list[str]:
    figures = (amount.requested, amount.used, amount.suggested)
    return [name, *(_DASH if figure is None else _figure(figure) + unit for figure in figures)]


def _figure(number: float) -> str:
    return f"{number:,.1f}".removesuffix(".0")


def _sentence(advice: Advice, *, has_request: bool) -> str:
    """A log, or a command outside an orchestrator, has no request that we know of."""
    changes = _changes(advice)
    if advice.doubt:
        why = DOUBTS[advice.doubt]
        if changes:
            return f"Ask for {_listed(changes)}, and for no less of anything else: {why}."
        if advice.doubt == "running":  # a finding above may already say to ask for less
            return f"Too early to say: {why}."
        return f"{'Keep the request as it is' if has_request else 'Ask for no less than it had'}: {why}."
    if not advice.gpus.suggested:
        return "This step never used a GPU: run it without one, or move the work onto it."
    unchanged = "The request matches what was used" if has_request else "Ask for as many GPUs as it had"
    request = f"Ask for {_listed(changes)}" if changes else unchanged
    return f"{request}; {_saving(advice.cheaper)}." if advice.cheaper else f"{request}."


def _changes(advice: Advice) -> list[str]:
    wordings: list[tuple[Amount, Callable[[float], str]]] = [
        (advice.gpus, lambda gpus: counted(int(gpus), "GPU")),
        (advice.cpus, lambda cpus: counted(int(cpus), "CPU")),
        (advice.ram_gib, lambda gib: f"{_figure(gib)} GiB of RAM"),
    ]
    changes = [say(a.suggested) for a, say in wordings if a.suggested and a.suggested != a.requested]
    memory = advice.gpu_memory_gib
    if memory.requested and memory.suggested and memory.suggested > memory.requested:
        changes.insert(0, f"a card with more than {_figure(memory.requested)} GiB")
    return changes


def _saving(cheaper: Cheaper) -> str:
    offer, now = cheaper.offer, cheaper.now_usd_per_hour
    return (
        f"it would fit on the {offer.gpu.name}, which saves about {hourly(now - offer.usd_per_hour)} an hour "
        f"({1 - offer.usd_per_hour / now:.0%}) and breaks even if the run takes "
        f"{now / offer.usd_per_hour:.1f} times as long (we estimate {cheaper.slowdown.low:.1f} to "
        f"{cheaper.slowdown.high:.1f} times)"
    )


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _resources(advice: Advice, recording: Recording) -> str:
    ram_gib = advice.ram_gib.suggested
    values = {"gpu": advice.gpus.suggested, "cpu": advice.cpus.suggested, "memory": ram_gib and round(ram_gib * 1024)}
    return f"@resources({', '.join(f'{name}={value:.12g}' for name, value in values.items() if value is not None)})"


def _executor_config(advice: Advice, recording: Recording) -> str:
    vendor = "amd" if any(device.vendor == "amd" for device in recording.devices) else "nvidia"
    cpus, ram_gib = advice.cpus.suggested, advice.ram_gib.suggested
    host = {
        "cpu": cpus and f"{cpus:g}",
        "memory": ram_gib and (f"{ram_gib:.0f}Gi" if ram_gib % 1 == 0 else f"{math.ceil(ram_gib * 1024)}Mi"),
    }
    requests = {name: value for name, value in host.items() if value}
    limits = {f"{vendor}.com/gpu": f"{advice.gpus.suggested:g}"}
    return _POD.format(requests=json.dumps(requests), limits=json.dumps(limits))


_LINES_TO_PASTE = {"metaflow": _resources, "airflow": _executor_config}
