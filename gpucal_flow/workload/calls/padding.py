"""The share of the input tokens that are padding, from a sample of the attention masks."""

import functools
from typing import Any

from gpucal_flow.workload.calls.readback import Readback

# The first masks are all read. Then one in so long, which stands for those since the last.
FIRST_MASKS, READ_EVERY_S = 100, 0.02


class PaddingLog:
    def __init__(self, readback: Readback) -> None:
        self._readback = readback
        self._masks = self._unread_tokens = self._tokens = 0
        self._padding = self._last_share = self._due_s = 0.0
        self._lengths: set[int] = set()

    def add(self, mask: Any, now_s: float) -> None:
        if not (size := mask.numel()):
            return
        self._masks, self._unread_tokens = self._masks + 1, self._unread_tokens + size
        if len(self._lengths) < 2:
            self._lengths.add(mask.shape[1])
        if (self._masks <= FIRST_MASKS or now_s >= self._due_s) and self._readback.can_read(mask.device):
            tokens, self._unread_tokens, self._due_s = self._unread_tokens, 0, now_s + READ_EVERY_S
            self._readback.ask(_real_tokens_in(mask), functools.partial(self._counted, tokens, size))

    def share(self) -> float | None:
        """The last mask that was read also stands for those after it."""
        unread = self._unread_tokens
        return (self._padding + unread * self._last_share) / (self._tokens + unread) if self._tokens else None

    def only_length(self) -> int | None:
        lengths = [*self._lengths]
        return lengths[0] if len(lengths) == 1 else None

    def _counted(self, tokens: int, size: int, real: int) -> None:
        if real:
            self._last_share = 1 - real / size
            self._tokens, self._padding = self._tokens + tokens, self._padding + tokens * self._last_share


def _real_tokens_in(mask: Any) -> Any:
    """As a tensor, which is 0 for a mask of another convention: an additive one, or one that is True on the padding.

    Those are never integers, and are known by a row that would have no token.
    """
    if not (mask.is_floating_point() or str(mask.dtype) == "torch.bool"):
        return mask.count_nonzero()
    in_rows = (mask > 0).sum(1)
    return in_rows.sum() * in_rows.all()
