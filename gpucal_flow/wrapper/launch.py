"""The command line and the variables that bring gpucal into a container whose image does not have it."""

import base64
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gpucal_flow.model.plain import to_plain
from gpucal_flow.monitor.sampler_process import SHIPPED_BINDING, binding_path
from gpucal_flow.processes.launcher import PACKAGE
from gpucal_flow.wrapper import boot
from gpucal_flow.wrapper.container import CONFIG_FILE, WrapperConfig

SHELL = "/bin/sh"
# Linux starts no program with an argument or a variable of 128 KiB.
MAX_VARIABLE_CHARS = 120_000
# No watched command imports these, but for _KEPT. Exporting is the orchestrator's job.
_LEFT_BEHIND = (
    *("airflow", "cli", "metaflow", "bench", "fleet", "lint", "multinode", "runs", "storage", "diagnosis/compare"),
    *("sizing/estimate", "sizing/memory", "sizing/pick", "sizing/prices/price_file.py"),
    *("sizing/advice/many_runs.py", "sizing/advice/needs.py", "sizing/advice/ranking.py"),
    *("sinks/export", "sinks/files.py", "loading.py", "_shipped"),
)
_KEPT = ("sizing/memory/__init__.py", "sizing/memory/headroom.py", "storage/__init__.py", "storage/plain_pickle.py")
# With -c, Python looks in the working directory first, where a user's json.py would stand in for the real one.
_PYTHON_LINE = f"import os, sys; sys.path[:] = filter(None, sys.path); exec(os.environ['{boot.PREFIX}SCRIPT'])"
_SHELL_SCRIPT = """\
for gpucal_python in python3 python python3.14 python3.13 python3.12 python3.11 python3.10; do
  if {prefix}DROPPED=$("$gpucal_python" -c "{line}" {probe} 2>/dev/null </dev/null); then
    export {prefix}DROPPED
    exec "$gpucal_python" -c "{line}" "$@"
  fi
done
echo 'gpucal: this container is neither checked nor profiled: it has no Python 3.10 or later on its PATH' >&2
unset {names}
exec "$@"
"""


class ContainerLaunch(NamedTuple):
    command: list[str]
    """The words to put before the user's own."""
    variables: dict[str, str]
    archive: dict[str, str]
    """More variables, which hold the package."""


def launch_for(program: str, config: WrapperConfig, folder: str) -> ContainerLaunch:
    """How to wrap a command whose first word is `program`. gpucal is unpacked in `folder`, which must be writable.

    A command that is a Python starts us itself, and needs no shell in the image.
    """
    text = base64.b64encode(zlib.compress(json.dumps(_files(config)).encode(), 9)).decode()
    parts = (text[start : start + MAX_VARIABLE_CHARS] for start in range(0, len(text), MAX_VARIABLE_CHARS))
    archive = {f"{boot.PREFIX}{number:02}": part for number, part in enumerate(parts)}
    variables = {f"{boot.PREFIX}SCRIPT": Path(boot.__file__).read_text(), f"{boot.PREFIX}FOLDER": folder}
    if re.fullmatch(r"python[\d.]*", PurePosixPath(program).name):
        return ContainerLaunch([program, "-c", _PYTHON_LINE], variables, archive)
    names = " ".join(variables | archive)
    script = _SHELL_SCRIPT.format(prefix=boot.PREFIX, line=_PYTHON_LINE, probe=boot.PROBE, names=names)
    return ContainerLaunch([SHELL, "-c", script, "gpucal"], variables, archive)


def is_ours(variable: str) -> bool:
    return variable.startswith(boot.PREFIX)


def _files(config: WrapperConfig) -> dict[str, str]:
    paths = {f"{PACKAGE.name}/{path.relative_to(PACKAGE).as_posix()}": path for path in _needed(PACKAGE.rglob("*.py"))}
    if (binding := binding_path()) and binding.is_file():
        paths[SHIPPED_BINDING] = binding
    files = {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    return files | {CONFIG_FILE: json.dumps(to_plain(config))}


def _needed(paths: Iterable[Path]) -> list[Path]:
    needed = (path for path in paths if not any(path.is_relative_to(PACKAGE / name) for name in _LEFT_BEHIND))
    return sorted([*needed, *(PACKAGE / name for name in _KEPT)])
