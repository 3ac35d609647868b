"""Reads a pickle of plain types without `pickle`: no opcode that could import or call anything is implemented."""

import pickletools
from collections.abc import Callable
from typing import Any

from gpucal_flow.util.errors import GpucalError

MAX_OPCODES = 10_000_000
_NUMBERS = ("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT")
_VALUES = frozenset((*_NUMBERS, "NONE", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"))
_NEW: dict[str, Callable[[], object]] = {
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": list,
    "EMPTY_DICT": dict,
    "NEWFALSE": bool,
    "NEWTRUE": lambda: True,
}
# How many values an opcode takes from the stack. The others take all since the last mark.
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_GATHERING = frozenset((*_TAKEN, "TUPLE", "LIST", "DICT", "APPENDS", "SETITEMS"))


def parse_pickle(data: bytes) -> Any:
    """Dicts, lists, text, numbers, booleans and None. A tuple comes back as a list. The result may have cycles."""
    try:
        return _run(data)
    except GpucalError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise GpucalError("it is cut short, or is not a pickle") from None


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if count > MAX_OPCODES:
            raise GpucalError(f"it has over {MAX_OPCODES:,} values")
        if name in _VALUES:
            stack.append(argument)
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _NEW:
            stack.append(_NEW[name]())
        elif name in _GATHERING:
            _gather(name, stack, len(stack) - _TAKEN[name] if name in _TAKEN else marks.pop())
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise GpucalError(f"it holds more than plain types (pickle opcode {name}), so none of it was used")
    return stack[-1]


def _gather(name: str, stack: list[Any], start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if name == "DICT":
        stack.append({})
    if name.startswith(("DICT", "SETITEM")):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    else:
        stack.append(items)
