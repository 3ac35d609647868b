"""The two ways in which we refuse to go on, and the way in which we complain and go on."""

import contextlib
import sys
from collections.abc import Iterator


class GpucalError(ValueError):
    """Bad usage or input. The message is one line that names the cause."""


class MissingExtraError(GpucalError, ImportError):
    """An optional dependency is not installed."""


@contextlib.contextmanager
def needs_extra(extra: str, *, package: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of `package` into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(f"{purpose} needs {package}: pip install 'gpucal-flow[{extra}]'") from None


def describe(error: BaseException) -> str:
    """An exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def warn(message: str) -> None:
    """Write to the task's log. Not `warnings.warn`, which a user's filter can turn into an exception."""
    with contextlib.suppress(OSError, ValueError):
        print(f"gpucal: {message}", file=sys.stderr, flush=True)
