"""Which request does autosize give the next run?"""

from dataclasses import replace

import pytest

from gpucal_flow.model.autosize import Autosize
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Context, Request
from gpucal_flow.runs.autosize import next_request
from gpucal_flow.sizing.advice.many_runs import recommend_from
from gpucal_flow.sizing.advice.resize import NOT_COUNTED, OUTCOMES, Resize, explain, resized
from tests.support.histories import GPU_OOM, RAM_OOM, task

WRITTEN = Context("metaflow", None, None, 1, 8, 32768)
GOOD = [task(run) for run in (1, 2, 3)]
SMALL = Resize("resized", 3, cpus=2, memory_mib=4096)
KILLED = {"state": "interrupted"}


def sized(run, resize=SMALL, **more):
    context = resized(WRITTEN, resize)
    amounts = {"cpu": context.requested_cpus, "memory": context.requested_memory_mib}
    return task(run, **amounts, context={"autosize": context.autosize}, **more)


def test_it_shrinks_after_three_good_runs_and_then_holds_steady():
    assert next_request(WRITTEN, GOOD[:2]) == Resize("too-few-runs", 2)
    assert next_request(WRITTEN, GOOD) == SMALL
    assert next_request(WRITTEN, [*GOOD, sized(4), sized(5, ram_gib=2.5)]) == SMALL._replace(runs=5)


@pytest.mark.parametrize(
    ("third", "why"),
    [
        ({"simulated": True}, "simulated"),
        ({"duration_s": 5}, "short"),
        (GPU_OOM, "gpu-out-of-memory"),
        (KILLED, "failed"),
        ({"devices": []}, "no-gpu"),
        ({"memory": 65536}, "other-request"),
        ({"context": {"requested_gpus": 2}}, "other-request"),
        ({"context": {"requests": [Request("kubernetes")]}}, "other-request"),
    ],
    ids=str,
)
def test_a_run_that_does_not_show_what_this_request_needs_is_not_counted_and_the_log_says_why(third, why):
    resize = next_request(WRITTEN, [*GOOD[:2], task(3, **third)])
    assert resize == Resize("too-few-runs", 2, not_counted=why)
    assert explain(resized(WRITTEN, resize))[1].endswith(f"has 2. The last run does not count: {NOT_COUNTED[why]}.")


def test_the_tasks_of_a_foreach_are_one_run_and_the_largest_decides():
    foreach = [task(3, task=number, ram_gib=ram_gib) for number, ram_gib in enumerate((3, 16, 3))]
    assert next_request(WRITTEN, foreach).outcome == "too-few-runs"
    assert next_request(WRITTEN, [*GOOD[:2], *foreach]).memory_mib == 20 * 1024


def test_it_never_exceeds_what_was_written():
    assert next_request(WRITTEN, [task(run, ram_gib=31, cores=7.9) for run in (1, 2, 3)]) == Resize("fits", 3)
    assert next_request(WRITTEN, [task(run, ram_gib=31) for run in (1, 2, 3)]) == Resize("resized", 3, cpus=2)
    assert next_request(replace(WRITTEN, requested_cpus=None, requested_memory_mib=None), GOOD).outcome == "no-request"


def test_a_step_that_grows_gets_more_before_it_runs_out():
    assert next_request(WRITTEN, [*GOOD, sized(4, ram_gib=3.9, cores=2)]) == Resize("resized", 4, 3, 5 * 1024)


@pytest.mark.parametrize(
    "fourth",
    [
        [sized(4, **RAM_OOM)],
        [sized(4, **KILLED)],
        [sized(4, **RAM_OOM), sized(4, Resize("retry"), attempt=1)],
        [sized(4, Resize("retry"), attempt=1)],
    ],
    ids=["error", "killed", "then a good retry", "a good retry alone"],
)
def test_it_goes_back_after_running_out_until_three_more_good_runs(fourth):
    later = [sized(run, Resize("out-of-memory"), ram_gib=6) for run in (5, 6, 7)]
    assert next_request(WRITTEN, [*GOOD, *fourth]) == Resize("out-of-memory", 0)
    assert next_request(WRITTEN, [*GOOD, *fourth, *later[:2]]) == Resize("out-of-memory", 2)
    assert next_request(WRITTEN, [*GOOD, *fourth, *later]).memory_mib == 8 * 1024


def test_a_run_that_died_before_it_had_a_profile_gets_the_written_request_back():
    assert next_request(WRITTEN, [*GOOD, sized(4)], last_run_is_lost=True) == Resize("out-of-memory", 0)


def test_a_failure_that_is_not_of_ram_changes_nothing():
    assert next_request(WRITTEN, [*GOOD, sized(4, **GPU_OOM)]) == SMALL
    shut = replace(sized(4), is_check=True, recommendation=None, findings=[Finding("xid", "fail")])
    assert next_request(WRITTEN, [*GOOD, shut]) == SMALL


@pytest.mark.parametrize("sign", ["cpu-throttled", "input-bound"])
def test_a_step_that_waits_for_the_cpus_that_were_cut_gets_them_all_back(sign):
    starved = replace(sized(4, cores=2), findings=[Finding(sign, "warn")])
    later = sized(5, SMALL._replace(cpus=None))
    assert [next_request(WRITTEN, [*GOOD, starved, *more])[2:4] for more in ([], [later])] == [(None, 4096)] * 2


@pytest.mark.parametrize(("busy", "cores"), [(30, 1.5), (80, 2)])
def test_a_gpu_that_idles_more_once_its_cpus_were_cut_gets_them_all_back(busy, cores):
    slowed, later = sized(4, busy=busy, cores=cores), sized(5, SMALL._replace(cpus=None))
    assert [next_request(WRITTEN, [*GOOD, slowed, *more])[2:4] for more in ([], [later])] == [(None, 4096)] * 2


@pytest.mark.parametrize(
    ("fourth", "code"),
    [
        ({}, "@resources(gpu=1, cpu=2, memory=4096)"),
        ({"ram_gib": 3.9}, "@resources(gpu=1, cpu=2, memory=5120)"),
        (KILLED, "@resources(gpu=1, cpu=2, memory=32768)"),
        (RAM_OOM, "@resources(gpu=1, cpu=2, memory=32768)"),
    ],
    ids=["steady", "grown", "killed", "out of memory"],
)
def test_a_history_advises_on_the_written_request_and_not_on_the_cut_one(fourth, code):
    cut = sized(4, **fourth)
    advice = recommend_from([*GOOD, replace(cut, context=replace(cut.context, requests=GOOD[0].context.requests))])
    assert (advice.requested.cpus, advice.requested.memory_mib, advice.is_a_change) == (8, 32768, True)
    assert advice.code == code


def test_a_retry_gets_the_written_request_and_the_profile_holds_both():
    assert resized(WRITTEN, SMALL.for_attempt(is_retry=True)) == replace(
        WRITTEN, autosize=Autosize("retry", 8, 32768, 3)
    )
    context = resized(WRITTEN, SMALL.for_attempt(is_retry=False))
    assert (context.requested_gpus, context.requested_cpus, context.requested_memory_mib) == (1, 2, 4096)
    assert explain(context)[0] == "Autosize cut CPUs from 8 to 2 and memory from 32,768 to 4,096 MiB"
    assert len({explain(resized(WRITTEN, Resize(outcome)))[1] for outcome in OUTCOMES}) == len(OUTCOMES)
