"""Folders of flight-recorder dumps: two real jobs, small made-up ones, and every way of being unreadable."""

import collections
import json
import pickle
import random

import pytest

import gpucal_flow as gc
from gpucal_flow.storage.plain_pickle import parse_pickle
from gpucal_flow.watchdog import dump_folder
from tests.support.captures import CAPTURES, needs_captures


def entry(seq, name="all_reduce", state="scheduled", group="0", **more):
    return {
        "process_group": (group, ""),
        "collective_seq_id": seq,
        "profiling_name": f"nccl:{name}",
        "state": state,
    } | more


def dump(*entries, world=4):
    return {"version": "2.10", "pg_config": {"0": {"ranks": str(list(range(world)))}}, "entries": list(entries)}


def write(folder, dumps, name="nccl_trace_rank_{}", encode=pickle.dumps):
    for rank, one in dumps.items():
        (path := folder / name.format(rank, host=f"node{int(rank or 0) // 2}")).parent.mkdir(exist_ok=True)
        path.write_bytes(encode(one))
    return folder


def hang_in(folder):
    (finding,) = gc.load(folder).findings
    assert (finding.id, finding.status) == ("hang", "warn")
    return finding


DONE = entry(1, state="completed")
FRAMES = [
    {
        "filename": "/home/ada/env/lib/python3.12/site-packages/torch/distributed/c10d.py",
        "line": 9,
        "name": "all_reduce",
    },
    {"filename": "/home/ada/train.py", "line": 48, "name": "step"},
]
RANK_2_IS_LATE = {rank: dump(DONE) if rank == 2 else dump(DONE, entry(2, frames=FRAMES)) for rank in range(4)}


def real_job(name):
    return json.loads((CAPTURES / "flight-recorder" / f"{name}.json").read_text())


@needs_captures
@pytest.mark.parametrize(("name", "culprits", "why"), [("lock-gil", "9,14", "entered"), ("gpu-error", "12,14", "GPUs")])
def test_the_culprits_of_two_real_jobs_are_named(tmp_path, name, culprits, why):
    finding = hang_in(write(tmp_path, real_job(name), "_dump_{}"))
    assert (finding.evidence, why in finding.message) == ({"culprit_ranks": culprits}, True)


@needs_captures
@pytest.mark.parametrize(("missing", "culprits"), [("3", "9,14"), ("15", "9,14"), ("9", "14")])
def test_a_missing_rank_is_named_beside_the_culprits(tmp_path, missing, culprits):
    dumps = {rank: one for rank, one in real_job("lock-gil").items() if rank != missing}
    finding = hang_in(write(tmp_path, dumps))
    assert finding.evidence == {"culprit_ranks": culprits, "missing_ranks": missing}
    assert f"no dump from rank {missing}." in finding.message


def test_the_command_reports_a_folder_and_its_profile_opens_again(tmp_path, gpucal):
    (folder := tmp_path / "job" / "dumps").mkdir(parents=True)  # named like a Metaflow run
    write(folder, RANK_2_IS_LATE)
    done = gpucal("report", "job/dumps", "--json", "--html", "page.html")
    profile = gc.load(done.stdout)
    assert (profile.status, profile.findings[0].evidence) == ("fail", {"culprit_ranks": "2"})
    (stack,) = profile.to_dict()["stacks"]
    assert stack["ranks"] == [0, 1, 3]
    assert [(frame["file"], frame["line"]) for frame in stack["frames"]] == [
        ("torch/distributed/c10d.py", 9),
        ("train.py", 48),
    ]
    assert "/home/ada" not in done.stdout + (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("trace_{}.json", lambda one: json.dumps(one, indent=2, sort_keys=True).encode()),
        ("job812_rank{}_of4.pkl", lambda one: pickle.dumps(one, 2)),
        ("{}", lambda one: pickle.dumps(one, 5)),
        ("rank_{}", lambda one: pickle.dumps(one, 0)),
        ("trace_{}_of_4", pickle.dumps),
        ("job7-{:05}-of-00004.pkl", pickle.dumps),
        ("{host}/nccl_trace_rank_{}", pickle.dumps),
        ("{host}/{host}_{}of4", pickle.dumps),
    ],
)
def test_dumps_are_found_by_any_name_among_other_files(tmp_path, name, encode):
    write(tmp_path, RANK_2_IS_LATE, name, encode)
    for stray, data in {"README": b"x", "stderr_1.log": b"pg_status", ".DS_Store": b"\0", "run1.json": b"{}"}.items():
        (tmp_path / stray).write_bytes(data)
    (tmp_path / "epoch_1").mkdir()
    assert hang_in(tmp_path).evidence == {"culprit_ranks": "2"}


