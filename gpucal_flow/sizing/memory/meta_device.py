"""A model that has no formula, from the shapes of the weights that transformers builds for it.

The parameters are exact. What each weight does is inferred from its name and its shape, so the rest is rough.
"""

import json
import math
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from gpucal_flow.sizing.memory import child, mixers
from gpucal_flow.sizing.memory.architecture import Architecture, Attention, Cache, Layer, Linear
from gpucal_flow.sizing.memory.config_keys import MAX_LAYERS, Keys
from gpucal_flow.sizing.memory.configs import text_keys
from gpucal_flow.sizing.memory.families import FAMILIES
from gpucal_flow.util.errors import GpucalError

# Importing torch and transformers takes most of it. The largest models are built in a few seconds.
TIMEOUT_S = 120
_IN_A_LAYER = re.compile(r"(.*?\.\d+)\.(.+)")
_TOWER = re.compile(r"vision|visual|image|video|audio|speech|vqmodel|projector|connector")
_POSITIONS = re.compile(r"(wpe|position_embeddings|embed_positions)\.weight$")
_RECURRENT = re.compile(r"A_log|dt_bias|time_decay|recurrent_param|linear_attn|mlstm")
_ATTENDS = re.compile(r"att(n|ention)|(^|\.)[qkvo]_(proj|lin)", re.IGNORECASE)
_CROSS = re.compile(r"cross|encoder_attn|EncDec")
_ROLES = {"q": r"q|q_proj|q_lin|query", "k": r"k|k_proj|k_lin|key", "v": r"v|v_proj|v_lin|value"}
_DOWN = re.compile(r"down|output|w2|fc2")
_STATE_KEYS = ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim", "linear_head_dim", "head_dim")


class Weight(NamedTuple):
    name: str
    shape: list[int]
    """With a matrix's inputs last."""
    is_matrix: bool
    is_shared: bool
    """It is stored under an earlier name."""

    @property
    def size(self) -> int:
        return 0 if self.is_shared else math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


def architecture_of(name: str, config: Mapping[str, Any]) -> tuple[Architecture, list[str]]:
    """The architecture and notes on it, from building the model in another process, where nothing can be fetched."""
    text = text_keys(config)
    if not all(sys.modules.get(package) or _is_installed(package) for package in ("torch", "transformers")):
        uncovered = str(text["model_type"]) if name in FAMILIES else name  # a known tower before another model
        raise GpucalError(
            f"model type {uncovered[:60]!r} is not covered by formula. With transformers and torch installed, any "
            "model that transformers has is sized: pip install transformers torch"
        )
    Keys(text).size("num_hidden_layers", 1, highest=MAX_LAYERS)
    request = json.dumps({**config, "model_type": name}, default=str).encode()
    try:
        return from_shapes(name, child.ask("meta_worker", request, TIMEOUT_S, what="the build", HF_HUB_OFFLINE="1"))
    except subprocess.TimeoutExpired:
        raise GpucalError(f"transformers did not build it within {TIMEOUT_S} s") from None


def from_shapes(name: str, built: Mapping[str, Any]) -> tuple[Architecture, list[str]]:
    weights = [Weight(*weight) for weight in built["weights"]]
    if measured := built["measured"]:
        model = _from_measurements(name, weights, measured)
        inputs = ", ".join(f"{key} of {' x '.join(map(str, shape))}" for key, shape in measured["inputs"].items())
        rest = f"Its activations were traced for {inputs}, without checkpointing"
    else:
        model = _from_layers(name, weights, built)
        rest = "Its activations and its cache are inferred from the weights' names and shapes"
    model = replace(model, other_parameters=sum(weight.size for weight in weights) - model.parameters)
    return model, [f"Rough: {name} has no formula, so transformers built {built['class']} to count it. {rest}."]


def _is_installed(package: str) -> bool:
    return package not in sys.modules and find_spec(package) is not None


def _from_measurements(name: str, weights: list[Weight], measured: Mapping[str, Any]) -> Architecture:
    matrices = (weight for weight in weights if weight.is_matrix and len(weight.shape) == 2 and weight.size)
    linears = (
        Linear(one.module, (_role(one) or "linear",), "layer", one.shape[1], one.shape[0], used=0) for one in matrices
    )
    return Architecture(
        family=name,
        width=0,
        stack=tuple(Layer(linears=(linear,)) for linear in linears) or (Layer(),),
        vocabulary=0,
        has_head=False,
        is_encoder=True,
        fixed_length=1,
        stem_values=measured["kept"],
        stem_working_values=measured["working"],
    )


