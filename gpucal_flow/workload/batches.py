"""Looks at a batch in constant time, and runs none of its code: a lazy mapping would load what it is asked for."""

from collections import UserDict
from collections.abc import Sequence
from itertools import islice
from typing import Any

MAX_PARTS = 8


def shape_of(batch: Any, tensor: type, depth: int = 2) -> Sequence[int]:
    """The shape of its first tensor, or (). Of the parts that are no tensors, only the first is opened."""
    kind = type(batch)
    if kind is dict:
        parts = [*islice(batch.values(), MAX_PARTS)]
    else:
        parts = batch[:MAX_PARTS] if kind in (list, tuple) else [batch] if issubclass(kind, tensor) else _parts(batch)
    for part in parts:
        if issubclass(type(part), tensor) and not part.is_nested and (shape := part.shape):
            return shape  # type: ignore[no-any-return]
    is_nested = depth and parts and parts[0] is not batch and type(parts[0]) not in (int, float, str)
    return shape_of(parts[0], tensor, depth - 1) if is_nested else ()


def tensors_in(output: Any, tensor: type) -> list[Any]:
    """Itself, or those among its first parts."""
    return [part for part in (output, *_parts(output)) if issubclass(type(part), tensor)]


def tokens_in(batch: Any, tensor: type) -> int:
    ids = dict.get(members_of(batch), "input_ids")
    return int(ids.numel()) if ids is not None and issubclass(type(ids), tensor) else 0


def _parts(batch: Any) -> list[Any]:
    """By the methods of the built-in type, which a subclass may have replaced."""
    sequence = next((kind for kind in (list, tuple) if issubclass(type(batch), kind)), None)
    return [*islice(sequence.__iter__(batch) if sequence else dict.values(members_of(batch)), MAX_PARTS)]


def members_of(batch: Any) -> dict[Any, Any]:
    """A tokenizer's BatchEncoding is a UserDict."""
    members = vars(batch).get("data") if UserDict in type(batch).__mro__ else batch
    return members if issubclass(type(members), dict) else {}
