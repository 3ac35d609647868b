"""A history is the same whoever folds it, and whenever the sampler that had it on loan goes away."""

import random
import socket
import threading
from array import array
from functools import partial
from operator import attrgetter, methodcaller

import pytest

from gpucal_flow.monitor import checkpoint
from gpucal_flow.monitor import journal as journal_module
from gpucal_flow.monitor.delegate import Delegate, serve
from gpucal_flow.monitor.journal import Journal
from gpucal_flow.monitor.wire import pack, unpack
from gpucal_flow.record.reading import HOST, Reading
from gpucal_flow.record.recorder import Detail, Recorder
from gpucal_flow.sources.simulated import SimulatedSource


class Sampler(Delegate):
    """Both ends, in this process. `meanwhile` runs while a request is under way."""

    def __init__(self, meanwhile=lambda: None):
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        threading.Thread(target=serve, args=(theirs.detach(),), daemon=True).start()
        self.meanwhile, self.requests, self.replies = meanwhile, [], []

    def ask(self, request):
        self.requests.append(request)
        self.meanwhile()
        self.replies.append(super().ask(request))
        return self.replies[-1]


@pytest.fixture
def new_sampler():
    made = []
    yield lambda *args: made.append(Sampler(*args)) or made[-1]
    for sampler in made:
        sampler.close()


def polls():
    now_s = 0.0
    source = SimulatedSource("lost-gpu", lambda: now_s)
    yield pack([source.open()]).strip()
    while True:
        now_s += 1
        yield pack(source.read(slow=now_s % 10 == 1)).strip()


def cpu(t_s):
    return pack([Reading(t_s, HOST, {"cpu_cores": 2.0}, {})]).strip()


def readings_in(recording):
    return recording.host.summary["cpu_cores"].count


SNAPSHOT = methodcaller("snapshot", 500.0, Detail(16))


@pytest.mark.parametrize("seed", range(5))
def test_no_reading_is_lost_or_counted_twice(seed, new_sampler, monkeypatch):
    monkeypatch.setattr(journal_module, "_CHECKPOINT_BYTES", 3000)
    monkeypatch.setattr(journal_module, "_MOST_BYTES", 15000)
    dice, lines, journal, witness = random.Random(seed), polls(), Journal(Recorder(1.0)), Recorder(1.0)

    def poll():
        for _ in range(dice.choice([0, 1, 1, 2, 9])):
            journal.add(line := next(lines))
            for message in unpack(line):
                witness.add(message)

    def outage():
        journal.apply(Recorder.interrupt)
        witness.interrupt()

    def anything():
        dice.choices([poll, outage, samplers[-1].close], [12, 1, 1])[0]()

    samplers = [new_sampler(anything)]
    for _ in range(60):
        anything()
        before, answer = SNAPSHOT(witness), journal.ask(SNAPSHOT, samplers[-1])
        assert answer in (before, SNAPSHOT(witness))
        if not samplers[-1].is_open or dice.random() < 0.05:
            samplers.append(new_sampler(anything))
    assert journal.apply(methodcaller("snapshot", 500.0)) == witness.snapshot(500.0)
    replies = [reply for sampler in samplers for reply in sampler.replies]
    assert {reply and bool(reply.checkpoint) for reply in replies} == {None, False, True}


def test_the_sampler_is_sent_the_history_once_and_then_only_what_is_new(new_sampler):
    journal, sampler = Journal(Recorder(1.0)), new_sampler()
    for t_s in (1, 2, 3):
        journal.add(cpu(t_s))
        assert readings_in(journal.ask(SNAPSHOT, sampler)) == t_s
    sent = [(bool(request.checkpoint), list(map(bytes, request.lines))) for request in sampler.requests]
    assert sent == [(True, []), (False, [cpu(2)]), (False, [cpu(3)])]


@pytest.mark.parametrize("asks", [True, False])
def test_lines_do_not_pile_up_whether_or_not_anybody_asks(asks, new_sampler, monkeypatch):
    monkeypatch.setattr(journal_module, "_CHECKPOINT_BYTES", 200)
    monkeypatch.setattr(journal_module, "_MOST_BYTES", 1000)
    journal, sampler = Journal(Recorder(1.0)), new_sampler()
    journal.ask(SNAPSHOT, sampler)
    for t_s in range(1, 201):
        journal.add(cpu(t_s))
        if asks:
            journal.ask(SNAPSHOT, sampler)
    replayed = []
    monkeypatch.setattr(journal_module, "unpack", lambda lines: replayed.append(lines) or unpack(lines))
    assert readings_in(journal.apply(SNAPSHOT)) == 200
    assert sum(map(len, replayed)) <= 200


@pytest.mark.parametrize("hash_of", [hash, lambda data: 0])
def test_equal_columns_are_held_once_and_come_back_apart(hash_of, monkeypatch):
    monkeypatch.setattr(checkpoint, "hash", hash_of, raising=False)
    columns = [array("d", values) for values in ([1, 2], [1, 2], [1, 3])]
    made = checkpoint.Checkpoint.of(columns)
    opened = made.opened()
    assert (len(made.columns), opened) == (2, columns)
    assert opened[0] is not opened[1]


def test_a_garbled_line_costs_only_itself(new_sampler):
    journal, sampler = Journal(Recorder(1.0)), new_sampler()
    journal.ask(SNAPSHOT, sampler)
    for lines in (cpu(1), b"[[2,", cpu(3)):
        journal.add(lines)
    recording = journal.ask(SNAPSHOT, sampler)
    assert readings_in(recording) == 2
    assert [event.kind for event in recording.events] == ["monitor-error"]


def test_a_fault_in_the_question_reaches_the_asker(new_sampler):
    with pytest.raises(AttributeError, match="nothing"):
        Journal(Recorder(1.0)).ask(attrgetter("nothing"), new_sampler())


def interval_plus(more, recorder):
    return recorder.snapshot(0).interval_s + more


@pytest.mark.parametrize("question", [partial(interval_plus, 1), lambda recorder: 2])
def test_the_works_own_code_is_never_loaded_by_the_sampler(question, new_sampler):
    journal, sampler = Journal(Recorder(1.0)), new_sampler()
    assert [journal.ask(question, sampler) for _ in range(2)] == [2, 2]
    assert sampler.replies == [None]
