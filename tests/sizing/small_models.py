"""A small model of each family, as transformers and PEFT really build it."""

import gpucal_flow as gc
from tests.sizing.real_runs import peak_gib

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
BATCH, SEQ, VOCABULARY = 2, 128, 1024
_SHAPE = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_DENSE = _SHAPE | {"intermediate_size": 384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_GROUPED = _DENSE | {"num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
# With dropout, a CPU keeps the whole attention matrix and a GPU does not.
_BERT = _DENSE | {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
CONFIGS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"head_dim": 64},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "granite": _GROUPED,
    "smollm3": _GROUPED,
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3": _GROUPED,
    "qwen3_moe": _EXPERTS,
    "gemma": _GROUPED,
    "gemma2": _GROUPED,
    "gemma3_text": _GROUPED,
    "phi": _DENSE,
    "phi3": _DENSE,
    "gpt2": _SHAPE | {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 1},
    "gpt_neox": _DENSE,
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": _SHAPE | {"hidden_dim": 384, "dropout": 0.0, "attention_dropout": 0.0},
}

_ROUTED = _DENSE | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "n_shared_experts": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = _ROUTED | {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
_LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4}
_INDEXED = _LATENT | {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 32}
_LOCAL = _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
_DELTA |= {"linear_value_head_dim": 32, "shared_expert_intermediate_size": 96}
_GEMMA_4 = _GROUPED | {"sliding_window": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
_T5 = {"d_model": 128, "d_kv": 32, "d_ff": 384, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
_T5 |= {"vocab_size": VOCABULARY, "dropout_rate": 0.0, "decoder_start_token_id": 0}
_WHISPER = {"d_model": 128, "vocab_size": VOCABULARY, "max_source_positions": 200, "max_target_positions": SEQ}
_WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
for _side, _layers in (("encoder", 3), ("decoder", 2)):
    _WHISPER |= {f"{_side}_layers": _layers, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 384}
# Their counts leave out a few vectors, such as attention sinks.
NEARLY_EXACT = {
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 2, "attention_chunk_size": 32},
    "ministral3": _GROUPED,
    "mistral4": _LATENT,
    "granitemoe": _LOCAL,
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | {"sliding_window": 32},
    "olmoe": _DENSE | {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": _EXPERTS | _DELTA,
    "qwen3_5_text": _GROUPED | _DELTA,
    "qwen3_5_moe_text": _EXPERTS | _DELTA,
    "gemma4_text": _GEMMA_4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True},
    "gpt_oss": _LOCAL | {"sliding_window": 32},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _INDEXED,
    "deepseek_v4": _ROUTED
    | {"head_dim": 64, "q_lora_rank": 48, "o_lora_rank": 32, "o_groups": 2}
    | {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8, "sliding_window": 32},
    "glm4": _GROUPED | {"attention_bias": False},
    "glm4_moe": _GROUPED | _ROUTED,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _INDEXED | {"indexer_types": ["full", "shared"] * 2},
    "minimax_m2": _LOCAL,
    "mimo_v2_flash": _GROUPED
    | _ROUTED
    | {"n_shared_experts": None, "v_head_dim": 16, "head_dim": 48}
    | {"swa_num_key_value_heads": 4, "sliding_window": 32},
    "laguna": _EXPERTS | {"shared_expert_intermediate_size": 96, "num_attention_heads_per_layer": [4, 8, 8, 4]},
    "nemotron_h": _GROUPED
    | _ROUTED
    | {"hybrid_override_pattern": "ME*-", "moe_shared_expert_intermediate_size": 96}
    | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "moe_latent_size": 64},
    "modernbert": _DENSE | {"cls_token_id": 1, "sep_token_id": 1, "local_attention": 32},
    "vit": _SHAPE | {"intermediate_size": 384, "image_size": 88, "patch_size": 8, "num_labels": 10},
    "t5": _T5,
    "mt5": _T5,
    "whisper": _WHISPER,
}
# Without their fused kernels, which need a GPU, these keep more than the formula says.
NEED_KERNELS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "deepseek_v4")
_TASKS = {"vit": "ImageClassification", "t5": "Seq2SeqLM", "mt5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}
_TASKS["mistral4"] = "PreTraining"  # its causal model is not listed as one


def config_of(family):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **(CONFIGS | NEARLY_EXACT)[family])


def build(family, precision="fp32", attention=None, checkpointing=False, lora_targets=None, lora_rank=None, **_):
    """Takes the options of an estimate."""
    import torch
    import transformers

    kind = getattr(transformers, "AutoModelFor" + _TASKS.get(family, "MaskedLM" if "bert" in family else "CausalLM"))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    attention = attention or ("eager" if family.endswith("t5") else None)  # as the formula assumes
    model = kind.from_config(config_of(family), dtype=dtype, attn_implementation=attention)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora_targets:
        import peft

        modules = "all-linear" if lora_targets == "all" else [f"{name}_proj" for name in lora_targets.split(",")]
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules=modules))
    return model


def real_peak_gib(family, **options):
    import torch

    trains = options.get("method") != "inference"

    def batch():
        tokens = torch.randint(2, VOCABULARY, (BATCH, SEQ), generator=torch.Generator().manual_seed(0))
        dtype = torch.bfloat16 if options.get("precision") == "bf16" else torch.float32
        if family == "vit":
            return {"pixel_values": torch.rand(BATCH, 3, 88, 88, dtype=dtype), "labels": tokens[:, 0] % 10}
        if family == "whisper":
            return {"input_features": torch.rand(BATCH, 80, 400, dtype=dtype), "labels": tokens, "use_cache": False}
        if not trains:
            return {"input_ids": tokens, "logits_to_keep": 1}
        padded = torch.ones_like(tokens)
        padded[0, -1] = 0
        return {"input_ids": tokens, "labels": tokens, "attention_mask": padded, "use_cache": False}

    autocast = torch.bfloat16 if options.get("precision") == "bf16-mixed" else None
    return peak_gib(lambda: build(family, **options), batch, autocast=autocast, trains=trains)


def formula_error(family, **options):
    found = gc.estimate(config_of(family), batch=BATCH, seq=SEQ, **options)
    return found.allocated_gib / real_peak_gib(family, **options) - 1
