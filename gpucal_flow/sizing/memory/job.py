"""The options of an estimate: checked, completed with defaults, and split into phases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpucal_flow.record.arguments import as_flag, require_known
from gpucal_flow.record.errors import GpucalError
from gpucal_flow.sizing.memory import choices
from gpucal_flow.sizing.memory.architecture import Architecture
from gpucal_flow.sizing.memory.choices import as_size, choose, choose_several

MOST_BATCH = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Job:
    """One phase of work. The defaults here are the options' defaults."""

    method: str = "full"
    batch: int = 1
    seq: int = 2048
    precision: str = "bf16"
    quantization: str = "none"
    attention: str = "sdpa"
    gpus: int = 1
    sharding: str = "none"

    optimizer: str = "adamw"
    accumulation: int = 1
    checkpointing: str = "none"
    loss: str = "plain"
    compile: bool = False
    offload: tuple[str, ...] = ()

    lora_rank: int = 16
    """0 in a phase without adapters."""
    lora_targets: tuple[str, ...] = ("q", "k", "v", "o", "mlp")

    group_size: int = 8
    completion_length: int = 256

    @property
    def sequences(self) -> int:
        return self.batch * (self.group_size if self.method == "grpo" else 1)

    @property
    def length(self) -> int:
        return self.seq + (self.completion_length if self.method == "grpo" else 0)


@dataclass(frozen=True)
class Plan:
    phases: list[Job]
    settings: dict[str, Any]
    """Every option that some phase uses."""
    defaults: list[str]
    """Those of them that the caller left to us."""
    notes: list[str]


_READERS: dict[str, Callable[[object], Any]] = {
    "method": partial(choose_several, "method", known=choices.METHODS),
    "batch": partial(as_size, "batch", MOST_BATCH),
    "seq": partial(as_size, "seq", 100_000_000),
    "precision": partial(choose, "precision", known=choices.PRECISIONS),
    "quantization": partial(choose, "quantization", known=("none", *choices.QUANTIZATIONS)),
    "attention": partial(choose, "attention", known=choices.ATTENTIONS),
    "gpus": partial(as_size, "gpus", 100_000),
    "sharding": partial(choose, "sharding", known=choices.SHARDINGS),
    "optimizer": partial(choose, "optimizer", known=choices.OPTIMIZERS),
    "accumulation": partial(as_size, "accumulation", 100_000),
    "checkpointing": partial(choose, "checkpointing", known=choices.CHECKPOINTING),
    "loss": partial(choose, "loss", known=choices.LOSSES),
    "compile": partial(as_flag, "compile"),
    "offload": partial(choose_several, "offload", known=choices.OFFLOADS),
    "lora_rank": partial(as_size, "lora_rank", 65_536),
    "lora_targets": partial(choose_several, "lora_targets", known=choices.TARGETS),
    "group_size": partial(as_size, "group_size", 65_536),
    "completion_length": partial(as_size, "completion_length", 100_000_000),
}
OPTIONS = tuple(_READERS)
_OF_TRAINING = ("optimizer", "accumulation", "checkpointing", "loss", "compile", "offload")
_OF_ADAPTERS = ("lora_rank", "lora_targets")
_OF_GRPO = ("group_size", "completion_length")


def read_options(options: Mapping[str, object]) -> dict[str, Any]:
    """None means that an option was not given."""
    require_known("option", options, _READERS)
    return {name: _READERS[name](value) for name, value in options.items() if value is not None}


def plan(model: Architecture, given: Mapping[str, Any]) -> Plan:
    """`given` comes from `read_options`."""
    values = {name: getattr(Job, name) for name in OPTIONS} | _implied(model, given) | dict(given)
    wants_adapters = values["quantization"] != "none" or any(name in given for name in _OF_ADAPTERS)
    phases = [_phase(method, values, wants_adapters) for method in values["method"]]
    if "quantization" not in given and not model.quantization:  # what qlora implies is not for lora and full beside it
        phases = [replace(job, quantization="none") if job.method in ("full", "lora") else job for job in phases]
    for job in phases:
        _require_possible(model, job)
    used = [name for name in OPTIONS if any(_applies(name, job) for job in phases)]
    notes = [f"{name} was ignored: {' and '.join(values['method'])} has no use for it." for name in given.keys() - used]
    return Plan(phases, {name: values[name] for name in used}, [n for n in used if n not in given], sorted(notes))


def _implied(model: Architecture, given: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults that follow from the model, or from other options."""
    quantization = "nf4" if "qlora" in given.get("method", ()) else "none"
    if model.quantization and "quantization" not in given:
        try:
            quantization = _READERS["quantization"](model.quantization)
        except GpucalError as error:
            raise GpucalError(f"the config's quantization_config has an {error}") from None
    method = "lora" if any(name in given for name in _OF_ADAPTERS) else "full"
    return {
        "method": ("qlora" if given.get("quantization", quantization) != "none" else method,),
        "quantization": quantization,
        "attention": "eager" if model.soft_capped else Job.attention,
        "seq": min(Job.seq, model.positions or Job.seq),
    }


def _phase(method: str, values: dict[str, Any], wants_adapters: bool) -> Job:
    has_adapters = method in ("lora", "qlora") or (method == "grpo" and wants_adapters)
    return replace(Job(**values), method=method, lora_rank=values["lora_rank"] if has_adapters else 0)


def _applies(option: str, job: Job) -> bool:
    if option in _OF_ADAPTERS:
        return job.lora_rank > 0
    if option in _OF_GRPO:
        return job.method == "grpo"
    return option not in _OF_TRAINING or job.method != "inference"


def _require_possible(model: Architecture, job: Job) -> None:
    if job.method == "full" and job.quantization != "none":
        raise GpucalError(f"method full cannot train weights that are quantised to {job.quantization}: use qlora")
    if job.method == "qlora" and job.quantization == "none":
        raise GpucalError("method qlora needs a quantization, such as nf4; without one it is lora")
    if job.method == "grpo" and (model.is_encoder or not model.has_head):
        raise GpucalError(f"method grpo needs a model that generates text, which this {model.family} does not")
    if job.sharding == "tensor" and job.method != "inference":
        raise GpucalError("sharding tensor is modelled for inference only: use fsdp")
    if 0 < model.positions < job.length:
        what = "seq plus completion_length" if job.method == "grpo" else "seq"
        raise GpucalError(f"{what} is {job.length:,}, but this {model.family} has only {model.positions:,} positions")
