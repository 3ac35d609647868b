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


def config_of(family):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **CONFIGS[family])


def build(family, precision="fp32", attention=None, checkpointing=False, lora_targets=None, lora_rank=None, **_):
    """Takes the options of an estimate."""
    import torch
    import transformers

    kind = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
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
