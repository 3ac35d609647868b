"""From a Hugging Face config to an Architecture. A new family is a row of FAMILIES."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpucal_flow.record.arguments import as_flag, require_known
from gpucal_flow.record.errors import GpucalError
from gpucal_flow.sizing.memory.architecture import Architecture
from gpucal_flow.sizing.memory.choices import as_size

# Several times the widest vocabulary in use.
_LARGEST_SIZE = 10_000_000
_QKV = ("q", "k", "v")
_MLP = ("gate", "up", "down")
_BLOCK = (*_QKV, "o", *_MLP)
# Older families have their own names for the same keys.
_SPELLINGS = {
    "hidden_size": ("n_embd", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner", "hidden_dim"),
    "max_position_embeddings": ("n_positions",),
    "head_dim": ("kv_channels",),
    "num_local_experts": ("num_experts",),
    "hidden_activation": ("hidden_act", "activation_function", "activation"),
    "resid_pdrop": ("hidden_dropout_prob", "hidden_dropout", "dropout"),
}
_WITHOUT_LOGITS = ("Classification", "QuestionAnswering", "MultipleChoice")


@dataclass(frozen=True)
class Family:
    traits: dict[str, Any] = field(default_factory=dict)
    """Fields of Architecture."""
    defaults: dict[str, int] = field(default_factory=dict)
    """What transformers assumes for a size that a config leaves out."""
    learned_positions: bool = False


_GEMMA = {"tied": True, "norm": "rms-fp32"}
_CLASSIC = {"gated": False, "norm": "layer", "biases": _BLOCK}
_ENCODER = _CLASSIC | {"is_encoder": True, "tied": True, "dropout": True, "biases": (*_BLOCK, "head")}
_BERT = Family(_ENCODER, {"max_position_embeddings": 512, "type_vocab_size": 2}, learned_positions=True)
_GEMMA_3 = Family(
    _GEMMA | {"norms": 4, "qk_norm": True},
    {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208},
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(defaults={"num_key_value_heads": 8}),
    "mixtral": Family(defaults={"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}),
    "granite": Family(),
    "smollm3": Family({"tied": True}, {"num_key_value_heads": 4}),
    "qwen": Family({"fused": ("qkv",), "biases": _QKV}),
    "qwen2": Family({"biases": _QKV}),
    "qwen2_moe": Family({"biases": _QKV}, {"num_local_experts": 60, "num_experts_per_tok": 4}),
    "qwen3": Family({"qk_norm": True}, {"head_dim": 128}),
    "qwen3_moe": Family({"qk_norm": True}, {"num_local_experts": 128, "num_experts_per_tok": 8}),
    "gemma": Family(_GEMMA, {"head_dim": 256}),
    "gemma2": Family(_GEMMA | {"norms": 4, "soft_capped": True}, {"head_dim": 256, "num_key_value_heads": 4}),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "phi": Family(_CLASSIC | {"norms": 1, "biases": (*_BLOCK, "head")}),
    "phi3": Family({"fused": ("qkv", "gate-up")}),
    "gpt2": Family(
        _CLASSIC | {"fused": ("qkv",), "tied": True, "dropout": True},
        {"max_position_embeddings": 1024},
        learned_positions=True,
    ),
    "gpt_neox": Family(_CLASSIC | {"fused": ("qkv",)}),
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": replace(_BERT, defaults={"max_position_embeddings": 512}),
}


def architecture_of(config: Mapping[str, Any]) -> tuple[Architecture, list[str]]:
    """Also returns what the user should know about how the config was read."""
    name = config.get("model_type")
    if not isinstance(name, str):
        raise GpucalError("it names no model_type, so it is not a Hugging Face model's config")
    name = name.strip().lower()
    try:
        require_known("architecture", [name], FAMILIES)
    except GpucalError as error:
        raise GpucalError(f"{error} (gc.estimate(build, example_input) traces any torch model)") from None
    text = config.get("text_config")
    keys = _Keys({**config, **text} if isinstance(text, dict) else config, FAMILIES[name].defaults)
    architecture = _with_experts(_with_details(_skeleton(name, keys), keys), keys)
    notes = [
        f"The config leaves out {key}: {name}'s default of {size:,} was used." for key, size in keys.assumed.items()
    ]
    if not (architecture.gated or architecture.activation):
        notes.append("The config names no activation: a fused one was assumed. transformers' gelu_new keeps more.")
    if "vision_config" in config:
        notes.append("Only the language model is counted, not the vision tower.")
    return architecture, notes


class _Keys:
    """A config under any of its spellings, and the defaults that were needed to read it."""

    def __init__(self, config: Mapping[str, Any], defaults: dict[str, int]) -> None:
        self._config = config
        self._defaults = defaults
        self.assumed: dict[str, int] = {}

    def get(self, key: str, otherwise: Any = None) -> Any:
        values = (self._config.get(name) for name in (key, *_SPELLINGS.get(key, ())))
        return next((value for value in values if value is not None), otherwise)

    def flag(self, key: str, otherwise: bool) -> bool:
        return as_flag(key, self.get(key, otherwise))

    def size(self, key: str, otherwise: int | None = None) -> int:
        if (value := self.get(key)) is not None:
            return as_size(key, _LARGEST_SIZE, value)
        if key in self._defaults:
            return self.assumed.setdefault(key, self._defaults[key])
        if otherwise is None:
            raise GpucalError(f"{key} is missing")
        return otherwise


def _skeleton(name: str, keys: _Keys) -> Architecture:
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    if heads > width:
        raise GpucalError(f"num_attention_heads ({heads}) is more than hidden_size ({width})")
    mlp_width = keys.size("intermediate_size", 4 * width if name == "gpt2" else None)
    return Architecture(
        family=name,
        width=width,
        layers=keys.size("num_hidden_layers"),
        heads=heads,
        kv_heads=keys.size("num_key_value_heads", heads),
        head_width=keys.size("head_dim", width // heads),
        mlp_width=mlp_width // 2 if name == "qwen" else mlp_width,  # the first Qwen counts gate and up together
        vocabulary=keys.size("vocab_size"),
        positions=keys.size("max_position_embeddings") if FAMILIES[name].learned_positions else 0,
        **FAMILIES[name].traits,
    )


def _with_details(model: Architecture, keys: _Keys) -> Architecture:
    classes = keys.get("architectures")
    task = str(classes[0]) if isinstance(classes, list) and classes else ""
    has_head = not task.endswith((*_WITHOUT_LOGITS, "Model") if model.is_encoder else _WITHOUT_LOGITS)
    biases = model.biases + ((*_QKV, "o") if keys.flag("attention_bias", False) else ())
    other = 0
    if model.is_encoder:  # token types, then the head's transform and its norm, or the pooler
        other = (keys.size("type_vocab_size", 0) + model.width + (3 if has_head else 1)) * model.width
    return replace(
        model,
        has_head=has_head,
        tied=keys.flag("tie_word_embeddings", model.tied),
        activation=str(keys.get("hidden_activation", model.activation)),
        biases=biases + (_MLP if keys.flag("mlp_bias", False) else ()),
        dropout=bool(keys.get("resid_pdrop", model.dropout)),
        soft_capped=bool(keys.get("final_logit_softcapping", model.soft_capped)),
        other_parameters=other,
        quantization=_quantization(keys.get("quantization_config")),
    )


def _with_experts(model: Architecture, keys: _Keys) -> Architecture:
    if "num_local_experts" not in FAMILIES[model.family].defaults:
        return model
    experts, per_token = keys.size("num_local_experts"), keys.size("num_experts_per_tok")
    if per_token > experts:
        raise GpucalError(f"num_experts_per_tok ({per_token}) is more than the {experts} experts")
    return replace(
        model,
        experts=experts,
        experts_per_token=per_token,
        expert_width=keys.size("moe_intermediate_size", model.mlp_width if model.family == "mixtral" else None),
        mlp_width=keys.size("shared_expert_intermediate_size") if model.family == "qwen2_moe" else 0,
    )


def _quantization(settings: object) -> str | None:
    """In the words of the `quantization` option, which judges them."""
    if not isinstance(settings, dict):
        return None
    if settings.get("load_in_4bit"):
        return "nf4-dq" if settings.get("bnb_4bit_use_double_quant") else "nf4"
    if settings.get("load_in_8bit"):
        return "int8"
    method = str(settings.get("quant_method"))
    return f"{method}-int{settings.get('bits', 4)}" if method in ("gptq", "awq") else method
