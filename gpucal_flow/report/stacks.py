"""A hung job's stacks on the card."""

from collections.abc import Sequence

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.hang import Stack
from gpucal_flow.model.recording import Recording
from gpucal_flow.report.view import StackRow

_MAX_GROUPS, _MAX_FRAMES = 12, 10
# What torch's decorators call themselves.
_WRAPPERS = ("wrapper", "decorate_context", "_wrapped_call_impl", "_call_impl")


def stack_rows(recording: Recording, findings: Sequence[Finding]) -> list[StackRow]:
    """The culprits' come first, as they are stored."""
    named = (str(finding.evidence.get("culprit_ranks") or "") for finding in findings if finding.id == "hang")
    culprits = {rank for ranks in named for rank in ranks.split(",")}
    return [
        StackRow(stack.label, _where(stack), _frames(stack), any(str(rank) in culprits for rank in stack.ranks))
        for stack in recording.stacks[:_MAX_GROUPS]
    ]


def _where(stack: Stack) -> str:
    """The user's own line, and the call that it is in."""
    if not stack.frames:
        return "its stack could not be read"
    own, innermost = stack.users_frame, stack.frames[0]
    if own is None:
        return str(innermost)
    beneath = reversed(stack.frames[: stack.frames.index(own)])
    called = next((frame for frame in beneath if frame.function not in _WRAPPERS), None)
    return f"{own}, calling {called.function} ({called.file})" if called else str(own)


def _frames(stack: Stack) -> list[str]:
    """Of a deep stack, the user's frames and the innermost."""
    deepest = stack.frames[: max(_MAX_FRAMES - sum(frame.is_users for frame in stack.frames), 3)]
    lines: list[str] = []
    for frame in reversed(stack.frames):
        line = str(frame) if frame.is_users or frame in deepest else "..."
        lines += [] if line == "..." and lines[-1:] == [line] else [line]
    return lines
