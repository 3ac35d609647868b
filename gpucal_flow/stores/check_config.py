"""A check's settings in a TOML file."""

import json
import sys
from pathlib import Path
from typing import Any

from gpucal_flow.record.errors import GpucalError

_MAX_BYTES = 1024 * 1024


def read_config(path: Path) -> dict[str, Any]:
    """The keys at the top of the file, under [check], or under [tool.gpucal.check] in a pyproject.toml."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise GpucalError("it is larger than 1 MiB")
        table = tomllib.loads(data.decode(json.detect_encoding(data)))  # Notepad adds a mark, or writes UTF-16
    except OSError as error:
        raise GpucalError(f"{path}: cannot read it: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise GpucalError(f"{path}: not valid TOML: {error}") from None
    if path.name == "pyproject.toml":
        table = table.get("tool", {}).get("gpucal", {})
    table = {key.lower(): value for key, value in table.items()}
    if isinstance(table.get("check"), dict):
        table |= table.pop("check")
    return {key.lower().replace("-", "_"): value for key, value in table.items()}
