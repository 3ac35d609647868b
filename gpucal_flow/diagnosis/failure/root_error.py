"""Finds the error that explains a failure: in an exception's whole chain, or in a command's output."""

import contextlib
import re
import subprocess
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpucal_flow.diagnosis.failure.signatures import SIGNATURES, Signature
from gpucal_flow.diagnosis.failure.torch_message import REQUEST, figures_in
from gpucal_flow.diagnosis.failure.tracebacks import ErrorReport, TracebackFrame, error_reports, was_retried
from gpucal_flow.model.failure import Failure, RootError
from gpucal_flow.util.errors import describe, message_of, one_line
from gpucal_flow.util.secrets import without_quoted_commands
from gpucal_flow.util.wording import clipped

# Of a command's output, only the end is read. Eight ranks' tracebacks and their launcher's fit several times.
MAX_OUTPUT_CHARS = 256 * 1024
MAX_EXCEPTIONS = 64
# Ended from outside by SIGINT, SIGKILL or SIGTERM, or by a segmentation fault: what it printed was not the reason.
_SIGNAL_EXIT_CODES = (130, 137, 139, 143)


class _ErrorCandidate(NamedTuple):
    report: ErrorReport
    signature: Signature | None
    line: str
    frames: Sequence[TracebackFrame] = ()

    @property
    def is_symptom(self) -> bool:
        return self.signature is not None and self.signature.is_symptom

    @property
    def priority(self) -> int:
        return SIGNATURES.index(self.signature) if self.signature else len(SIGNATURES)


def failure_of(error: BaseException | None) -> Failure | None:
    """The failure to store, or None if the work succeeded. It never raises, whatever the exception's class does."""
    if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
        return None
    root = None
    with contextlib.suppress(Exception):
        found = [candidate for link in _chain(error) if (candidate := _candidate_of(link))]
        root = _stored(min(reversed(found), key=lambda candidate: candidate.priority, default=None))
    return Failure(describe(error), root)


def failure_of_command(exit_code: int, output: str = "") -> Failure | None:
    """The failure to store, or None for 0. `exit_code` is a shell's, and `output` is the end of the standard error."""
    if not exit_code:
        return None
    root = None if exit_code in _SIGNAL_EXIT_CODES else _stored(_best(_output_reports(output)))
    return Failure(f"exit code {exit_code}", root)


def root_of_line(error: str) -> RootError | None:
    """The root error that a Recording's `error` alone shows."""
    return _stored(_best(error_reports(error, is_message=True)))


def _chain(error: BaseException) -> list[BaseException]:
    """The exceptions that Python would print, the outermost first, but for one that a retry dealt with."""
    chain = [error]
    for link in chain:
        members = getattr(link, "exceptions", ())
        earlier = link.__cause__
        if earlier is None and link.__context__ is not None and not link.__suppress_context__:
            earlier = None if was_retried(_frames(link.__context__), _frames(link)) else link.__context__
        for other in (earlier, *(members if isinstance(members, (tuple, list)) else ())):
            if len(chain) < MAX_EXCEPTIONS and isinstance(other, BaseException) and all(other is not e for e in chain):
                chain.append(other)
    return chain


def _frames(error: BaseException) -> list[TracebackFrame]:
    walked = traceback.walk_tb(error.__traceback__)
    return [TracebackFrame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walked]


def _candidate_of(error: BaseException) -> _ErrorCandidate | None:
    """A traceback that it quotes, such as a worker's, is nearer to the fault than its own."""
    candidate = _best(_reports_of(error))
    if candidate and not candidate.frames and not isinstance(error, subprocess.CalledProcessError):
        return candidate._replace(frames=_frames(error))
    return candidate


def _reports_of(error: BaseException) -> list[ErrorReport]:
    """The exception's reports, as if it were printed after its child process's output."""
    kind = type(error)
    name = kind.__name__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"
    notes = [note for note in getattr(error, "__notes__", ()) if isinstance(note, str)]
    text = "\n".join([f"{name}: {message_of(error)}".removesuffix(": "), *notes])
    reports = error_reports(without_quoted_commands(clipped(text, MAX_OUTPUT_CHARS // 4)), is_message=True)
    if isinstance(error, subprocess.CalledProcessError):
        output = (error.stderr or error.output or "")[-MAX_OUTPUT_CHARS:]
        return [*_output_reports(output.decode(errors="replace") if isinstance(output, bytes) else output), *reports]
    return reports


def _output_reports(output: str) -> list[ErrorReport]:
    return error_reports(without_quoted_commands(output[-MAX_OUTPUT_CHARS:]))


def _best(reports: Sequence[ErrorReport]) -> _ErrorCandidate | None:
    """The root error: a process's own beats a symptom, then the table's order decides, then which came first."""
    found = list(_last_errors(reports))[::-1]
    return min(found, key=lambda one: (one.is_symptom, one.priority), default=None)


def _last_errors(reports: Sequence[ErrorReport]) -> Iterator[_ErrorCandidate]:
    """Each process's errors, latest first, up to one that is no symptom. It had survived those before that."""
    explained: set[str] = set()
    for report in reversed(reports):
        # A rank's fatal traceback has its prefix, and one that it only logged has none.
        was_logged = bool(explained) and not report.process and report.is_exception
        if report.process not in explained and not was_logged and (candidate := _candidate(report)):
            yield candidate
            if not candidate.is_symptom:
                explained.add(report.process)
                if not report.process and report.is_exception:  # the main process's own error
                    return


def _candidate(report: ErrorReport) -> _ErrorCandidate | None:
    text = "\n".join(report.lines)
    for signature in SIGNATURES:
        if match := re.search(signature.pattern, text, re.MULTILINE):
            line = report.lines[text.count("\n", 0, match.end())]
            if signature.id == "cuda-out-of-memory":  # DataParallel names the error first, and quotes it further down
                line = next((one for one in report.lines if re.search(REQUEST, one)), line)
            return _ErrorCandidate(report, signature, line, report.tracebacks.get(line, ()))
    return _ErrorCandidate(report, None, report.heading) if report.heading else None


def _stored(candidate: _ErrorCandidate | None) -> RootError | None:
    if candidate is None:
        return None
    report, signature, line, frames = candidate
    root = RootError(
        one_line(" ".join(line.split())), signature.id if signature else None, report.rank, figures_in(line)
    )
    if frames and signature and signature.cause == "gpu-out-of-memory":
        from gpucal_flow.diagnosis.failure.places import phase_of, users_line  # other tasks do not pay for the import

        return replace(root, phase=phase_of(frames), frame=users_line(frames))
    return root