def _from_layers(name: str, weights: list[Weight], built: Mapping[str, Any]) -> Architecture:
    keys = Keys(built["keys"])
    vocabulary, embedding_width = built["embeddings"] or (keys.size("vocab_size"), None)
    width = _one_size(keys, "hidden_size") or embedding_width
    own = [weight for weight in weights if not _TOWER.search(weight.name.partition(".layers.")[0])]
    groups: dict[str, list[Weight]] = {}
    for weight in own:
        if found := _IN_A_LAYER.fullmatch(weight.name):
            groups.setdefault(found[1], []).append(weight._replace(name=found[2]))
    groups = {place: group for place, group in groups.items() if any(weight.is_matrix for weight in group)}
    if not (groups and width):
        raise GpucalError(f"{built['class']} is not covered: it has no stack of layers. Trace it with gc.estimate")
    two_stacks = all(any(side in place for place in groups) for side in ("encoder.", "decoder."))
    stack = [
        _layer(group, keys, width, int(place.rpartition(".")[2]), two_stacks and "encoder." in place)
        for place, group in groups.items()
    ]
    # Where layers share their weights, each still has its own activations.
    again = replace(stack[-1], linears=tuple(replace(one, stored=0) for one in stack[-1].linears), other_parameters=0)
    found_layers = sum(max(len(layer.attentions), 1) for layer in stack)  # some configs count each attention as one
    stack += [again] * (min(_one_size(keys, "num_hidden_layers"), MAX_LAYERS) - found_layers)
    widening = sum(one.outputs * one.used for layer in stack for one in layer.linears if "up" in one.roles)
    has_positions = any(_POSITIONS.search(weight.name) for weight in own)
    return Architecture(
        family=name,
        width=width,
        stack=tuple(stack),
        vocabulary=vocabulary,
        tied=built["tied"],
        has_head=built["has_head"],
        is_encoder=not built["generates"],
        positions=_one_size(keys, "max_position_embeddings") * has_positions,
        gated=widening > 1.5 * sum(layer.mlp_width for layer in stack),
        activation=str(keys.get("hidden_activation", "")),
        norm="layer" if any(re.search(r"(norm|ln_\w+)\.bias$", one.name, re.IGNORECASE) for one in own) else "rms",
        dropout=bool(keys.get("resid_pdrop")),
        soft_capped=bool(keys.get("final_logit_softcapping")),
        needs_eager=built["needs_eager"],
        tower_parameters=sum(weight.size for weight in weights) - sum(weight.size for weight in own),
    )


def _one_size(keys: Keys, key: str) -> int:
    """A size from the config: 0 where it has none, or several."""
    value = keys.get(key)
    return value if isinstance(value, int) and value > 0 else 0


def _role(weight: Weight) -> str | None:
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, weight.module.split(".")[-1])), None)


def _layer(weights: list[Weight], keys: Keys, width: int, index: int, in_encoder: bool) -> Layer:
    types = keys.get("layer_types")
    kind = str(types[index]) if isinstance(types, list) and index < len(types) else ""
    if "sliding" in kind or not types:  # as in transformers' own cache; without a window it is full attention
        kind = "sliding_attention"
    recurrent = {weight.name.partition(".")[0] for weight in weights if _RECURRENT.search(weight.name)}
    parts: dict[str, list[Weight]] = {"recurrence": [], "attention": [], "cross": [], "mlp": []}
    for weight in weights:
        attends = _ATTENDS.search(weight.name)
        if weight.name.partition(".")[0] in recurrent or (attends and kind == "linear_attention"):
            parts["recurrence"].append(weight)
        elif attends and len(weight.shape) > 1:
            parts["cross" if _CROSS.search(weight.name) else "attention"].append(weight)
        else:
            parts["mlp"].append(weight)
    norms = sum(weight.shape == [width] and not weight.name.endswith("bias") for weight in weights)
    qk_norm = any(re.search(r"\bq_(layer)?norm", weight.name) for weight in weights)
    layer = Layer(norms=norms, other_parameters=sum(weight.size for weight in weights if not weight.is_matrix))
    layer += _mlp(_matrices(parts["mlp"]), keys, width) + _recurrence(_matrices(parts["recurrence"]), keys, width)
    for part, its_kind in (("attention", kind), ("cross", "cross")):
        layer += _attention(_matrices(parts[part]), keys, width, its_kind, qk_norm) if parts[part] else Layer()
    shared = {weight.module for weight in weights if weight.is_shared}
    layer = replace(
        layer, linears=tuple(replace(one, stored=0) if one.name in shared else one for one in layer.linears)
    )
    return replace(layer, caches=(), in_encoder=1) if in_encoder else layer


