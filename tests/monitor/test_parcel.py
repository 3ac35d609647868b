import socket
import subprocess
import sys
import threading
from array import array
from pickle import PickleBuffer
from types import SimpleNamespace

import pytest

from gpucal_flow.monitor import parcel

COLUMNS = [array("d", range(length)) for length in (0, 1, 100_000, *range(20))]


def bytes_of(value):
    pieces = []
    parcel.send(SimpleNamespace(sendall=lambda piece, flags: pieces.append(piece)), value)
    return b"".join(pieces)


def received(data):
    ours, theirs = socket.socketpair()

    def send():
        with theirs:
            theirs.sendall(data)

    threading.Thread(target=send, daemon=True).start()
    with ours:
        return parcel.receive(ours)


@pytest.mark.parametrize("columns", [[], COLUMNS[:1], COLUMNS])
def test_buffers_arrive_whole(columns):
    value = ("text", list(map(PickleBuffer, columns)))
    text, buffers = received(bytes_of(value))
    assert (text, list(map(bytes, buffers))) == ("text", list(map(bytes, columns)))


def test_the_garbage_collector_can_free_what_was_received():
    code = (
        "import gc, pickle, socket; from gpucal_flow.monitor import parcel; ours, theirs = socket.socketpair();"
        "parcel.send(theirs, [pickle.PickleBuffer(b'abc')]);"
        "cycle = parcel.receive(ours); cycle.append(cycle); del cycle; gc.collect()"
    )
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (ran.returncode, ran.stderr) == (0, b"")


def test_a_parcel_that_is_cut_short_is_not_made_up_with_zeros():
    with pytest.raises(EOFError, match="in the middle"):
        received(bytes_of(list(map(PickleBuffer, COLUMNS)))[:-1])
