"""Checks on what a caller gives us. Each error names the argument."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from gpucal_flow.util.errors import GpucalError, describe


def as_number(name: str, value: object, lowest: float, highest: float) -> float:
    """The value as a number in range. Text counts too: command lines, variables and templates give nothing else."""
    try:
        if not isinstance(value, bool) and lowest <= (number := float(str(value))) <= highest:
            return number
    except ValueError:
        pass
    raise GpucalError(f"{name} must be a number from {lowest:g} to {highest:g}, not {value!r}")


def as_flag(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise GpucalError(f"{name} must be true or false, not {value!r}")
    return word in ("1", "true", "yes", "on")


def as_count(name: str, value: object, highest: int = 10_000, lowest: int = 0) -> int:
    number = as_number(name, value, lowest, highest)
    if not number.is_integer():
        raise GpucalError(f"{name} must be a whole number, not {value!r}")
    return int(number)


def as_choices(name: str, value: object, known: Sequence[str]) -> tuple[str, ...]:
    """Some of `known`, given as a list or as text that commas or spaces separate."""
    parts = value if isinstance(value, (list, tuple, set, frozenset)) else [value] if value else []
    words = " ".join(map(str, parts)).replace(",", " ").lower().split()
    require_known(name, words, known)
    return tuple(word for word in known if word in words)


def as_function(name: str, value: object) -> Callable[..., Any]:
    """A function, or the one that "module:function" names, where only text can be given."""
    found = value
    if isinstance(value, str):
        import pkgutil

        try:
            found = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise GpucalError(f"{name} names {value!r}, which cannot be imported ({describe(error)})") from None
    if not callable(found):
        raise GpucalError(f'{name} must be a function, or its name as "module:function", not {value!r}')
    return found


def as_path(value: str | os.PathLike[str]) -> Path:
    """The path with ~ expanded. pathlib would raise for a name like Excel's ~$prices.csv, which is no user's home."""
    return Path(os.path.expanduser(value))  # noqa: PTH111


def require_known(kind: str, names: Iterable[object], known: Collection[str]) -> None:
    """Refuse the first unknown name, with the nearest valid choice."""
    for name in names:
        if name not in known:
            import difflib  # a task with no wrong name does not pay for it

            nearest = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}"
            raise GpucalError(f"unknown {kind} {name!r}; {hint}")
