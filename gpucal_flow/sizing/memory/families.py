"""The model types that are sized by formula. A relative of one of them is one more row."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

QKV = ("q", "k", "v")
MLP = ("gate", "up", "down")
BLOCK = (*QKV, "o", *MLP)


@dataclass(frozen=True)
class Pattern:
    """The layers' types where a config does not list them: every `period`th has full attention, and with 0 none."""

    others: str
    period: int
    period_key: str = "sliding_window_pattern"


@dataclass(frozen=True)
class Modules:
    """What a checkpoint calls the parts of a layer, in its list of those that are not quantised."""

    attention: str = "self_attn"
    recurrence: str = "linear_attn"
    mlp: str = "mlp"
    experts: str = "mlp.experts"
    shared_expert: str = "mlp.shared_experts"


@dataclass(frozen=True, kw_only=True)
class Family:
    traits: dict[str, Any] = field(default_factory=dict)
    """Fields of Architecture."""
    defaults: dict[str, int] = field(default_factory=dict)
    """What transformers assumes for a size that a config leaves out."""
    implied: dict[str, Any] = field(default_factory=dict)
    """What its code takes for granted where a config is silent. Unlike a default, it is not worth a note."""
    keys: dict[str, str] = field(default_factory=dict)
    """Its own names for the usual keys, where they would mislead in another family."""
    keys_by_layer_type: dict[str, dict[str, str]] = field(default_factory=dict)
    modules: Modules = Modules()

    attention: Literal["grouped", "latent", "compressed"] = "grouped"
    recurrence: Literal["gated-delta", "mamba2"] | None = None
    pattern: Pattern | None = None
    one_part_a_layer: bool = False
    """A layer has attention, a recurrence or an MLP, and not two of them."""
    experts: bool = False
    norms: int = 2
    """In each layer."""
    qk_norm: Literal["head", "all"] | None = None
    output_gate: bool = False
    fused: tuple[str, ...] = ()
    """"qkv" and "gate-up", where one matrix does the work of several."""
    biases: tuple[str, ...] = ()
    """The roles that have one."""
    learned_positions: bool = False
    reads: Literal["text", "images", "speech"] = "text"
    encoder_keys: dict[str, str] | None = None
    """In a model with an encoder and a decoder, the encoder's own `keys`."""
    tower: str | None = None
    """One of TOWERS."""


def _experts(count: int, per_token: int, **more: int) -> dict[str, int]:
    return {"num_local_experts": count, "num_experts_per_tok": per_token, **more}


_WINDOWS = Pattern("sliding_attention", 0)
_SAME_WIDTH = {"moe_intermediate_size": "intermediate_size"}
_SPARSE_BLOCK = Modules(experts="block_sparse_moe.experts")
_QWEN_MODULES = Modules(shared_expert="mlp.shared_expert")
_GEMMA = {"tied": True, "norm": "rms-fp32"}
_CLASSIC = {"gated": False, "norm": "layer"}
_ENCODER = {"is_encoder": True, "tied": True, "norm": "layer"}

