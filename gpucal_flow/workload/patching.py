"""Wraps a library's function for as long as a watch lasts."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from gpucal_flow.workload import internals

Function = Callable[..., Any]


def patch(
    undo: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[[Function], Function], *, is_traced: bool = False
) -> None:
    """Replaces `owner.name` until `undo` closes. The compiler may trace through the wrapper only if `is_traced`."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    # Not recursive: whether the compiler sees what torch calls from here is none of our business.
    patched = (
        internals.never_compiled(wrapper) if is_traced else internals.hidden_from_compiler(wrapper, recursive=False)
    )
    setattr(owner, name, patched)

    @undo.callback
    def unpatch() -> None:
        if getattr(owner, name) is patched:  # under someone else's wrapper, ours stays and passes calls through
            setattr(owner, name, original)
