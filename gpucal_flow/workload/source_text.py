"""A line of source as it may be stored: with its string literals blanked, and without its comment."""

import contextlib
import functools
import io
import linecache
import re
import tokenize
from pathlib import Path

from gpucal_flow.util.bounded import read_file
from gpucal_flow.util.errors import GpucalError

BLANK = '"..."'
MAX_FILE_BYTES, MAX_TEXT_LENGTH = 2 * 2**20, 200
_OPENING = r"""(?P<prefix>(?<!\w)[A-Za-z]{1,2})?(?P<quote>'''|\"\"\"|'|")"""
_STRING_OR_COMMENT = re.compile(rf"{_OPENING}|#.*")
_IN_A_FIELD = re.compile(rf"{_OPENING}|[{{}}]")
_IN_A_STRING = re.compile(r"""\\[^{]|\{\{|[{'"\n]""")
_PREFIX = re.compile(r"(?i)[bfrtu]|[bft]r|r[bft]")


@functools.lru_cache(maxsize=256)
def source_text(path: str, line: int) -> str | None:
    """None if the file cannot be read, is not Python, or has no code on that line."""
    with contextlib.suppress(GpucalError, OSError, SyntaxError, ValueError, LookupError, RecursionError):
        lines = _source(path).split("\n")[:line]
        if len(lines) == line:
            return without_literals("\n".join(lines)).rpartition("\n")[2].strip()[:MAX_TEXT_LENGTH] or None
    return None


def without_literals(source: str) -> str:
    """Python source on the same lines, without comments and with BLANK for each string. It need not be valid."""
    parts, position = [], 0
    while found := _STRING_OR_COMMENT.search(source, position):
        end = _end_of_string(source, found) if found["quote"] else found.end()
        parts.append(source[position : found.start()])
        if found["quote"]:
            keyword = "" if _PREFIX.fullmatch(found["prefix"] or "") else found["prefix"] or ""  # as in `if"a"`
            parts.append(keyword + "\n".join([BLANK] * (source.count("\n", found.end(), end) + 1)))
        position = end
    return "".join(parts) + source[position:]


def _end_of_string(source: str, opening: re.Match[str]) -> int:
    quote, position = opening["quote"], opening.end()
    has_fields = (opening["prefix"] or "").lower() in ("f", "fr", "rf", "t", "tr", "rt")
    while found := _IN_A_STRING.search(source, position):
        if source.startswith(quote, found.start()):
            return found.start() + len(quote)
        if found[0] == "\n" and len(quote) == 1:
            return found.start()
        position = _end_of_field(source, found.end()) if has_fields and found[0] == "{" else found.end()
    return len(source)


def _end_of_field(source: str, position: int) -> int:
    """From Python 3.12, an f-string's field may hold strings in the same quotes."""
    depth = 1
    while depth and (found := _IN_A_FIELD.search(source, position)):
        position = _end_of_string(source, found) if found["quote"] else found.end()
        depth += {"{": 1, "}": -1}.get(found[0], 0)
    return len(source) if depth else position


def _source(path: str) -> str:
    if not Path(path).is_file():  # a notebook's cell is only in that cache
        cached = linecache.cache.get(path, ())
        return "".join(cached[2]) if len(cached) == 4 else ""
    if Path(path).suffix.lower() not in (".py", ".pyw", ""):  # a template's code carries the template's name
        return ""
    data = read_file(Path(path), MAX_FILE_BYTES, "source file")
    return io.TextIOWrapper(io.BytesIO(data), tokenize.detect_encoding(io.BytesIO(data).readline)[0]).read()
