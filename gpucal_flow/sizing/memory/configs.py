"""From the Hugging Face config of one of FAMILIES to an Architecture."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpucal_flow.sizing.memory.architecture import Architecture, Layer
from gpucal_flow.sizing.memory.config_keys import Keys
from gpucal_flow.sizing.memory.families import FAMILIES, Family
from gpucal_flow.sizing.memory.layers import norm_parameters, stack_of
from gpucal_flow.sizing.memory.towers import TOWERS, conformer_parameters
from gpucal_flow.util.errors import GpucalError

_WITHOUT_LOGITS = ("Classification", "QuestionAnswering", "MultipleChoice")


def family_of(name: str, config: Mapping[str, Any]) -> Family | None:
    """The formula's traits, or None without one. A tower may be put before a language model of any type."""
    family, text = FAMILIES.get(name), config.get("text_config")
    inner = str(text.get("model_type") or name).strip().lower() if isinstance(text, dict) else name
    if family is None or inner in (name, f"{name}_text"):
        return family
    return replace(FAMILIES[inner], tower=family.tower) if inner in FAMILIES else None


def architecture_of(name: str, family: Family, config: Mapping[str, Any]) -> tuple[Architecture, list[str]]:
    """The architecture, and what the user should know about how the config was read."""
    keys = Keys(family.implied | text_keys(config), family.defaults)
    if feed_forward := str(keys.get("feed_forward_proj", "")):  # T5's name for the gate and the activation
        gated, activation = feed_forward.startswith("gated-"), feed_forward.replace("gated-gelu", "gelu_new")
        family = replace(family, traits=family.traits | {"gated": gated, "activation": activation})
    task = task_of(config)
    model = _with_details(_skeleton(name, family, keys, task), keys)
    model = _with_ends(model, family, keys.renamed(family.keys), task)
    if family.tower and not task.endswith("ForCausalLM"):
        model = replace(model, tower_parameters=_tower_parameters(family.tower, config, model.width))
    notes = [
        f"The config leaves out {key}: {name}'s default of {size:,} was used." for key, size in keys.assumed.items()
    ]
    if not (model.gated or model.activation):
        notes.append("The config names no activation: a fused one was assumed. transformers' gelu_new keeps more.")
    return model, notes


def text_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's keys over those of the whole. The whole has the last word on tying the head."""
    text = config.get("text_config")
    merged = {**config, **text} if isinstance(text, dict) else dict(config)
    tied = config.get("tie_word_embeddings")
    return merged if tied is None else merged | {"tie_word_embeddings": tied}


def task_of(config: Mapping[str, Any]) -> str:
    """The class that the checkpoint was saved from, or nothing."""
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _skeleton(name: str, family: Family, keys: Keys, task: str) -> Architecture:
    traits, decoder = family.traits, keys.renamed(family.keys)
    has_encoder = family.encoder_keys is not None and not task.endswith("ForCausalLM")
    stack = stack_of(family, decoder, with_cross_attention=family.encoder_keys is not None)
    if has_encoder:
        encoder = stack_of(family, keys.renamed(family.encoder_keys or {}))
        if task.endswith(("EncoderModel", "AudioClassification")):
            stack, traits = encoder, traits | {"is_encoder": True}
        else:
            stack = (*(replace(layer, caches=()) + Layer(in_encoder=1) for layer in encoder), *stack)
    headless = (*_WITHOUT_LOGITS, "Model") if traits.get("is_encoder") else _WITHOUT_LOGITS
    return Architecture(
        family=name,
        width=keys.size("hidden_size"),
        stack=stack,
        vocabulary=0 if family.reads == "images" else keys.size("vocab_size"),
        has_head=family.reads != "images" and not task.endswith(headless),
        positions=decoder.size("max_position_embeddings") if family.learned_positions else 0,
        **traits,
    )


def _with_details(model: Architecture, keys: Keys) -> Architecture:
    return replace(
        model,
        tied=keys.flag("tie_word_embeddings", model.tied),
        activation=str(keys.get("hidden_activation", model.activation)),
        dropout=bool(keys.get("resid_pdrop", model.dropout)),
        soft_capped=bool(keys.get("final_logit_softcapping", model.soft_capped)),
    )


def _with_ends(model: Architecture, family: Family, keys: Keys, task: str) -> Architecture:
    """What comes before the first layer and after the last."""
    width = model.width
    other = norm_parameters(family, keys) * (1 + model.has_two_stacks)
    other += model.head.outputs if "head" in family.biases else 0
    other += keys.count("hidden_size_per_layer_input") * model.layers * (width + _layer_vocabulary(model, keys))
    if family.reads == "images":
        return _with_patches(model, keys, task, other)
    if family.reads == "speech" and (model.has_two_stacks or model.is_encoder):
        return _with_frames(model, keys, other)
    if model.is_encoder and family.learned_positions:  # token types, then the head's transform and norm, or the pooler
        other += (keys.size("type_vocab_size", 0) + width + (3 if model.has_head else 1)) * width
    elif model.is_encoder and model.has_head:
        other += (width + 1) * width
    return replace(model, other_parameters=other)


def _layer_vocabulary(model: Architecture, keys: Keys) -> int:
    return keys.size("vocab_size_per_layer_input", model.vocabulary)


def _with_patches(model: Architecture, keys: Keys, task: str, other: int) -> Architecture:
    image, patch, channels = map(keys.size, ("image_size", "patch_size", "num_channels"))
    if patch > image:
        raise GpucalError(f"patch_size ({patch}) is more than image_size ({image})")
    tokens, labels = (image // patch) ** 2 + 1, keys.get("id2label")
    outputs = keys.size("num_labels", len(labels) if isinstance(labels, dict) else 2)
    if task.endswith("Model"):
        outputs = model.width  # a pooler in place of the classifier
    other += (channels * patch**2 + 2 + tokens) * model.width + outputs * (model.width + 1)
    pixels = channels * image**2
    return replace(model, other_parameters=other, fixed_length=tokens, stem_values=pixels, stem_working_values=pixels)


def _with_frames(model: Architecture, keys: Keys, other: int) -> Architecture:
    # Two convolutions, three wide, turn a spectrogram into half as many tokens.
    bins, tokens, width = keys.size("num_mel_bins"), keys.size("max_source_positions"), model.width
    if model.is_encoder:
        model = replace(model, vocabulary=0, positions=0)
    return replace(
        model,
        other_parameters=other + (3 * bins + 3 * width + 2 + tokens) * width,
        fixed_length=tokens,
        stem_values=(2 * bins + 5 * width) * tokens,
        stem_working_values=2 * bins * tokens,
    )


def _tower_parameters(tower: str, config: Mapping[str, Any], text_width: int) -> int:
    readers = {"vision_config": TOWERS[tower].parameters, "audio_config": conformer_parameters}
    return sum(
        read(Keys(config[key]), text_width) for key, read in readers.items() if isinstance(config.get(key), dict)
    )