def _matrices(weights: list[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.is_matrix]


def _mlp(weights: list[Weight], keys: Keys, width: int) -> Layer:
    per_token, linears = _one_size(keys, "num_experts_per_tok") or 2, []
    for weight in weights:
        (*copies, outputs, inputs), name = weight.shape, weight.module
        if copies:  # stacked experts are stored either way round
            narrows, hidden = (
                bool(_DOWN.search(name.split("experts")[-1])),
                inputs * outputs // min(width, max(weight.shape)),
            )
            is_latent = width not in (inputs, outputs)
            inputs, outputs = (inputs, outputs) if is_latent else (hidden, width) if narrows else (width, hidden)
        else:
            narrows = outputs == width and inputs != width
        single = re.search(r"experts\.(\d+)", name)
        used = min(per_token, copies[0]) if copies else int(not single or int(single[1]) < per_token)
        roles = ("down",) if narrows else ("gate", "up")
        source = f"{name} hidden" if narrows else "expert" if copies or single else "mlp"
        linears.append(Linear(name, roles, source, inputs, outputs, math.prod(copies), used))
    is_sparse = any(linear.source == "expert" for linear in linears)
    mlp_width = sum(linear.inputs * linear.used for linear in linears if linear.roles == ("down",))
    return Layer(linears=tuple(linears), mlp_width=mlp_width, experts_per_token=per_token * is_sparse)


def _recurrence(weights: list[Weight], keys: Keys, width: int) -> Layer:
    if not weights:
        return Layer()
    inner = max((weight.shape[-1] for weight in weights if weight.shape[-2] == width), default=width)
    state = next(filter(None, (_one_size(keys, key) for key in _STATE_KEYS)), 128)
    linears = tuple(
        Linear(one.module, ("linear",), "layer", one.shape[-1], math.prod(one.shape[:-1])) for one in weights
    )
    return Layer(linears=linears) + mixers.recurrent_state(math.gcd(inner, 8), inner, state, 2 * inner, 4)


def _attention(weights: list[Weight], keys: Keys, width: int, kind: str, qk_norm: bool) -> Layer:
    main = [weight for weight in weights if "index" not in weight.name]
    outputs = {_role(weight): weight.shape[0] for weight in main}
    heads = _one_size(keys, "num_attention_heads") or max(width // 128, 1)
    key_width = _one_size(keys, "qk_head_dim") or _one_size(keys, "head_dim") or max(width // heads, 1)
    kv_heads = max(outputs["k"] // key_width, 1) if "k" in outputs else _one_size(keys, "num_key_value_heads") or heads
    value_width = outputs["v"] // kv_heads if "v" in outputs else _one_size(keys, "v_head_dim") or key_width
    latents = [weight.shape[0] for weight in main if "kv_a_proj" in weight.name]
    sizes = [(1, latent) for latent in latents] or [(kv_heads, key_width + value_width)]
    reuses_cache = "q" in outputs and not any("k" in weight.module.split(".")[-1] for weight in main)
    caches = [] if reuses_cache else [mixers.token_cache(keys, kind, *size) for size in sizes]
    if len(main) < len(weights) and _one_size(keys, "index_head_dim"):
        caches.append(Cache("full", 1, _one_size(keys, "index_head_dim")))

    def linear(weight: Weight) -> Linear:
        role, (*copies, rows, columns) = _role(weight), weight.shape
        if not role and rows == width:
            return Linear(weight.module, ("o",), "attention", columns, rows, math.prod(copies))
        shards = kv_heads if role in ("k", "v") else 0
        roles = (role,) if role else ("q", "k", "v")
        return Linear(weight.module, roles, "layer", columns, rows, math.prod(copies), max_shards=shards)

    return Layer(
        linears=tuple(map(linear, weights)),
        attentions=(Attention(heads, kv_heads, key_width, value_width, qk_norm, cross=kind == "cross"),) * len(sizes),
        caches=tuple(replace(cache, kind="cross") if kind == "cross" else cache for cache in caches),
    )
