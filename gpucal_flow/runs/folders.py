"""The summaries of the profiles in a folder and those below it."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpucal_flow.model import codec
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.runs.summaries import is_self_contained, summary_of
from gpucal_flow.storage import files
from gpucal_flow.util.errors import GpucalError, describe

MAX_FILES = 1_000_000
_SUFFIXES = (".json", ".json.gz")


def in_path(path: Path, unreadable: dict[str, str]) -> Iterator[TaskSummary]:
    """`path` is a folder, or one profile."""
    is_folder = path.is_dir()
    root = path if is_folder else path.parent
    name = root.resolve().name
    for number, file in enumerate(_walk(path, unreadable) if is_folder else [path]):
        if number == MAX_FILES:
            raise GpucalError(f"{path} has over {MAX_FILES:,} JSON files: name a folder within it")
        is_any_page = is_folder and file.suffix == ".html"
        folder = _job_folder(file.parts[len(root.parts) : -1]) or name
        yield from _summary(partial(_read_file, file, is_any_page), str(file), folder, unreadable)


def in_object_store(folder: Any, unreadable: dict[str, str]) -> Iterator[TaskSummary]:
    def read(path: Any) -> object:
        with path.open("rb") as file:
            return files.parse_stream(file)

    try:
        paths = sorted(folder.rglob("*.json"), key=str)
    except OSError as error:
        raise GpucalError(f"cannot list {folder}: {describe(error)}") from None
    for path in paths:
        yield from _summary(partial(read, path), str(path), folder.name, unreadable)


def _job_folder(parts: Sequence[str]) -> str:
    """A folder with a digit in its name is taken for one run's, such as a date or an id, like those below it."""
    return "/".join(itertools.takewhile(lambda part: not any(map(str.isdigit, part)), parts))


def _walk(folder: Path, unreadable: dict[str, str]) -> Iterator[Path]:
    """Hidden files and folders are left out, and so is a page that lies beside its own JSON."""

    def refused(error: OSError) -> None:
        unreadable[str(error.filename)] = f"cannot list it: {error.strerror}"

    for parent, subfolders, names in os.walk(folder, onerror=refused):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        present, place = set(names), Path(parent)
        for name in sorted(names):
            is_lone_page = name.endswith(".html") and f"{name.removesuffix('.html')}.json" not in present
            if not name.startswith(".") and (is_lone_page or name.lower().endswith(_SUFFIXES)):
                yield place / name


def _read_file(path: Path, is_any_page: bool) -> object:
    """None for a page that is not ours."""
    outline = files.read_outline(path)
    if isinstance(outline, Mapping) and is_self_contained(outline) and not codec.blames_hardware(outline):
        return outline
    try:
        return files.read_document(path)
    except GpucalError:
        if is_any_page:
            return None
        raise


def _summary(read: Callable[[], object], source: str, folder: str, unreadable: dict[str, str]) -> Iterator[TaskSummary]:
    try:
        document = read()
        kind = str(document.get("format")) if isinstance(document, Mapping) else ""
        # Our other outputs, such as an earlier history, are no damaged profiles.
        if document is not None and (kind == codec.FORMAT or not kind.startswith("gpucal.")):
            yield replace(summary_of(document, source), folder=folder)
    except GpucalError as error:
        unreadable[source] = str(error)
    except OSError as error:
        unreadable[source] = f"cannot read it: {describe(error)}"
