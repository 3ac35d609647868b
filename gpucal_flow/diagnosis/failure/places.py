"""Where a traceback was: in which phase of the work, and at which of the user's lines."""

import itertools
import re
from collections.abc import Sequence

from gpucal_flow.diagnosis.failure.tracebacks import TracebackFrame
from gpucal_flow.model.failure import FailedLine
from gpucal_flow.util.wording import clipped, printable
from gpucal_flow.workload.frames import file_name, is_user_file
from gpucal_flow.workload.source_text import source_text

MAX_NAME_CHARS = 120

# A phase, and the "file:function" of a frame that shows it.
# The first row comes first wherever it is, since checkpointing runs the forward pass again inside the backward pass.
_OUTER_PHASES = (
    ("backward", r"torch/(autograd/(__init__|graph)|_tensor)\.py:(backward|grad|_engine_run_backward)$"),
    ("evaluation", r":_?(evaluate|evaluation_loop|evaluation_step|validate|validation_step)$"),
    ("generation", r"transformers/generation/utils\.py:generate$"),
    ("loading", r"torch/serialization\.py:load$|torch/nn/modules/module\.py:_apply$|:from_pretrained$"),
)
# Of these the innermost decides, since Lightning runs the forward pass inside the optimizer's step.
_INNER_PHASES = (
    ("forward", r"torch/nn/modules/module\.py:_call_impl$|:(forward|training_step)$"),
    ("optimizer", r"torch/optim/(?!optimizer\.py)|/optim\w*/.*:step$"),
    ("data", r"torch/utils/data/"),
)


def phase_of(frames: Sequence[TracebackFrame]) -> str | None:
    """`frames` are the outermost first."""
    calls = [f"{frame.file}:{frame.function}".replace("\\", "/") for frame in frames]
    outer = (phase for phase, pattern in _OUTER_PHASES if any(re.search(pattern, call) for call in calls))
    inner = (phase for call in reversed(calls) for phase, pattern in _INNER_PHASES if re.search(pattern, call))
    return next(outer, None) or next(inner, None)


def users_line(frames: Sequence[TracebackFrame]) -> FailedLine | None:
    """The frames may be a program's output, so only a Python file is opened for the line's text."""
    # Beneath that is how a tensor subclass or a mode carries out the operator, whoever wrote it.
    callers = [*itertools.takewhile(lambda one: one.function != "__torch_dispatch__", frames)]
    if (frame := next((one for one in reversed(callers) if is_user_file(one.file)), None)) is None:
        return None
    file, function = (printable(clipped(name, MAX_NAME_CHARS)) for name in (file_name(frame.file), frame.function))
    text = source_text(frame.file, frame.line) if frame.file.endswith(".py") else None
    return FailedLine(file, frame.line, function, text)
