"""Opens a saved profile, wherever it is."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpucal_flow.model.recording import Recording
from gpucal_flow.result import Profile, judge, restored
from gpucal_flow.storage import files, outerbounds
from gpucal_flow.util import bounded
from gpucal_flow.util.arguments import as_number, as_path
from gpucal_flow.util.errors import GpucalError, MissingExtraError, describe, needs_extra

# A run on Argo has dots in its id.
_PATHSPEC = re.compile(r"[A-Za-z_]\w*(/[\w.-]+){1,3}(?<!\.json)(?<!\.html)(?<!\.gz)(?<!\.csv)")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://")


def load(source: object, *, columns: str | Sequence[str] | None = None, interval: float | None = None) -> Profile:
    """Open a profile: a path, a dict, an XCom value, a Metaflow Task or pathspec, or an ObjectStoragePath.

    A dict may also be a `gpu_profile_data` artifact, ours or the Outerbounds profiler's.
    A file may also be an `nvidia-smi` CSV log. If it has no header, `columns` names its columns as --query-gpu
    did; if it has no timestamps, `interval` is the seconds between its polls.
    A folder is read as PyTorch's flight-recorder dumps, one a rank, and gives a profile with a `hang` finding.
    Raises GpucalError, with the cause, for anything else.
    """
    interval_s = None if interval is None else as_number("interval", interval, 0.001, 86_400)
    try:
        found = _find(source, columns, interval_s)
        if isinstance(found, Recording):
            return judge(found)
        if columns is not None or interval is not None:
            raise GpucalError("columns and interval are for an nvidia-smi log, and this is not one")
        return found if isinstance(found, Profile) else _from_document(found)
    except MissingExtraError:
        raise
    except GpucalError as error:
        name = _name_of(source)
        is_a_bare_name = isinstance(source, str) and source.isidentifier() and not os.path.lexists(source)
        hint = f"; a Metaflow run is named {source}/RUN_ID" if is_a_bare_name else ""
        raise GpucalError(f"{name}: {error}{hint}" if name else str(error)) from None


def _find(source: Any, columns: str | Sequence[str] | None, interval_s: float | None) -> object:
    """A stored document, a log's Recording, or the Profile of a folder of dumps."""
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str) and _is_json_text(source):
        return files.parse_text(source)
    if isinstance(source, str) and _URL.match(source):
        raise GpucalError("for a URL, pass Airflow's ObjectStoragePath(url), or download the file first")
    if hasattr(source, "pathspec") or (isinstance(source, str) and is_pathspec(source)):
        with needs_extra("metaflow", package="metaflow", purpose=f"{_name_of(source)} is no file, and a pathspec"):
            from gpucal_flow.storage.metaflow_tasks import find_profile
        return find_profile(source)
    if hasattr(source, "protocol") and hasattr(source, "open"):  # ObjectStoragePath, or another UPath
        return _read(source, columns, interval_s)
    if isinstance(source, (str, os.PathLike)):
        return _read(as_path(source), columns, interval_s)
    given = "None" if source is None else f"a {type(source).__name__}"
    raise GpucalError(f"cannot load a profile from {given}: give a path, a dict, a Metaflow Task or a pathspec")


def _read(path: Any, columns: str | Sequence[str] | None, interval_s: float | None) -> object:
    from gpucal_flow.storage.logs import read  # a profiled task imports this module, and never reads a log

    try:
        if isinstance(path, Path) and not hasattr(path, "protocol") and os.path.isdir(path):  # noqa: PTH112
            from gpucal_flow.watchdog.dump_folder import load_dumps

            return load_dumps(path)
        opened: Any = path.open("rb") if hasattr(path, "protocol") else bounded.open_file(path)
        with opened, io.BufferedReader(opened) as file:
            if read.is_log(file):
                return read.read_log(file, path.name, columns, interval_s)
            return files.parse_stream(file)
    except OSError as error:
        raise GpucalError(f"cannot read it: {error.strerror or describe(error)}") from None


def _is_json_text(text: str) -> bool:
    """An XCom value from DockerOperator is JSON as text, and one from SSHOperator is that in base64."""
    return text.lstrip().startswith(("{", files.BASE64_START))


def is_pathspec(text: str) -> bool:
    is_a_path = os.path.isfile(text) or (os.path.isdir(text) and _has_dumps(text))  # noqa: PTH112, PTH113
    return bool(_PATHSPEC.fullmatch(text)) and not is_a_path


def _has_dumps(folder: str) -> bool:
    """A run may have a folder named after it, such as `Flow/12`, for its tasks' output. That is no path of ours."""
    from gpucal_flow.watchdog.dump_folder import has_dumps

    return has_dumps(Path(folder))


def _name_of(source: object) -> str | None:
    if isinstance(source, str):
        return None if _is_json_text(source) else source
    return getattr(source, "pathspec", None) or (str(source) if hasattr(source, "open") else None)


def _from_document(document: Any) -> Profile:
    if outerbounds.is_theirs(document):
        return judge(outerbounds.from_artifact(document))
    if outerbounds.is_artifact(document):
        document = document[outerbounds.OUR_KEY]
    return restored(document)
