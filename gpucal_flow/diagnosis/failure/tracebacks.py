"""Splits a program's output into the errors that it reports, without their source lines."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# A line is cut here. PyTorch's out-of-memory message, which lists the GPU's processes, is the longest that matters.
MAX_LINE_CHARS = 4000
# An error that is followed by more lines than this did not end its process: in a traceback, and outside one.
_MAX_LINES_AFTER_TRACEBACK, _MAX_LINES_AFTER_MESSAGE = 30, 8

_COLOUR = r"\x1b\[[0-9;]*[A-Za-z]"
# torch.distributed and torchrun name the rank; vLLM and Ray name the process.
_PROCESS = r"(?:\[(?:rank|default)(?P<rank>\d{1,9})\]: ?|\(\w+ pid=\d+[^)]{0,40}\) )+"
_GROUP_MARGIN = r"^ *[|+] "
_HEADER = r"Traceback \(most recent call last\)"
_CHAINED = r"The above exception was the direct cause|^ *(\+-)?\+-+ (\d+|\.\.\.) -+$|^ *\+-{20,}$"
_HANDLING = r"During handling of the above exception"
_FRAME = r'File "(?P<file>[^"]*)", line (?P<line>\d{1,9})\d*(?:, in (?P<function>.*))?'
# Native frames, rich's boxes, and the stack in Metaflow's timeout message.
_OTHER_FRAMES = r"^\s*(frame #\d|[│╭╰]|>  )"
_EXCEPTION = r"[\w.]{0,200}((Error|Exception)(: |$)|\.[A-Z]\w+: )"
_NATIVE_START = r"terminate called|Root Cause \(first observed failure\)"
_NOT_FATAL = r"Warning\b|\bWARN(ING)?\b|\bwarning:|\bINFO\b|^\[?[WI]\d{3,4} |: [WI] \w+/"
_RECOVERY = r"(?i)\b(retrying|will retry|skipping (this |the )?batch|falling back|halving|recovered)\b"
# What continues a message, and what W&B and Slurm print at any ending, do not show that a process went on.
_NOT_PROGRESS = r"\s|wandb:|srun:"
_LOGGED_ERROR = r"\b(ERROR|CRITICAL)\b"
# PyTorch's advice under a CUDA error, and a launcher's word that the process ended.
_TRAILER = r"CUDA|cudaError|HIP|AMD_SERIALIZE|^E\d{4} |^make(\[\d+\])?: "
# These go on for any number of lines, which cannot be told from other output.
_LONG_MESSAGE = r":$|NCCL error"
_NAMED_RANK = r"(?:-- Process|: process) (\d{1,9}) terminated|^ +rank +: (\d{1,9}) \(local_rank"


class TracebackFrame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass
class ErrorReport:
    """One exception with those chained to it, or some lines that were printed outside any traceback."""

    process: str
    rank: int | None
    is_exception: bool
    lines: list[str] = field(default_factory=list)
    heading: str | None = None
    """The line that names its first exception."""
    was_logged: bool = False
    """Its traceback came directly after a log's ERROR line, as from `logging.exception`."""
    lines_after: int = 0
    ended_at: int = 0
    tracebacks: dict[str, list[TracebackFrame]] = field(default_factory=dict)
    """By the line that names an exception, the frames that were printed above it, the outermost first."""


def was_retried(handled: list[TracebackFrame], later: list[TracebackFrame]) -> bool:
    """Whether an `except` block made the failed call again, as with a smaller batch, and so dealt with the error."""
    first, again = ([(frame.file, frame.function) for frame in frames] for frames in (handled[:2], later))
    return len(first) > 1 and any(again[i : i + 2] == first for i in range(len(again)))


def error_reports(text: str, *, is_message: bool = False) -> list[ErrorReport]:
    """The errors, in the order in which they ended. With `is_message`, the text is one exception's type and message."""
    readers: dict[str, _OutputParser] = {}
    for number, whole in enumerate(re.sub(_COLOUR, "", text).splitlines()):
        prefix = re.match(_PROCESS, whole[:MAX_LINE_CHARS])
        process = (prefix["rank"] or prefix[0]) if prefix else ""
        if process not in readers:
            readers[process] = _OutputParser(process, is_message)
        readers[process].read(whole[prefix.end() if prefix else 0 : MAX_LINE_CHARS].rstrip(), number)
    reports = (report for reader in readers.values() for report in reader.reports if report.lines)
    return sorted(reports, key=lambda report: report.ended_at)


