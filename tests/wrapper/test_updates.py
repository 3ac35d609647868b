"""Profiles as marked lines of a log, which the work shares and may write anything to."""

import base64
import select
import zlib
from dataclasses import replace

import pytest

from gpucal_flow.model.recording import Context
from gpucal_flow.report.text import log_text
from gpucal_flow.result import Profile, recording_of, report_of, xcom_of
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.wrapper import updates
from gpucal_flow.wrapper.updates import UpdateReader, marked_lines, split_lines, unmarked
from tests.support.simulation import profile

TASK = Context("airflow", "dag/run/task", 2)
STAMP = b"2026-01-01T00:00:00.000000000Z "


@pytest.fixture(scope="module")
def document():
    return profile("healthy", 300).to_dict()


def read(log, chunk_bytes=1000):
    """Returns the reader, and the log as the task shows it."""
    reader = UpdateReader(TASK)
    lines = list(split_lines(log[start : start + chunk_bytes] for start in range(0, len(log), chunk_bytes)))
    for line in lines:
        reader.feed(line)
    return reader, b"".join(map(unmarked, lines))


def one_line(data):
    return b"::gpucal:: 1/1 %s\n" % base64.b64encode(data)


def test_an_update_survives_the_works_output_between_and_before_its_lines_and_leaves_that_output_whole(document):
    writes = marked_lines(document)
    assert len(writes) > 2
    assert max(map(len, writes)) <= select.PIPE_BUF
    # A kubelet joins the first 16 KiB of a long line of one stream to whatever entry comes next.
    theirs = [b"a line\n", b"\r 40%|\xff###", b"x" * 300_000, b"::gpucal:: is not ours\n"]
    log = b"".join(STAMP + theirs[n % 4] + (write[1:] if n % 4 == 2 else write) for n, write in enumerate(writes))
    reader, shown = read(log)
    assert reader.latest().to_dict()["devices"] == document["devices"]
    assert shown.replace(b"\n", b"") == b"".join(STAMP + theirs[n % 4].strip(b"\n") for n in range(len(writes)))


def test_a_terminals_line_ends_do_no_harm(document):
    reader, shown = read(b"".join(marked_lines(document)).replace(b"\n", b"\r\n"))
    assert (reader.latest().to_dict()["totals"], shown.strip()) == (document["totals"], b"")


def test_the_last_whole_update_is_kept_when_the_log_begins_and_ends_within_others(document):
    first, second, third = (marked_lines({**document, "duration_s": s}) for s in (301, 302, 303))
    reader, _ = read(b"".join([*first[1:], *second, *third[:-1], third[-1][:50]]).rstrip(b"=") + b"!")
    assert recording_of(reader.latest()).duration_s == 302


def test_a_pod_cannot_say_whose_profile_it_is_or_where_it_is_stored(document):
    context = {"orchestrator": "metaflow", "task": "other", "attempt": 1, "artifact": "file:///x", "image": "mine"}
    for state in ("running", "finished"):
        reader, _ = read(b"".join(marked_lines({**document, "state": state, "context": context})))
        assert recording_of(reader.latest()).context == replace(TASK, image="mine")


def test_a_pods_text_cannot_steer_the_terminal_or_the_log_and_its_own_report_is_not_used(document):
    text = "\x1b[2J\n::group::<script>"
    finding = {"id": "x", "status": "fail", "title": text, "message": text, "action": text}
    sent = {**document, "state": "failed", "error": text, "findings": [finding], "report": {"headline": "theirs"}}
    profile = read(b"".join(marked_lines(sent)))[0].latest()
    log = log_text(report_of(profile))
    assert "<script>" in log
    assert "\x1b" not in log
    assert "\n::group::" not in log
    assert xcom_of(profile)["report"]["headline"] != "theirs"


def test_a_node_whose_clock_is_behind_is_still_running(document):
    reader, _ = read(b"".join(marked_lines({**document, "state": "running", "started_at": "2020-01-01T00:00:00Z"})))
    assert recording_of(reader.latest()).state == "running"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"::gpucal:: 1/1 abcde\n", "base64"),
        (one_line(b"plain"), "decompressing"),
        (one_line(zlib.compress(b"{}")[:-3]), "cut short"),
        (one_line(zlib.compress(b" " * 2**21)), "larger than 1 MiB"),
        (one_line(zlib.compress(b"\xff")), "decode"),
        (one_line(zlib.compress(b"[" * 100_000)), "nested too deeply"),
        (one_line(zlib.compress(b"[1]")), "not a gpucal profile"),
        (one_line(zlib.compress(b'{"format": "gpucal.profile", "version": 1}')), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_update_is_refused_and_the_one_before_stays(document, monkeypatch, line, problem):
    monkeypatch.setattr(updates, "MAX_JSON_BYTES", 2**20)
    reader, _ = read(b"".join(marked_lines(document)) + line)
    assert isinstance(reader.latest(), Profile)
    assert problem in reader.problem


def test_an_update_of_too_many_lines_is_neither_sent_nor_gathered(document, monkeypatch):
    log = b"".join(marked_lines(document))
    monkeypatch.setattr(updates, "MAX_LINES", 2)
    assert read(log)[0].latest() is None
    with pytest.raises(GpucalError, match="over 2 lines"):
        marked_lines(document)


def test_a_line_that_never_ends_is_not_held():
    assert max(map(len, split_lines(b"x" * 4096 for _ in range(1000)))) <= 2**17
