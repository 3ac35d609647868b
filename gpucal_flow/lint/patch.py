"""Edits to the source, and the unified diff that makes them."""

import ast
import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpucal_flow.lint.files import File, parse
from gpucal_flow.lint.program import Argument, Program
from gpucal_flow.lint.pytorch import OLD_AMP
from gpucal_flow.util.grouping import grouped

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|\Z)")  # as Python counts them


@dataclass(frozen=True)
class Edit:
    file: File
    node: ast.expr
    text: str
    kind: str = "replace"
    """Or "append" or "prepend": `text` is then a new argument of the call `node`."""


def set_argument(program: Program, argument: Argument, value: object) -> Edit | None:
    """The edit. None unless the argument is left out, a literal, or a constant that is plainly for this purpose."""
    file = program.scopes.files[argument.call]
    if argument.given is None:
        return Edit(file, argument.call, f"{argument.name}={value!r}", "append")
    literal = program.names.origin(argument.given)
    if not isinstance(literal, ast.Constant) or literal not in program.scopes.files:
        return None
    file = program.scopes.files[literal]
    before = _lines(file)[literal.lineno - 1][: literal.col_offset].lower()
    last_name = (re.findall(rb"(\w+)[\"']?\s*(?::\s*\w+\s*)?[=:]\s*$", before[-200:]) or [b""])[0]
    hint = max(argument.name.removeprefix("dataloader_").split("_"), key=len).rstrip("s").encode()
    return Edit(file, literal, repr(value)) if literal is argument.given or hint in last_name else None


def modernise_amp(program: Program) -> list[Edit | None]:
    """The edits to torch.amp, None for an unsafe one: autocast's positional order differs, and `torch` is needed."""
    edits: list[Edit | None] = []
    for call in program.calls(OLD_AMP):
        file, kind = program.scopes.files[call], program.name_of(call.func).rpartition(".")[2]
        imports = program.scopes.bindings_in(file.tree, "torch")
        has_torch = imports and all(program.name_of(node) == "torch" for node in imports)
        if has_torch and not (kind == "autocast" and call.args):
            edits += [Edit(file, call.func, f"torch.amp.{kind}"), Edit(file, call, '"cuda"', "prepend")]
        else:
            edits.append(None)
    return edits


def edited(edits: Iterable[Edit]) -> dict[File, bytes]:
    """Each file's new bytes. A file that a patch cannot change, or that would no longer parse, is left out."""
    by_file = grouped(dict.fromkeys(edits), lambda edit: edit.file)
    changed = {}
    for file, its_edits in by_file.items():
        text = b"".join(_lines(file))
        for start, end, new in sorted(_splices(file, its_edits), reverse=True):
            text = text[:start] + new + text[end:]
        try:
            parse(text.decode())
        except SyntaxError:
            continue
        if file.encoding != "utf-16":  # git and patch take that for a binary file
            changed[file] = text.decode().encode(file.encoding)
    return changed


def unified_diff(changed: Mapping[File, bytes], folder: Path) -> bytes:
    """A patch for `git apply` or `patch -p1` in `folder`. Encodings and line ends stay as they are."""
    lines: list[bytes] = []
    for file, data in changed.items():
        name = os.fsencode(file.path.relative_to(folder).as_posix())
        old, new = (re.findall(rb"[^\n]*\n|[^\n]+", version) for version in (file.data, data))
        lines += difflib.diff_bytes(
            difflib.unified_diff, old, new, _header_name(b"a/" + name), _header_name(b"b/" + name)
        )
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _header_name(name: bytes) -> bytes:
    """The name, quoted as git does where it could otherwise end its line or be misread."""
    escaped = re.sub(rb'[\x00-\x1f\x7f"\\]', lambda found: b"\\%03o" % found[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)


def _lines(file: File) -> list[bytes]:
    """The file's lines in UTF-8, which the syntax tree's columns count."""
    return _LINE.findall(file.data.decode(file.encoding).encode())


def _splices(file: File, edits: Sequence[Edit]) -> Iterator[tuple[int, int, bytes]]:
    """Each edit's start, end and new text."""
    lines = _lines(file)
    text = b"".join(lines)

    def span(node: ast.expr | ast.keyword) -> tuple[int, int]:
        start, end = (sum(map(len, lines[: (number or 1) - 1])) for number in (node.lineno, node.end_lineno))
        return start + node.col_offset, end + (node.end_col_offset or 0)

    added: dict[ast.Call, list[bytes]] = {}
    for edit in edits:
        if edit.kind == "replace" or not isinstance(call := edit.node, ast.Call):
            yield *span(edit.node), edit.text.encode()
        elif edit.kind == "append":
            added.setdefault(call, []).append(edit.text.encode())
        elif starts := [span(one)[0] for one in _arguments(call)]:
            yield min(starts), min(starts), f"{edit.text}, ".encode()
        else:
            yield span(call)[1] - 1, span(call)[1] - 1, edit.text.encode()
    for call, arguments in added.items():
        closing = span(call)[1] - 1
        if not _arguments(call):
            yield closing, closing, b", ".join(arguments)
            continue
        last_start, last_end = max(span(one) for one in _arguments(call))
        # Only brackets, a comma, comments and white space can follow the last argument.
        tail = re.sub(rb"#[^\r\n]*", lambda comment: b" " * len(comment[0]), text[last_end:closing])
        has_comma, place = tail.rstrip().endswith(b","), last_end + len(tail.rstrip())
        if has_comma and (line_end := re.search(rb"(\r\n|\r|\n)[ \t]*\Z", tail)):
            line = text[:last_start].splitlines()[-1]
            indent, place = line[: len(line) - len(line.lstrip())], last_end + line_end.start()
            yield place, place, b"".join(line_end[1] + indent + argument + b"," for argument in arguments)
        else:
            yield place, place, (b" " if has_comma else b", ") + b", ".join(arguments)


def _arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
    return [*call.args, *call.keywords]
