"""A Recorder as bytes, which pass between a step and its own sampler and are never stored."""

import io
import pickle
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gpucal_flow.record.recorder import Recorder

PROTOCOL = 5  # the first that can send a buffer without copying it


class Checkpoint(NamedTuple):
    """The columns stay out of the pickle: they are several MB, and malloc would keep the room for each copy."""

    pickled: bytes
    columns: Sequence[pickle.PickleBuffer | memoryview]

    @classmethod
    def of(cls, recorder: "Recorder") -> "Checkpoint":
        """It shares the recorder's memory, so add nothing to the recorder while this lives."""
        file, columns = io.BytesIO(), list[pickle.PickleBuffer]()
        by_hash: dict[int, tuple[str, pickle.PickleBuffer]] = {}

        def reduced(column: "array[float]") -> tuple[Any, ...]:
            """Equal columns, such as the weights of one GPU's series, share their arguments and are pickled once."""
            data, own = column.tobytes(), (column.typecode, pickle.PickleBuffer(column))
            first = by_hash.setdefault(hash(data), own)
            return _column, first if (first[0], bytes(first[1])) == (column.typecode, data) else own

        pickler = pickle.Pickler(file, PROTOCOL, buffer_callback=columns.append)
        pickler.dispatch_table = {array: reduced}
        pickler.dump(recorder)
        return cls(file.getvalue(), columns)

    def opened(self) -> "Recorder":
        recorder: Recorder = pickle.loads(self.pickled, buffers=self.columns)
        return recorder


def _column(typecode: str, buffer: pickle.PickleBuffer | memoryview) -> "array[float]":
    column: array[float] = array(typecode)
    column.frombytes(memoryview(buffer).cast("B"))
    return column
