"""Reads a model call's arguments and its result, in constant time and from their shapes alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpucal_flow.workload import batches
from gpucal_flow.workload.calls.hook import ModelCall

_COLOUR_CHANNELS = 3
# What a model of the user's may call its attention mask. These count only if they are as a tokenizer makes it.
_OTHER_MASK_NAMES = ("mask", "attn_mask", "input_mask")


class Inputs(NamedTuple):
    shape: Sequence[int]
    """Of the first tensor."""
    items: int
    """0 if there is no tensor to tell by."""
    token_ids: Any
    mask: Any
    """One row an item, so not a causal mask."""


def inputs_of(call: ModelCall, argument_names: Sequence[str], torch: Any) -> Inputs:
    tensor, values = torch.Tensor, [*call.arguments, *call.options.values()]
    first: Any = values[0] if values else None
    names = ("input_ids",) if call.is_generation else argument_names
    named = {**dict(zip(names, call.arguments, strict=False)), **call.options}
    members = {} if type(first) is tensor else batches.members_of(first)  # sentence-transformers passes one dict

    def argument(name: str) -> Any:
        return named.get(name, dict.get(members, name))

    ids, mask = argument("input_ids"), argument("attention_mask")
    token_ids: Any = first if ids is None else ids
    if not _is_tokens(token_ids, torch):
        token_ids = None
    shape = batches.shape_of(values, tensor)
    if type(first) is list and len(shape) == 3 and shape[0] == _COLOUR_CHANNELS:  # a detector's images
        items = len(first)
    elif len(shape) == 1 and type(first) is tensor and first.is_floating_point():  # the features of one item
        items = 1
    else:
        items = int(shape[0]) if shape else 0
    if mask is None and token_ids is not None:
        others = map(argument, _OTHER_MASK_NAMES)
        mask = next((one for one in others if _is_tokens(one, torch) and one.shape == token_ids.shape), mask)
    rows = items if token_ids is None else token_ids.shape[0]
    has_mask = _is_dense(mask, torch) and mask.dim() == 2 and mask.shape[0] == rows
    return Inputs(shape, items, token_ids, mask if has_mask else None)


def generated_by(call: ModelCall, prompt_length: int, torch: Any) -> tuple[int, int] | None:
    """The sequences that `generate` returned, and the new tokens in them all."""
    shape = batches.shape_of(call.output, torch.Tensor)
    if len(shape) != 2:
        return None
    is_encoder_decoder = getattr(getattr(call.module, "config", None), "is_encoder_decoder", False)
    return shape[0], shape[0] * max(shape[1] - (1 if is_encoder_decoder else prompt_length), 0)


def _is_tokens(value: Any, torch: Any) -> bool:
    return _is_dense(value, torch) and value.dim() == 2 and value.dtype in (torch.int64, torch.int32)


def _is_dense(value: Any, torch: Any) -> bool:
    return type(value) is torch.Tensor and not value.is_nested and value.layout == torch.strided
