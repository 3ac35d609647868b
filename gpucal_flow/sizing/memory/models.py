"""What MODEL may be: a config.json, its folder, a Hugging Face id or a parameter count."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpucal_flow.sizing.memory import configs, meta_device
from gpucal_flow.sizing.memory.architecture import Architecture
from gpucal_flow.sizing.memory.families import FAMILIES
from gpucal_flow.sizing.memory.quantized import as_stored
from gpucal_flow.util import bounded
from gpucal_flow.util.arguments import as_path
from gpucal_flow.util.errors import GpucalError, describe, needs_extra

# A classifier's config that names 20,000 labels is under half of this.
MAX_CONFIG_BYTES = 8 * 2**20
_CONFIG, _QUANT_CONFIG = "config.json", "hf_quant_config.json"
_COUNT = re.compile(r"([-+]?\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbt]?)", re.IGNORECASE)
_NEARLY_A_COUNT = re.compile(r"\d[\d.,x]* ?[a-z]{0,3}", re.IGNORECASE)
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_FEWEST_PARAMETERS, _MAX_PARAMETERS = 1e6, 1e13
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_TIMEOUT_S = 10
_FILE_SUFFIXES = (".json", ".safetensors", ".gguf", ".bin", ".pt", ".yaml")


@dataclass(frozen=True)
class Model:
    name: str
    architecture: Architecture
    notes: list[str]
    is_rough: bool = False


def find_model(model: str | float | os.PathLike[str] | Mapping[str, Any]) -> Model:
    if isinstance(model, Mapping):
        return _of_config(str(model.get("_name_or_path") or model.get("model_type")), model, None)
    name = str(model)
    if not name.strip():
        raise GpucalError("the model's name is empty: give a config.json, a folder, a Hugging Face id or a size")
    try:
        path = as_path(name)
        if not path.exists() and (count := _COUNT.fullmatch(name.strip())):
            return _of_size(name, round(float(count[1].replace("_", "")) * _SCALES[count[2].lower()], 0))
        if not path.exists() and _NEARLY_A_COUNT.fullmatch(name):
            raise GpucalError("a size is a count of parameters, such as 1.5B; for experts, give the config.json")
        if not path.exists() and not isinstance(model, os.PathLike) and _is_hub_id(name):
            path = _download(name)
        return _of_config(name, _read_config(path), _read_quant_config(path))
    except GpucalError as error:
        raise type(error)(f"{name}: {error}") from None
    except OSError as error:
        raise GpucalError(f"{name}: cannot read it: {error.strerror or error}") from None
    except ValueError as error:  # a NUL in the name
        raise GpucalError(f"{name!r}: {error}") from None


def _of_config(name: str, config: Mapping[str, Any], quant_config: Mapping[str, Any] | None) -> Model:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise GpucalError("it names no model_type, so it is not a Hugging Face model's config")
    model_type = model_type.strip().lower()
    if family := configs.family_of(model_type, config):
        architecture, notes = configs.architecture_of(model_type, family, config)
    else:
        architecture, notes = meta_device.architecture_of(model_type, config)
    try:
        return Model(name, as_stored(architecture, config, quant_config), notes, is_rough=not family)
    except GpucalError as error:
        raise GpucalError(f"{'quantization_config' if quant_config is None else _QUANT_CONFIG}: {error}") from None


def _is_hub_id(name: str) -> bool:
    """Whether it is a Hugging Face id. A mistyped path must not be sent to the hub."""
    in_a_folder = "/" in name and Path(name).parent.is_dir()
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith(_FILE_SUFFIXES) and not in_a_folder


def _download(repository: str) -> Path:
    with needs_extra("hub", package="huggingface_hub", purpose="it is not a file here, and a Hugging Face id"):
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

    def fetch(file: str) -> Path:
        # Asked first, because without a network the download would retry for half a minute.
        about = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=_HUB_TIMEOUT_S)
        bounded.require_size(about.size or 0, MAX_CONFIG_BYTES, file)
        return Path(hub.hf_hub_download(repository, file))

    try:
        config = fetch(_CONFIG)
        with contextlib.suppress(EntryNotFoundError):
            fetch(_QUANT_CONFIG)  # it lands beside the config
        return config
    except GpucalError:
        raise
    except GatedRepoError:
        problem = "the model is gated: accept its licence on Hugging Face, and set HF_TOKEN"
    except RepositoryNotFoundError:
        problem = "no such file here, and no such model on Hugging Face (a private one needs HF_TOKEN)"
    except EntryNotFoundError:
        problem = f"it has no {_CONFIG} on Hugging Face"
    except Exception as error:  # noqa: BLE001 (each release of the client has another HTTP library)
        problem = f"no such file here, and Hugging Face cannot be reached ({describe(error)})"
    if isinstance(cached := hub.try_to_load_from_cache(repository, _CONFIG), str):
        return Path(cached)
    raise GpucalError(problem)


def _read_config(path: Path) -> dict[str, Any]:
    if path.is_dir():
        if not (path / _CONFIG).exists():
            raise GpucalError(f"the folder has no {_CONFIG}")
        path /= _CONFIG
    return _read_object(path)


def _read_quant_config(path: Path) -> dict[str, Any] | None:
    """The file beside the config in which NVIDIA's ModelOpt says how a checkpoint is quantised."""
    config = path / _CONFIG if path.is_dir() else path
    beside = config.parent / (config.name.removesuffix(_CONFIG) + _QUANT_CONFIG)
    try:
        return _read_object(beside) if config.name.endswith(_CONFIG) and beside.exists() else None
    except GpucalError as error:
        raise GpucalError(f"{beside.name}: {error}") from None


