"""The lines behind idle GPU time on the card: how long, at what cost, and when in the run."""

from gpucal_flow.model.idle_lines import KIND_LABELS, IdleLine
from gpucal_flow.model.recording import Recording
from gpucal_flow.report.view import CodeRow
from gpucal_flow.util import wording

_MAX_ROWS, _MAX_TEXT = 10, 100
_PARTS = 48  # of the run, in a line's strip


def idle_rows(recording: Recording) -> list[CodeRow]:
    return [
        CodeRow(
            line.place,
            wording.clipped(line.text, _MAX_TEXT) if line.text else f"in {line.function}",
            _about(line),
            f"{wording.duration(line.idle_gpu_s)} of GPU time"
            if line.idle_s is None
            else wording.duration(line.idle_s),
            None if line.idle_usd is None else wording.dollars(line.idle_usd),
            _when(line, recording.duration_s),
        )
        for line in recording.idle_lines[:_MAX_ROWS]
    ]


def _about(line: IdleLine) -> str:
    kind = KIND_LABELS.get(line.kind, line.kind)
    return kind + (f" in {line.call}" if line.call else "") + (f", for {line.waited_at}" if line.waited_at else "")


def _when(line: IdleLine, duration_s: float) -> list[float]:
    """A span of a loop holds other lines' time too, so the line's own is spread evenly over its spans."""
    spanned_s, part_s = sum(end_s - start_s for start_s, end_s in line.spans_s), duration_s / _PARTS
    if spanned_s <= 0 or part_s <= 0:
        return []
    density = min((line.idle_s or spanned_s) / spanned_s, 1)

    def share(from_s: float) -> float:
        inside_s = sum(max(min(end_s, from_s + part_s) - max(start_s, from_s), 0) for start_s, end_s in line.spans_s)
        return round(min(density * inside_s / part_s, 1), 3)

    return [share(part * part_s) for part in range(_PARTS)]