_MISTRAL = Family(defaults={"num_key_value_heads": 8}, pattern=_WINDOWS)
_QWEN_2 = Family(biases=QKV)
_QWEN_3 = Family(qk_norm="head", defaults={"head_dim": 128})
_QWEN_3_MOE = Family(qk_norm="head", experts=True, defaults=_experts(128, 8))
_QWEN_3_5 = Family(
    traits={"norm": "rms-fp32"},
    defaults={"head_dim": 256, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    modules=_QWEN_MODULES,
    recurrence="gated-delta",
    pattern=Pattern("linear_attention", 4, "full_attention_interval"),
    qk_norm="head",
    output_gate=True,
)
_QWEN_3_5_MOE = replace(_QWEN_3_5, experts=True)
_GEMMA_SIZES = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_GEMMA_3 = Family(
    traits=_GEMMA,
    defaults=_GEMMA_SIZES | {"vocab_size": 262_208},
    pattern=Pattern("sliding_attention", 6),
    norms=4,
    qk_norm="head",
)
_GEMMA_4 = replace(
    _GEMMA_3,
    defaults=_GEMMA_SIZES | {"vocab_size": 262_144, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    implied={"enable_moe_block": False, "global_head_dim": 512},
    keys={"shared_expert_intermediate_size": "intermediate_size"},
    keys_by_layer_type={
        "full_attention": {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    },
    modules=Modules(experts="experts", shared_expert="mlp"),
    experts=True,
)
_LLAMA_4 = Family(
    defaults=_experts(16, 1, head_dim=128, attention_chunk_size=8192),
    implied={"n_shared_experts": 1},
    keys=_SAME_WIDTH | {"intermediate_size": "intermediate_size_mlp"},
    modules=Modules(mlp="feed_forward", experts="feed_forward.experts", shared_expert="feed_forward.shared_expert"),
    pattern=Pattern("chunked_attention", 4, "no_rope_layer_interval"),
    experts=True,
)
_DEEPSEEK = Family(attention="latent", experts=True, defaults=_experts(256, 8, first_k_dense_replace=3))
_DEEPSEEK_4 = Family(
    attention="compressed",
    experts=True,
    modules=Modules(attention="attn", experts="ffn.experts", shared_expert="ffn.shared_experts"),
)
_MIMO = Family(
    traits={"needs_eager": True},
    keys_by_layer_type={"sliding_attention": {"num_key_value_heads": "swa_num_key_value_heads"}},
    experts=True,
)
_BERT = Family(
    traits=_CLASSIC | _ENCODER | {"dropout": True},
    defaults={"max_position_embeddings": 512, "type_vocab_size": 2},
    biases=(*BLOCK, "head"),
    learned_positions=True,
)
_T5 = Family(
    traits={"gated": False, "tied": True, "dropout": True, "needs_eager": True},
    defaults={"head_dim": 64},
    keys={"num_hidden_layers": "num_decoder_layers"},
    encoder_keys={},
)

FAMILIES = {
    "llama": Family(),
    "llama4": replace(_LLAMA_4, tower="llama4"),
    "llama4_text": _LLAMA_4,
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL,
    "mistral3": replace(_MISTRAL, tower="pixtral"),
    "mistral4": replace(_DEEPSEEK, defaults=_experts(128, 4)),
    "mixtral": replace(
        _MISTRAL, experts=True, defaults=_experts(8, 2, num_key_value_heads=8), keys=_SAME_WIDTH, modules=_SPARSE_BLOCK
    ),
    "granite": Family(),
    "granitemoe": Family(experts=True, defaults=_experts(8, 2), keys=_SAME_WIDTH, modules=_SPARSE_BLOCK),
    "smollm3": Family(traits={"tied": True}, defaults={"num_key_value_heads": 4}),
    "olmo2": Family(qk_norm="all"),
    "olmo3": Family(qk_norm="all", pattern=Pattern("sliding_attention", 4)),
    "olmoe": Family(qk_norm="all", experts=True, defaults=_experts(64, 8), keys=_SAME_WIDTH),
    "qwen": Family(fused=("qkv",), biases=QKV, implied={"counts_gate_and_up": True}),
    "qwen2": _QWEN_2,
    "qwen2_vl": replace(_QWEN_2, tower="qwen2"),
    "qwen2_5_vl": replace(_QWEN_2, tower="qwen2.5"),
    "qwen2_moe": replace(_QWEN_2, experts=True, defaults=_experts(60, 4), modules=_QWEN_MODULES),
    "qwen3": _QWEN_3,
    "qwen3_vl": replace(_QWEN_3, tower="qwen3"),
    "qwen3_moe": _QWEN_3_MOE,
    "qwen3_vl_moe": replace(_QWEN_3_MOE, tower="qwen3"),
    "qwen3_next": _QWEN_3_5_MOE,
    "qwen3_5": replace(_QWEN_3_5, tower="qwen3.5"),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe": replace(_QWEN_3_5_MOE, tower="qwen3.5"),
    "qwen3_5_moe_text": _QWEN_3_5_MOE,
    "gemma": Family(traits=_GEMMA, defaults={"head_dim": 256}),
    "gemma2": Family(
        traits=_GEMMA | {"soft_capped": True, "needs_eager": True},
        defaults=_GEMMA_SIZES,
        pattern=Pattern("sliding_attention", 2),
        norms=4,
    ),
    "gemma3": replace(_GEMMA_3, tower="siglip"),
    "gemma3_text": _GEMMA_3,
    "gemma4": replace(_GEMMA_4, tower="gemma4"),
    "gemma4_text": _GEMMA_4,
    "gpt_oss": Family(
        traits={"needs_eager": True, "norm": "rms-fp32"},
        defaults=_experts(128, 4, head_dim=64, sliding_window=128),
        implied={"hidden_activation": "clamped_swiglu"},
        keys=_SAME_WIDTH,
        pattern=Pattern("sliding_attention", 2),
        experts=True,
        fused=("gate-up",),
        biases=BLOCK,
    ),
    "deepseek_v2": replace(_DEEPSEEK, defaults=_experts(64, 6)),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": _DEEPSEEK_4,
    "deepseek_ref": _DEEPSEEK_4,  # as SGLang's FP8 copies of V4 call it
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": replace(_DEEPSEEK, tower="kimi"),
    "glm4": Family(norms=4, fused=("gate-up",), biases=QKV, defaults={"head_dim": 128}),
    "glm4_moe": Family(experts=True, defaults=_experts(128, 8, first_k_dense_replace=1)),
    "glm4_moe_lite": replace(_DEEPSEEK, defaults=_experts(64, 4, first_k_dense_replace=1)),
    "glm_moe_dsa": _DEEPSEEK,
    "minimax_m2": Family(qk_norm="all", experts=True, keys=_SAME_WIDTH, modules=_SPARSE_BLOCK),
    "minimax_m3": Family(
        qk_norm="head", experts=True, keys={"intermediate_size": "dense_intermediate_size"}, modules=_SPARSE_BLOCK
    ),
    "mimo_v2": _MIMO,
    "mimo_v2_flash": _MIMO,
    "laguna": Family(qk_norm="head", experts=True, defaults={"first_k_dense_replace": 1}, modules=_QWEN_MODULES),
    "nemotron_h": Family(
        traits={"gated": False},
        modules=Modules("mixer", "mixer", "mixer", "mixer.experts", "mixer.shared_experts"),
        recurrence="mamba2",
        one_part_a_layer=True,
        experts=True,
        norms=1,
    ),
    "phi": Family(traits=_CLASSIC, norms=1, biases=(*BLOCK, "head")),
    "phi3": Family(fused=("qkv", "gate-up"), pattern=_WINDOWS),
    "gpt2": Family(
        traits=_CLASSIC | {"tied": True, "dropout": True},
        defaults={"max_position_embeddings": 1024},
        implied={"mlp_ratio": 4},
        fused=("qkv",),
        biases=BLOCK,
        learned_positions=True,
    ),
    "gpt_neox": Family(traits=_CLASSIC, fused=("qkv",), biases=BLOCK),
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": replace(_BERT, defaults={"max_position_embeddings": 512}),
    "modernbert": Family(traits=_ENCODER, fused=("qkv", "gate-up"), biases=("head",)),
    "vit": Family(
        traits=_CLASSIC | _ENCODER,
        defaults={"image_size": 224, "patch_size": 16, "num_channels": 3},
        biases=BLOCK,
        reads="images",
    ),
    "t5": _T5,
    "mt5": _T5,
    "whisper": Family(
        traits=_CLASSIC | {"tied": True},
        defaults={"num_mel_bins": 80, "max_source_positions": 1500},
        keys={
            "num_hidden_layers": "decoder_layers",
            "num_attention_heads": "decoder_attention_heads",
            "intermediate_size": "decoder_ffn_dim",
            "max_position_embeddings": "max_target_positions",
        },
        encoder_keys={
            "num_hidden_layers": "encoder_layers",
            "num_attention_heads": "encoder_attention_heads",
            "intermediate_size": "encoder_ffn_dim",
        },
        biases=("q", "v", "o", *MLP),
        learned_positions=True,
        reads="speech",
    ),
}
