"""What is kept of the work's failure: two lines without secrets, and a few figures. Field names are stored keys."""

from dataclasses import dataclass, field, replace

# In the finding's message, what comes after this names the line, and is cut off with `RootError.frame`.
LINE_LEAD = " The line was "


@dataclass(frozen=True)
class FailedLine:
    """The innermost frame of the user's own code in a traceback."""

    file: str
    """The file's name alone: its folder may name a person."""
    line: int
    function: str
    text: str | None = None
    """With its string literals blanked."""


@dataclass(frozen=True)
class RootError:
    """The error that best explains a failure, wherever in the chain or the output it was."""

    text: str
    """One line of it."""
    signature: str | None = None
    """The id of the known message that it matches. None is an exception that matches none."""
    rank: int | None = None
    figures_mib: dict[str, float] = field(default_factory=dict)
    """From PyTorch's out-of-memory message: `requested`, `free`, `total`, `allocated`, `unallocated`, `allowed`
    and `other_processes`."""
    phase: str | None = None
    """What the traceback shows that it was doing, such as "backward". Like `frame`, only if a GPU ran out of memory."""
    frame: FailedLine | None = None


@dataclass(frozen=True)
class Failure:
    """A Recording stores these as `error` and `root_error`."""

    error: str
    """The outermost exception's first line, or the exit code."""
    root: RootError | None = None

    def without_line(self) -> "Failure":
        """For `stacks=False`."""
        return replace(self, root=self.root and replace(self.root, frame=None))