def _read_object(path: Path) -> dict[str, Any]:
    data = bounded.read_file(path, MAX_CONFIG_BYTES, _CONFIG)
    if not data.strip():
        raise GpucalError("it is empty")
    try:
        config = bounded.parse_json(data.decode(json.detect_encoding(data)))
    except json.JSONDecodeError as error:
        raise GpucalError(f"it is not valid JSON (line {error.lineno}, column {error.colno})") from None
    except UnicodeDecodeError:
        raise GpucalError(f"it is not UTF-8 or UTF-16 text, so it is not a {_CONFIG}") from None
    if not isinstance(config, dict):
        raise GpucalError(f"it is not a JSON object, so it is not a {_CONFIG}")
    return config


def _of_size(name: str, parameters: float) -> Model:
    """A model of Llama 3's proportions: 128 units of width for each layer, and about 13 x width² in a layer."""
    if not _FEWEST_PARAMETERS <= parameters <= _MAX_PARAMETERS:
        raise GpucalError("a parameter count must be from 1M to 10T, such as 350M or 7B")
    heads = max(1, round((parameters / 15 / 128**2) ** (1 / 3)))
    width = 128 * heads
    config = {
        "hidden_size": width,
        "num_hidden_layers": heads,
        "num_attention_heads": heads,
        "num_key_value_heads": min(heads, 8),
        "vocab_size": min(128_256, int(parameters / 4 / width)),
        "tie_word_embeddings": parameters < 5e9,
    }
    narrowest, _ = configs.architecture_of("llama", FAMILIES["llama"], config | {"intermediate_size": 1})
    mlp_width = 1 + int(parameters - narrowest.parameters) // (3 * width * heads)
    shape, _ = configs.architecture_of("llama", FAMILIES["llama"], config | {"intermediate_size": mlp_width})
    shape = replace(
        shape, family="generic", other_parameters=shape.other_parameters + int(parameters) - shape.parameters
    )
    note = (
        f"Rough: a size alone does not give the shape. This assumes {shape.layers} Llama-like layers, {width:,} wide, "
        f"and a vocabulary of {shape.vocabulary:,}. Give the config.json for a close estimate."
    )
    return Model(name, shape, [note], is_rough=True)
