"""Keeps the last and the largest shapes of a process's batches."""

import math
from collections.abc import Sequence

from gpucal_flow.model.batch_shapes import BatchShapes


class ShapeLog:
    def __init__(self) -> None:
        self._count = self._largest_at = self._max_elements = 0
        self._last: Sequence[int] = ()
        self._largest: Sequence[int] = ()
        self._largest_before: Sequence[int] = ()

    def add(self, shape: Sequence[int]) -> None:
        self._count += 1
        if shape != self._last:
            self._last = shape
            if (elements := math.prod(shape)) > self._max_elements:
                self._largest_before, self._largest = self._largest, shape
                self._max_elements, self._largest_at = elements, self._count

    def describe(self) -> BatchShapes | None:
        if not self._largest:
            return None
        last, largest, before = ([*map(int, shape)] for shape in (self._last, self._largest, self._largest_before))
        return BatchShapes(self._count, last, largest, self._count - self._largest_at, before)