def test_a_checkpoint_beside_the_dumps_is_left_alone(tmp_path):
    (tmp_path / "optimizer_rank_0.pkl").write_bytes(pickle.dumps(collections.OrderedDict()))
    assert hang_in(write(tmp_path, RANK_2_IS_LATE)).evidence == {"culprit_ranks": "2"}


def test_an_earlier_jobs_subfolder_is_left_alone(tmp_path):
    write(tmp_path, {0: dump(DONE), 7: dump(DONE)}, "old/nccl_trace_rank_{}")
    assert hang_in(write(tmp_path, RANK_2_IS_LATE)).evidence == {"culprit_ranks": "2"}


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"a/rank_0": dump(), "b/rank_0": dump()}, "a/rank_0 and b/rank_0 are both of rank 0"),
        ({"a/rank_0": dump(), "b/rank_1": [1]}, "b/rank_1: it is not a flight-recorder dump"),
        ({"trace_1_of_2": dump(), "trace_2_of_2": dump()}, "trace_2_of_2: ranks are counted from 0"),
        ({"epoch_1/optimizer_rank_0.pkl": {}}, "no flight-recorder dumps"),
    ],
)
def test_ranks_that_cannot_be_told_are_refused_by_their_paths(tmp_path, files, error):
    for name, one in files.items():
        write(tmp_path, {0: one}, name)
    with pytest.raises(gc.GpucalError, match=error):
        gc.load(tmp_path)


def test_the_one_rank_without_a_dump_is_what_the_others_wait_for(tmp_path):
    dumps = {rank: one for rank, one in RANK_2_IS_LATE.items() if rank != 2}
    assert hang_in(write(tmp_path, dumps)).evidence == {"culprit_ranks": "2", "missing_ranks": "2"}


def test_a_rank_that_called_another_collective_is_the_culprit(tmp_path):
    dumps = {rank: dump(DONE, entry(2, "broadcast" if rank == 1 else "all_reduce")) for rank in range(4)}
    finding = hang_in(write(tmp_path, dumps))
    assert (finding.evidence, "different collective" in finding.message) == ({"culprit_ranks": "1"}, True)


def test_ranks_that_wait_for_each_other_have_no_culprit(tmp_path):
    dumps = {rank: dump(DONE, entry(0, f"recv {rank}<-{1 - rank}", is_p2p=True), world=2) for rank in range(2)}
    assert hang_in(write(tmp_path, dumps)).evidence == {}


def test_a_collective_that_timed_out_still_shows_who_never_came(tmp_path):
    dumps = {rank: dump(DONE, *[entry(2, retired=True)] * (rank != 3)) for rank in range(4)}
    assert hang_in(write(tmp_path, dumps)).evidence == {"culprit_ranks": "3"}


def test_a_recorder_that_was_off_is_no_sign_of_health(tmp_path):
    (finding,) = gc.load(write(tmp_path, {0: dump(), 1: dump()}, "local_rank_0_rank_{}")).findings
    assert (finding.status, "TORCH_NCCL_TRACE_BUFFER_SIZE" in finding.action) == ("unknown", True)


