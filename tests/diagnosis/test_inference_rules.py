"""The findings and the comparison of an inference, from its stored figures."""

from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Generation, Inference, Rank, Training
from gpucal_flow.result import report_of
from gpucal_flow.workload.merge import merged
from tests.support import loops
from tests.support.jobs import job


def rank(size=32, batch_s=0.5, count=200, data=0.02, spread=0.05, **seen):
    return Rank(
        kind="inference",
        count=count,
        first_s=1.0,
        last_s=1 + count * batch_s,
        mean_s=batch_s,
        p50_s=batch_s,
        p90_s=batch_s * (1 + spread),
        phases_s={"data": data * batch_s, "forward": (1 - data) * batch_s, "other": 0.0},
        clock="cuda",
        samples_per_s=size / batch_s,
        inference=Inference(items=size * count, place="score.py:9", **seen),
    )


def inference(*ranks, size=32, **set_up):
    set_up = SetUp(**{"device": "cuda", "precision": "bf16", "batch_size": size, "autograd": False, **set_up})
    return merged([Training(ranks=[one], set_up=set_up) for one in ranks or [rank(size)]], 1e6)


def usage(training, gpu_gib=50, **options):
    profile = job((gpu_gib,), training=training, **options)
    return {finding.id: finding for finding in profile.findings if finding.topic == "usage"}


def test_a_healthy_inference_gets_no_finding_nor_a_trainings_advice():
    set_up = {"loader_workers": 4, "persistent_workers": False, "pin_memory": False, "compiled": False}
    assert usage(inference(rank(padding_share=0.15), precision="fp16", **set_up)) == {}


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        ({}, "Stack 16 items into one batch for the call at score.py:9"),
        ({"loader_workers": 2, "places": {"loader_workers": "score.py:4"}}, "16 on the DataLoader at score.py:4"),
        ({"trainer": "pipeline", "loader_workers": 0}, "pipeline at score.py:9 all the inputs"),
        ({"trainer": "sentence-transformers"}, "encode() at score.py:9"),
    ],
)
def test_a_batch_of_one_is_told_a_size_that_fits_and_nothing_else_names_another(set_up, words):
    found = usage(inference(size=1, **set_up), gpu_gib=3)
    assert words in found.pop("batch-of-one").action
    assert [finding.action for finding in found.values() if finding.action] == []


@pytest.mark.parametrize(("size", "gpu_gib"), [(1, 60), (2, 3)], ids=["no memory to spare", "a batch of two"])
def test_a_batch_of_ones_twins(size, gpu_gib):
    assert "batch-of-one" not in usage(inference(size=size), gpu_gib)


def test_a_task_that_ran_out_of_memory_is_not_told_to_raise_its_batch():
    error = "OutOfMemoryError: CUDA out of memory. Tried to allocate 90.00 GiB."
    assert usage(inference(size=1), 3, state="failed", error=error)["batch-of-one"].action is None


def test_padding_costs_its_share_of_the_calls_or_of_the_prefill():
    finding = usage(inference(rank(padding_share=0.6)))["padding-waste"]
    assert (finding.status, finding.lost_gpu_s) == ("warn", pytest.approx(0.6 * 98))
    generation = Generation(calls=200, prefill_s=5, decode_s=93, prompt_tokens=1, new_tokens=1)
    finding = usage(inference(rank(padding_share=0.6, generation=generation)))["padding-waste"]
    assert (finding.status, finding.lost_gpu_s) == ("info", pytest.approx(3))


def test_what_sorts_its_texts_already_is_not_told_to():
    found = usage(inference(rank(padding_share=0.6), trainer="sentence-transformers"))
    assert found["padding-waste"].action.startswith("encode() sorts")


@pytest.mark.parametrize(("data", "status"), [(0.02, "warn"), (0.8, "info")])
def test_fp32_is_a_warning_only_where_the_model_is_the_slow_part(data, status):
    found = usage(inference(rank(data=data), precision="fp32"), busy_pct=100 * (1 - data))
    assert (found["fp32-inference"].status, "mixed-precision" in found) == (status, False)
    assert "bfloat16" in found["fp32-inference"].action


@pytest.mark.parametrize(("busy_pct", "is_found"), [(30, True), (95, False)])
def test_a_gap_between_batches_in_which_the_gpu_worked_is_no_wait_for_data(busy_pct, is_found):
    assert ("input-bound" in usage(inference(rank(data=0.7)), busy_pct=busy_pct)) == is_found


def test_workers_of_unequal_speed_have_no_straggler():
    workers = [replace(rank(batch_s=batch_s), rank=number) for number, batch_s in enumerate((0.3, 0.3, 0.5))]
    assert usage(inference(*workers)) == {}


def test_a_process_that_trains_makes_the_job_a_training():
    training = inference(rank(count=5000), loops.rank(60))
    assert (training.kind, training.count, training.inference) == ("training", 60, None)


def test_a_profile_that_was_stored_without_a_kind_is_a_training():
    stored = job(training=loops.job()).to_dict()
    del stored["training"]["kind"]
    assert gc.load(stored).to_dict()["training"]["kind"] == "training"


def test_the_card_speaks_of_batches_and_shows_prefill_against_decode():
    generation = Generation(calls=200, prefill_s=5, decode_s=93, prompt_tokens=7, new_tokens=9, decode_tokens_per_s=8)
    report = report_of(job(training=inference(rank(generation=generation, tokens=16, tokens_per_s=40))))
    tables = {one.title: dict(zip(one.columns, one.rows[0], strict=True)) for one in report.tables if one.rows}
    assert [share.label for share in report.phases if share.share] == ["data", "forward"]
    assert (tables["Ranks"]["Batches"], tables["Inference"]["Items"]) == ("200", "6,400")
    assert (tables["Generation"]["To the first token"], tables["Generation"]["New tokens"]) == ("25 ms", "9")


def verdicts(before, after, memory_gib=(10, 10)):
    runs = [job((gib,), training=run) for run, gib in zip((before, after), memory_gib, strict=True)]
    comparison = gc.compare(*runs)
    return comparison.status, *(one["verdict"] for one in comparison.to_dict()["measures"][:3])


def test_runs_with_other_batch_sizes_are_compared_by_their_items_a_second():
    ones, batched = inference(rank(1, 0.002, 768, spread=0.5)), inference(rank(64, 0.04, 12, spread=0.3))
    assert verdicts(ones, batched, (2, 9)) == ("pass", "unknown", "improved", "expected")
    assert verdicts(batched, ones, (9, 2)) == ("warn", "unknown", "regressed", "improved")
    assert verdicts(ones, inference(rank(64, 0.128, 12)), (2, 9)) == ("warn", "unknown", "same", "regressed")
    assert "1,600 items/s" in str(gc.compare(job(training=ones), job(training=batched)))


def test_runs_with_one_batch_size_are_compared_by_both():
    assert verdicts(inference(rank(count=12)), inference(rank(count=12, batch_s=1)))[1:3] == ("regressed", "regressed")
    assert verdicts(inference(rank(count=9)), inference(rank(count=9, batch_s=1)))[1:3] == ("unknown", "unknown")


def test_an_inference_is_not_compared_with_a_training():
    assert verdicts(loops.job(), inference())[1:3] == ("unknown", "unknown")
