"""The process that builds a model with transformers' own code, on the meta device, and reports its weights' shapes."""

import contextlib
import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from gpucal_flow.sizing.memory import trace_worker
from gpucal_flow.sizing.memory.ledger import FORWARD, Ledger
from gpucal_flow.util.errors import GpucalError, describe

# Each would have transformers fetch or run code that is not its own, or need a library for quantised weights.
_LEFT_OUT = ("auto_map", "quantization_config", "compression_config")
_KERNEL_CHOICE = "_implementation"
# For a config that names no class, the first of these that takes it.
_AUTO_CLASSES = ("ForCausalLM", "ForImageTextToText", "ForSeq2SeqLM", "ForMaskedLM", "ForImageClassification", "")
# A config answers to these, whatever its own names for them.
_STANDARD_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "layer_types",
    "sliding_window",
)
_IMAGE_SIZE, _SAMPLES, _TOKENS = 224, 10 * 16_000, 64
# Enough inputs that what does not grow with the batch counts for little.
_BATCH = 32


def main(*paths: str) -> None:
    request_path, answer_path = map(Path, paths)
    try:
        answer = inspect_model(json.loads(request_path.read_bytes()))
    except GpucalError as error:
        answer = {"error": str(error)}
    except Exception as error:  # noqa: BLE001 (each model refuses a config in its own way)
        answer = {"error": f"transformers {transformers.__version__} cannot build it: {describe(error)}"}
    answer_path.write_text(json.dumps(answer, default=str))


def inspect_model(content: dict[str, Any]) -> dict[str, Any]:
    config = _config(content)
    with torch.device("meta"):
        model = _build(config)
    text = model.config.get_text_config()
    keys = text.to_dict()
    for key in _STANDARD_KEYS:
        with contextlib.suppress(Exception):  # one that differs between layers has no single value
            keys[key] = getattr(text, key)
    embeddings, head = (_weight(getter) for getter in (model.get_input_embeddings, model.get_output_embeddings))
    distinct = dict(model.named_parameters())
    reads_text = model.main_input_name == "input_ids" and (model.can_generate() or not model.config.sub_configs)
    return {
        "class": type(model).__name__,
        "keys": keys,
        "weights": [
            (*_described(model, name, weight), name not in distinct)
            for name, weight in model.named_parameters(remove_duplicate=False)
        ],
        "embeddings": embeddings is not None and list(embeddings.shape),
        "has_head": head is not None or model.can_generate(),
        "tied": head is embeddings,
        "generates": model.can_generate(),
        "needs_eager": not getattr(model, "_supports_sdpa", False),
        "measured": None if reads_text else _measured(config, model),
    }


def _config(content: dict[str, Any]) -> Any:
    name = content["model_type"]
    values = {key: value for key, value in _to_build_from(content).items() if key != "model_type"}
    if name in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[name](**values)
    own_code = " Its own code, which auto_map names, is never run." * ("auto_map" in content)
    raise GpucalError(
        f"model type {name[:60]!r} is not covered: there is no formula for it, and transformers "
        f"{transformers.__version__} does not have it.{own_code} Trace it: gc.estimate(build, example_input)"
    )


def _to_build_from(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_to_build_from, value))
    if not isinstance(value, dict):
        return value
    if "__float__" in value:  # how transformers saves an infinity
        return float(value["__float__"])
    kept = (key for key in value if key not in _LEFT_OUT and _KERNEL_CHOICE not in key)
    return {key: _to_build_from(value[key]) for key in kept}


def _named_class(classes: object) -> Any:
    kind = getattr(transformers, str(classes[0]), None) if isinstance(classes, list) and classes else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _build(config: Any) -> Any:
    if (kind := _named_class(config.architectures)) and isinstance(config, kind.config_class):
        return kind._from_config(config)
    autos = (getattr(transformers, f"AutoModel{task}", None) for task in _AUTO_CLASSES)
    auto = next((auto for auto in autos if auto and type(config) in auto._model_mapping), transformers.AutoModel)
    return auto.from_config(config, trust_remote_code=False)


def _weight(getter: Any) -> Any:
    with contextlib.suppress(NotImplementedError, AttributeError):
        return getter().weight
    return None


def _described(model: Any, name: str, weight: torch.Tensor) -> tuple[str, list[int], bool]:
    """Its name, its shape with the inputs last, and whether it multiplies its input as a matrix."""
    module = model.get_submodule(name.rpartition(".")[0])
    is_conv_1d = type(module).__name__ == "Conv1D"  # transformers' transposed Linear
    is_matrix = weight.dim() == 2 and (is_conv_1d or isinstance(module, torch.nn.Linear))
    is_matrix |= weight.dim() == 3 and "expert" in f"{name} {type(module).__name__}".lower()
    return name, list(weight.shape)[:: -1 if is_conv_1d else 1], is_matrix


def _measured(config: Any, built: Any) -> dict[str, Any]:
    """For a model of images or sound, the values that one input leaves for the backward pass, and the most without."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None) or _IMAGE_SIZE
    known = {
        "pixel_values": (
            getattr(vision, "num_channels", 3),
            *(size if isinstance(size, (list, tuple)) else [size] * 2),
        ),
        "input_values": (_SAMPLES,),
        "decoder_input_ids" if config.is_encoder_decoder else "input_ids": (_TOKENS,),
    }
    shapes = {name: shape for name, shape in known.items() if name in inspect.signature(built.forward).parameters}
    try:
        with trace_worker.fake_tensors() as building:
            with building:
                model = _build(config).float().eval()
            kept, working = (_peak_bytes(model, shapes, trains) // (4 * _BATCH) for trains in (True, False))
    except Exception as error:  # noqa: BLE001 (it may need other inputs, or their values)
        raise GpucalError(
            f"{type(built).__name__} has {built.num_parameters():,} parameters, but its activations are not covered "
            f"({describe(error)}). Trace it with your own input: gc.estimate(build, example_input)"
        ) from None
    return {"inputs": shapes, "kept": kept, "working": working}


def _peak_bytes(model: Any, shapes: dict[str, Any], trains: bool) -> int:
    with Ledger() as ledger, torch.set_grad_enabled(trains):
        ledger.label("weights", [*model.parameters(), *model.buffers()])
        ledger.stage = FORWARD
        types = {name: torch.long if name.endswith("_ids") else torch.float32 for name in shapes}
        model(**{name: torch.zeros(_BATCH, *shape, dtype=types[name]) for name, shape in shapes.items()})
    return int(ledger.parts_at_the_peak()["activations"])