def test_a_job_in_step_is_no_hang_although_its_batched_sends_are_never_marked(tmp_path):
    batch = [entry(1, "send 0->1", is_p2p=True), entry(1, "coalesced", "completed", is_p2p=True)]
    profile = gc.load(write(tmp_path, dict.fromkeys(range(3), dump(DONE, *batch))))
    assert [(f.id, f.status, f.evidence) for f in profile.findings] == [
        ("flight-recorder", "unknown", {"missing_ranks": "3"})
    ]


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("others", [RANK_2_IS_LATE, {}], ids=["among dumps", "alone"])
def test_a_dump_runs_no_code(tmp_path, protocol, others):
    write(tmp_path, others)
    (tmp_path / "nccl_trace_rank_1").write_bytes(pickle.dumps(dump(Runs(tmp_path / "ran")), protocol))
    with pytest.raises(gc.GpucalError, match="nccl_trace_rank_1: it holds more than plain types"):
        gc.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"", "cut short"),
        (pickle.dumps(RANK_2_IS_LATE[0])[:-40], "cut short"),
        (json.dumps(RANK_2_IS_LATE[0]).encode()[:-40], "cut short"),
        (b"\x80\x04\x8d" + b"\xff" * 7 + b"\x7f", "cut short"),
        (pickle.dumps(dump({1, 2})), "more than plain types"),
        (pickle.dumps([1]), "not a flight-recorder dump"),
        (pickle.dumps({"entries": 3}), "entries should be a list"),
        (pickle.dumps(dump(entry("two"))), r"entries\[0\].collective_seq_id should be a whole number"),
        (pickle.dumps(dump(entry(2, frames=[{"line": "x"}]))), r"frames\[0\].line should be a whole number"),
        (pickle.dumps({"pg_config": {"0": {"ranks": "[0, 99999999999]"}}}), "over 131,072 ranks"),
        (b" " * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_dump_is_refused_by_its_name(tmp_path, monkeypatch, data, error):
    monkeypatch.setattr(dump_folder, "MAX_DUMP_BYTES", 2**20)
    (write(tmp_path, RANK_2_IS_LATE) / "nccl_trace_rank_1").write_bytes(data)
    with pytest.raises(gc.GpucalError, match=f"nccl_trace_rank_1: .*{error}"):
        gc.load(tmp_path)


def test_a_folder_that_is_not_one_jobs_dumps_says_so(tmp_path):
    with pytest.raises(gc.GpucalError, match="no flight-recorder dumps"):
        gc.load(tmp_path)
    with pytest.raises(gc.GpucalError, match="must have its rank"):
        gc.load(write(tmp_path, {"": dump()}, "trace"))
    with pytest.raises(gc.GpucalError, match="both of rank 0"):
        gc.load(write(write(tmp_path, RANK_2_IS_LATE), RANK_2_IS_LATE, "old_{}"))


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_are_read_as_pickle_reads_them(protocol):
    shared = ["é", -1, 2**70, 0.5, None, True, False, {}]
    value = {"a": [shared, shared, list(range(1200))], 3: {"b": "x" * 300}}
    assert parse_pickle(pickle.dumps(value, protocol)) == value
    assert parse_pickle(pickle.dumps(((), (1,), (1, 2), (1, 2, 3), (1,) * 4), protocol))[3:] == [[1, 2, 3], [1] * 4]


def test_a_damaged_dump_gives_a_profile_or_our_error_and_nothing_else(tmp_path):
    dice, good, outcomes = random.Random(0), pickle.dumps(RANK_2_IS_LATE[0]), collections.Counter()
    write(tmp_path, RANK_2_IS_LATE)
    for _ in range(150):
        at = dice.randrange(len(good))
        (tmp_path / "nccl_trace_rank_0").write_bytes(good[:at] + dice.randbytes(1) + good[at + 1 :])
        try:
            outcomes[gc.load(tmp_path).findings[0].id] += 1
        except gc.GpucalError:
            outcomes["refused"] += 1
    assert outcomes.keys() == {"hang", "refused"}
