"""Profiles in files: read as people save them, and written whole or not at all."""

import base64
import contextlib
import gzip
import io
import json
import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO

from gpucal_flow.util import bounded
from gpucal_flow.util.errors import GpucalError

# A week of 64 GPUs, indented by an editor, is under half of this.
MAX_BYTES = 128 * 1024 * 1024
BASE64_START = "eyJmb3JtYXQi"  # {"format"
_GZIP_MAGIC = b"\x1f\x8b"
_IN_A_PAGE = re.compile(r'<script id="gpucal-data" type="application/json">([^<]*)</script>')
# A series' values as we write them. They are nine tenths of a burn's result, and cost far less to match than to parse.
_SERIES = re.compile(rb'"series":\{(?:"\w+":\{(?:"\w+":(?:\[[-+.,0-9enul]*\]|[-+.0-9e]+)[,}])+,?)+\}')
# A profile's GPUs lie between its verdicts and its host, which seldom take half of this each.
_END_BYTES = 256 * 1024


def read_document(path: Path, *, with_series: bool = True) -> object:
    """A file's profile as JSON. `with_series=False` allows its history to be left out, for speed."""
    return _parse_bytes(bounded.read_file(path, MAX_BYTES, "profile"), with_series)


def read_outline(path: Path) -> object:
    """A JSON profile with only its last GPU and no series, read from the file's two ends. None if that cannot be done.

    It costs the same for a week as for a minute. What lies between the ends is not checked.
    """
    try:
        if not path.is_file():
            return None
        with path.open("rb", buffering=0) as file:
            head = file.read(_END_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - _END_BYTES, len(head)))
            data = head + file.read(_END_BYTES)
        first, last = head.index(b'"devices":'), data.rindex(b'"topology":')
        rest = data[data.rindex(b'"gaps":', first, last) :].split(b'"series":')
        rest[1:] = (part[part.index(b'"gaps":') :] for part in rest[1:])
        return bounded.parse_json(b"".join([head[:first], b'"devices":[{', *rest]).decode())
    except (OSError, ValueError):
        return None


def parse_stream(file: BinaryIO) -> object:
    return _parse_bytes(bounded.read_stream(file, MAX_BYTES, "profile"), with_series=True)


def _parse_bytes(data: bytes, with_series: bool) -> object:
    if data.startswith(_GZIP_MAGIC):
        try:
            data = bounded.read_stream(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_BYTES, "profile")
        except (OSError, EOFError, zlib.error):
            raise GpucalError("the gzip data is cut short or damaged") from None
    if not with_series:
        data = _SERIES.sub(b'"series":{}', data)
    try:
        return parse_text(data.decode(json.detect_encoding(data)))  # PowerShell's ">" writes UTF-16
    except UnicodeDecodeError:
        raise GpucalError("not a gpucal profile: it is not UTF-8 or UTF-16 text") from None


def parse_text(text: str) -> object:
    """A profile's JSON, or one of our HTML pages."""
    bounded.require_size(len(text), MAX_BYTES, "profile")
    text = text.strip()
    if not text:
        raise GpucalError("it is empty")
    if text.startswith(BASE64_START):
        with contextlib.suppress(ValueError):
            text = base64.b64decode(text).decode()
    if text.startswith("<") and (embedded := _IN_A_PAGE.search(text)):
        text = embedded[1]
    if not text.startswith("{"):
        raise GpucalError("not a gpucal profile: it does not start with a JSON object")
    try:
        return bounded.parse_json(text)
    except json.JSONDecodeError as error:
        cut = text.count("{") > text.count("}")
        problem = "truncated" if cut else "not valid"
        raise GpucalError(f"the JSON is {problem} (line {error.lineno}, column {error.colno})") from None


def write_json(path: Path, document: object) -> None:
    write_atomically(path, json.dumps(document, separators=(",", ":"), allow_nan=False).encode() + b"\n")


def write_atomically(path: Path, data: bytes) -> None:
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
        return
    path = path.resolve()  # write through a symbolic link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".gpucal-{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which can be written once and must never be replaced."""
    return str(path).startswith(("/dev/std", "/dev/fd/")) or (path.exists() and not path.is_file())