class _OutputParser:
    """Follows the lines of one process."""

    def __init__(self, process: str, is_message: bool) -> None:
        self.reports: list[ErrorReport] = []
        self._process, self._is_message = process, is_message
        self._rank = int(process) if process.isdigit() else None
        self._frames: list[TracebackFrame] = []
        self._handled_frames: list[TracebackFrame] = []
        self._frame_column: int | None = None
        self._awaits_heading = is_message and not process
        self._is_chained = self._is_ignored = self._has_long_message = False
        self._last_line = ""
        self._report = self._begin(is_exception=self._awaits_heading)

    def read(self, line: str, number: int) -> None:
        line = re.sub(_GROUP_MARGIN, "", line)
        if not line.strip(' |"'):
            return
        if re.search(_HANDLING, line):
            self._is_chained, self._handled_frames = True, self._frames
        elif re.search(_CHAINED, line):
            self._is_chained = self._awaits_heading = True
        elif line.startswith("Exception ignored "):  # in a destructor or at exit, and it ends nothing
            self._is_ignored = True
        elif re.search(_HEADER, line):
            if not self._is_chained:
                self._report = self._begin(is_exception=True)
                self._report.was_logged = bool(re.search(_LOGGED_ERROR, self._last_line))
            if self._is_ignored:
                self._report = ErrorReport(self._process, self._rank, True)
            self._frames, self._awaits_heading = [], True
            self._is_chained = self._is_ignored = False
        elif frame := re.search(_FRAME, line):
            self._frames.append(TracebackFrame(frame["file"], int(frame["line"]), frame["function"] or ""))
            self._frame_column = frame.start()
        elif not self._is_source(line):
            self._add(line, number)
        self._last_line = line

    def _is_source(self, line: str) -> bool:
        """Whether it is a frame's source line. By column, so that a logger's prefix on every line does not matter."""
        column = self._frame_column
        is_under_a_frame = column is not None and line[max(column - 2, 0) : column + 1].isspace()
        return is_under_a_frame or bool(re.search(_OTHER_FRAMES, line)) or "[Previous line repeated" in line

    def _add(self, line: str, number: int) -> None:
        column, self._frame_column, self._is_chained = self._frame_column, None, False
        if self._awaits_heading:
            line = line[max((column or 0) - 2, 0) :].strip() or line
            if was_retried(self._handled_frames, self._frames):
                self._report = self._begin(is_exception=True)
            self._awaits_heading, self._handled_frames = False, []
            self._report.tracebacks[line] = self._frames
            self._has_long_message = bool(re.search(_LONG_MESSAGE, line))
            self._report.heading, self._report.lines_after = self._report.heading or line, 0
        elif re.search(_NATIVE_START, line):
            self._report = self._begin(is_exception=False)
        elif self._is_past_a_message() and re.match(_EXCEPTION, line):
            self._report = self._begin(is_exception=True)
            self._report.heading = line
        elif not self._is_message and re.search(_RECOVERY, line) and not re.match(_NOT_PROGRESS, line):
            self._reset()
            return
        elif re.search(_NOT_FATAL, line):
            return
        elif not self._is_message and not re.match(_NOT_PROGRESS, line):
            self._note_progress(line)
        if named := re.search(_NAMED_RANK, line):
            self._rank = self._report.rank = int(named[1] or named[2])
        self._report.lines.append(line)
        self._report.ended_at = number

    def _is_past_a_message(self) -> bool:
        """Whether a new error may start. NCCL's message names an error of its own on its second line."""
        return not self._report.is_exception or self._report.lines_after > 0

    def _reset(self) -> None:
        self.reports.clear()
        self._report = self._begin(is_exception=False)

    def _note_progress(self, line: str) -> None:
        """Notes that the process went on, so that what it reported earlier was not fatal."""
        report = self._report
        report.lines_after += 1
        is_ordinary = not self._has_long_message and not re.search(f"{_LOGGED_ERROR}|{_TRAILER}", line)
        was_survived = report.was_logged and is_ordinary
        if was_survived or (report.is_exception and report.lines_after > _MAX_LINES_AFTER_TRACEBACK):
            self._reset()
        elif not report.is_exception and report.lines_after > _MAX_LINES_AFTER_MESSAGE:
            del report.lines[:1]

    def _begin(self, *, is_exception: bool) -> ErrorReport:
        self.reports.append(ErrorReport(self._process, self._rank, is_exception))
        return self.reports[-1]
