"""Moving a run's times onto another clock: a node's onto its job's, or a later part's onto its task's."""

from dataclasses import replace
from typing import TypeVar

from gpucal_flow.model.hang import Hang
from gpucal_flow.model.hardware import Event
from gpucal_flow.model.training import Rank, Region, Training

_Steps = TypeVar("_Steps", Rank, Training)


def shifted_spans(spans_s: list[list[float]], by_s: float) -> list[list[float]]:
    return [[round(t_s + by_s, 3) for t_s in span] for span in spans_s]


def shifted_event(event: Event, by_s: float) -> Event:
    return replace(event, t_s=round(event.t_s + by_s, 3), end_s=_shifted(event.end_s, by_s))


def shifted_hang(hang: Hang, by_s: float) -> Hang:
    return replace(hang, start_s=_shifted(hang.start_s, by_s), end_s=_shifted(hang.end_s, by_s))


def shifted_region(region: Region, by_s: float) -> Region:
    return replace(region, spans_s=shifted_spans(region.spans_s, by_s))


def shifted_training(training: Training, by_s: float) -> Training:
    return replace(
        _shifted_steps(training, by_s),
        ranks=[_shifted_steps(rank, by_s) for rank in training.ranks],
        regions=[shifted_region(region, by_s) for region in training.regions],
    )


def _shifted_steps(steps: _Steps, by_s: float) -> _Steps:
    return replace(steps, first_s=_shifted(steps.first_s, by_s), last_s=_shifted(steps.last_s, by_s))


def _shifted(t_s: float | None, by_s: float) -> float | None:
    return None if t_s is None else round(t_s + by_s, 3)
