"""Each reader refuses what is beyond the limits in docs/limits.md, in one line."""

import gzip
import io
import json
import os
import sys
import threading
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.fleet.host_lists import read_expected
from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.lint.run import lint_script
from gpucal_flow.sources.amd.smi import parse_smi
from gpucal_flow.sources.kernel_log import read_kernel_log
from gpucal_flow.sources.process_tree import read_text
from gpucal_flow.storage import tables
from gpucal_flow.util import bounded

READERS = {
    "profile": gc.load,
    "evidence": gc.pick,
    "prices": lambda path: gc.pick(vram_gib=1, prices=path),
    "model": gc.estimate,
    "thresholds": lambda path: resolve_criteria({"config": path}),
    "hosts": lambda path: read_expected(str(path)),
    "script": lint_script,
}
LOG = b"timestamp, index, utilization.gpu [%]\n1, 0, 40 %\n2, 0, 60 %\n"
PROFILE = {"format": "gpucal.profile", "version": 1, "duration_s": 1, "devices": [], "findings": []}


def sparse(path, size):
    path.write_bytes(LOG)
    os.truncate(path, size)
    return path


@pytest.mark.parametrize("reader", READERS)
def test_what_is_no_file_or_has_no_end_is_refused(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(bounded, "PIPE_WAIT_S", 0.01)
    os.mkfifo(tmp_path / "pipe")
    causes = {
        tmp_path / "pipe": "nothing is writing to it",
        tmp_path: "Is a directory|has no config.json|with no flight-recorder dumps|no GPU profile of a run",
        sparse(tmp_path / "huge", 9 * 2**30): "larger than",
        Path("/dev/zero"): "larger than|longer than",
        Path("~$no-user/a.csv"): "No such file",
        tmp_path / ("a" * 300): "too long",
        tmp_path / "a\0b": "no file can have that name",
    }
    for path, cause in causes.items():
        with pytest.raises(gc.GpucalError, match=cause):
            READERS[reader](path)


def test_a_pipe_is_waited_for_as_long_as_it_has_a_writer_and_read_however_the_bytes_come(tmp_path, monkeypatch):
    monkeypatch.setattr(bounded, "PIPE_WAIT_S", 0.01)
    os.mkfifo(path := tmp_path / "pipe")
    writer, is_open = os.open(path, os.O_RDWR), threading.Event()
    set_blocking = os.set_blocking
    monkeypatch.setattr(os, "set_blocking", lambda *arguments: (set_blocking(*arguments), is_open.set()))

    def write_late():
        is_open.wait(30)  # until the wait for a writer is over
        for byte in gzip.compress(LOG):
            os.write(writer, bytes([byte]))
        os.close(writer)

    threading.Thread(target=write_late, daemon=True).start()
    assert gc.load(path).devices[0].summary["utilization_pct"].max == 60


@pytest.mark.parametrize(
    ("reader", "content", "cause"),
    [
        ("profile", lambda: '{"a":' * 33 + "1" + "}" * 33, "nested too deeply: over 32 levels"),
        ("profile", lambda: '{"a":[' + "[]," * 2_000_000 + "1]}", "over 2,000,000 lists and objects"),
        ("profile", lambda: '{"a":[' + "0," * 20_000_000 + "1]}", "over 20,000,000 values"),
        ("profile", lambda: '{"a":' + "9" * 100_000 + "}", "thousands of digits"),
        ("profile", lambda: json.dumps(PROFILE | {"devices": [{"uuid": "a"}] * 1025}), "over 1,024 devices"),
        ("profile", lambda: json.dumps(PROFILE | {"findings": [0] * 10_001}), "over 10,000 findings"),
        ("profile", lambda: json.dumps({"error": 0, "driver_version": 0, "devices": [0] * 1025}), "over 1,024 dev"),
        ("profile", lambda: LOG.decode() + '"\n",' * 100_000, "line 4: a quotation mark is opened"),
        ("prices", lambda: "gpu,price," + "a," * 500, "line 1 has over 500 columns"),
        ("model", lambda: "[" * 33, "nested too deeply"),
        ("thresholds", lambda: "a = " + "[" * 33, "nested too deeply"),
        ("thresholds", lambda: "a." * 500_000 + "a = 1", "nested too deeply"),
        ("thresholds", lambda: '"a" . ' * 32 + "a = 1", "nested too deeply"),
        ("thresholds", lambda: "min_gpus = 0x" + "f" * 5000, "over 1,000 characters"),
        ("thresholds", lambda: "min_gpus = 1\nMin-GPUs = 8", "min_gpus is set twice"),
        ("hosts", lambda: "\n" * 1_600_001, "over 1,600,000 lines"),
        ("hosts", lambda: "host," * 100_000, "names no host"),
        ("hosts", lambda: "a" * 250 + "[123456]", "too long for a host"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_content_beyond_a_limit_is_refused(tmp_path, reader, content, cause):
    (tmp_path / "given").write_text(content())
    with pytest.raises(gc.GpucalError, match=cause) as caught:
        READERS[reader](tmp_path / "given")
    assert str(caught.value).startswith(f"{tmp_path / 'given'}: ")


def test_deep_json_is_refused_even_where_the_work_has_raised_the_recursion_limit():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)
    try:
        with pytest.raises(gc.GpucalError, match="nested too deeply"):
            gc.load('{"a":' * 1_000_000)
    finally:
        sys.setrecursionlimit(limit)


def test_a_table_that_expands_as_no_real_one_does_is_refused_early(monkeypatch):
    monkeypatch.setattr(tables, "_UNCHECKED_CHARACTERS", 2**16)
    line = b"a," * 500 + b"\n"
    assert sum(1 for _ in tables.Table(io.BytesIO(line * 200)).rows) == 200
    with pytest.raises(gc.GpucalError, match="expands over 200 times; unpack it first"):
        list(tables.Table(io.BytesIO(gzip.compress(line * 2000))).rows)


def test_a_log_that_turns_into_something_else_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("gpucal_flow.storage.logs.rows._MAX_EXCESS_BAD_ROWS", 300)
    (tmp_path / "log").write_bytes(LOG + b"Segmentation fault\n" * 400 + b"x" * 70_000)
    with pytest.raises(gc.GpucalError, match="line 4: 'Segmentation fault' is not a row"):
        gc.load(tmp_path / "log")


def test_a_kernel_log_that_cannot_be_read_is_never_taken_for_a_clean_one(tmp_path):
    xid = "NVRM: Xid (PCI:0000:9B:00): 79, gone\n"
    (tmp_path / "kern.log.gz").write_bytes(gzip.compress(xid.encode()))
    (tmp_path / "wide.log").write_text(xid, encoding="utf-16")
    os.mkfifo(tmp_path / "pipe")
    causes = {"kern.log.gz": "not plain UTF-8", "wide.log": "not plain UTF-8", "pipe": "masked", "": "directory"}
    for name, cause in (causes | {"/dev/zero": "does not end"}).items():
        with pytest.raises(OSError, match=cause):
            read_kernel_log(tmp_path / name, 0)


def test_a_system_file_or_a_tools_answer_beyond_its_limit_counts_as_absent(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert [read_text(path) for path in (tmp_path, tmp_path / "pipe", "/dev/zero")] == ["", "", ""]
    assert parse_smi("[\n" * 2**22) == {}


@pytest.mark.parametrize(("count", "workers", "is_patched"), [(200, 0, True), (201, None, False)])
def test_lint_gives_up_on_a_name_or_a_fix_with_too_many_places(tmp_path, count, workers, is_patched):
    calls = "N = 0\ntorch.utils.data.DataLoader(d, num_workers=N)\n" * count
    (tmp_path / "a.py").write_text(f"import torch\n{calls}loss.cuda().backward()\n")
    result = lint_script(tmp_path / "a.py")
    assert (result.set_up.loader_workers, "pin-memory" in result.fixes) == (workers, is_patched)
    assert "pin-memory" in [finding.id for finding in result.findings]
