"""Dataclasses to plain JSON values and back, checked against their annotations."""

import dataclasses
import functools
import types
import typing
from datetime import datetime, timezone
from typing import Any, Literal, TypeVar

from gpucal_flow.record.errors import GpucalError
from gpucal_flow.record.series import Series

_T = TypeVar("_T")
# Far above any real figure, and low enough that arithmetic on it cannot overflow.
_LARGEST_NUMBER = 1e20
_WORDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number", list: "a list"}


def to_plain(value: Any) -> Any:
    if isinstance(value, Series):  # nearly all of a profile's values, and plain already
        return {"step_s": value.step_s, "min": value.min[:], "mean": value.mean[:], "max": value.max[:]}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}


def from_plain(kind: type[_T], value: Any, where: str = "") -> _T:
    """Keys that `kind` does not know are ignored. A wrong value is refused by its place."""
    return typing.cast(_T, _decode(kind, value, where))


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _decode_union(arguments, value, where)
    if origin is Literal:
        _expect(value in arguments, where, "one of " + ", ".join(arguments))
        return value
    if origin is list:
        _expect(isinstance(value, list), where, "a list")
        if arguments[0] == float | None and all(v is None or _is_number(v) for v in value):
            return value[:]
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        _expect(isinstance(value, dict), where, "an object")
        present = ((key, item) for key, item in value.items() if item != {})
        return {str(key): _decode(arguments[1], item, f"{where}.{key}") for key, item in present}
    if kind is datetime:
        return _decode_time(value, where)
    if dataclasses.is_dataclass(kind):
        return _decode_dataclass(kind, value, where)
    return _decode_scalar(kind, value, where)


def _decode_union(options: tuple[Any, ...], value: Any, where: str) -> Any:
    if value is None and type(None) in options:
        return None
    return _decode(type(value) if type(value) in options else options[0], value, where)


def _decode_scalar(kind: type, value: Any, where: str) -> Any:
    if kind is int:
        _expect(_is_number(value) and value == int(value), where, _WORDS[int])
        return int(value)
    _expect(_is_number(value) if kind is float else isinstance(value, kind), where, _WORDS[kind])
    return value


def _decode_time(value: Any, where: str) -> datetime:
    try:
        time = datetime.fromisoformat(str(value).replace("Z", "+00:00"))
    except ValueError:
        raise GpucalError(f"{where} should be an ISO 8601 time") from None
    _expect(1970 <= time.year < 9000, where, "a time in this era")
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _decode_dataclass(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, dict), where, "an object")
    known = {}
    for name, (hint, required) in _fields_of(kind).items():
        place = f"{where}.{name}" if where else name
        if name in value:
            known[name] = _decode(hint, value[name], place)
        elif required:
            raise GpucalError(f"{place} is missing")
    try:
        return kind(**known)
    except ValueError as error:
        raise GpucalError(f"{where}: {error}") from None


@functools.cache
def _fields_of(kind: type) -> dict[str, tuple[Any, bool]]:
    hints = typing.get_type_hints(kind)
    return {
        field.name: (hints[field.name], field.default is field.default_factory is dataclasses.MISSING)
        for field in dataclasses.fields(kind)
    }


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST_NUMBER  # NaN compares false


def _expect(holds: bool, where: str, wanted: str) -> None:
    if not holds:
        raise GpucalError(f"{where} should be {wanted}")
