import random

import pytest

from gpucal_flow.model.autosize import Autosize
from gpucal_flow.model.recommendation import Resources
from gpucal_flow.model.recording import Request
from gpucal_flow.sizing.advice.many_runs import RECENT_RUNS, recommend_from
from tests.support.histories import GPU_OOM, RAM_OOM, task

GIB = 1024


def runs(*changes, first=1):
    return [task(number, **change) for number, change in enumerate(changes, first)]


def after_each(tasks):
    return [recommend_from(tasks[: count + 1]) for count in range(len(tasks))]


def amounts(advice):
    return [getattr(advice, name) for name in vars(Resources())], advice.cheaper_gpu, advice.code


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"busy": 30},
        {"ram_gib": 30, "cores": 7.9},
        {"memory": 4000, "ram_gib": 3.1},
        {"duration_s": 5},
        {"busy": 0, "gpu_gib": 0},
        {"state": "failed", "error": "ValueError"},
        {"cpu": None, "memory": None, "context": {"requests": []}},
        GPU_OOM | {"gpu_gib": 79},
        RAM_OOM | {"ram_gib": 31},
    ],
)
def test_one_run_is_advised_as_on_its_own_card(change):
    only = task(1, **change)
    assert amounts(recommend_from([only])) == amounts(only.recommendation)


def test_one_large_run_is_not_forgotten_by_the_next():
    tasks = runs({"gpu_gib": 12}, {"gpu_gib": 13}, {"gpu_gib": 30}, {"gpu_gib": 12})
    small, _, large, last = (one.recommendation.cheaper_gpu.gpu for one in tasks)
    assert small == last != large
    assert [advice.cheaper_gpu.gpu for advice in after_each(tasks)] == [small, small, large, large]
    advice = recommend_from(tasks[::-1])
    assert (advice.runs, advice.used.gpu_memory_gib, advice.gpu_memory_gib) == (4, 30, pytest.approx(33))
    assert advice.message.endswith("This rests on 4 good runs.")


def test_no_cheaper_gpu_is_named_if_one_recent_run_would_not_fit_on_any():
    assert recommend_from(runs({}, {"gpu_gib": 70}, {})).cheaper_gpu is None


def test_the_host_is_sized_by_the_peaks_with_a_margin():
    advice = recommend_from(runs({"ram_gib": 3}, {"ram_gib": 6}, {"cores": 3}))
    assert (advice.cpus, advice.memory_mib, advice.code) == (4, 8 * GIB, "@resources(gpu=1, cpu=4, memory=8192)")


def test_a_peak_is_forgotten_once_it_is_not_recent():
    tasks = runs({"ram_gib": 16}, *[{}] * RECENT_RUNS)
    assert [advice.memory_mib for advice in after_each(tasks)[-2:]] == [20 * GIB, 4 * GIB]


def test_advice_that_is_taken_at_each_run_is_steady_in_noise():
    noise, tasks, asked = random.Random(1), [], [32 * GIB]
    for number in range(40):
        tasks.append(task(number, ram_gib=noise.uniform(9, 10.5), memory=asked[-1]))
        asked.append(recommend_from(tasks).memory_mib)
    assert asked[1:] == sorted(asked[1:])
    assert (len(set(asked[1:])) <= 3, asked[-1]) == (True, 14 * GIB)


def test_a_foreach_is_one_run_and_goes_by_its_largest_task():
    shards = [task(1, task=1), task(1, task=2, ram_gib=12), task(1, task=3, duration_s=4)]
    advice = recommend_from(shards)
    assert (advice.runs, advice.memory_mib) == (1, 15 * GIB)
    advice = recommend_from([*shards, task(1, task=4, state="failed", error="ValueError")])
    assert (advice.runs, advice.memory_mib, advice.cheaper_gpu) == (0, 32 * GIB, None)


def test_a_run_that_a_retry_saved_is_good_and_a_failed_one_can_only_raise_the_size():
    failed = {"state": "failed", "error": "ValueError"}
    assert recommend_from([task(1, **failed), task(1, attempt=1)]).runs == 1
    small, large = (recommend_from(runs({"ram_gib": 6}, failed | {"ram_gib": gib})) for gib in (1, 12))
    assert (small.runs, small.memory_mib, large.memory_mib) == (1, 8 * GIB, 15 * GIB)


def test_ram_never_goes_back_to_a_size_that_ran_out_however_long_ago():
    tasks = runs({}, RAM_OOM | {"memory": 8 * GIB}, *[{}] * (RECENT_RUNS + 2))
    assert tasks[1].cause == "host-out-of-memory"
    sizes = [advice.memory_mib for advice in after_each(tasks)]
    assert (sizes[1], set(sizes[2:])) == (16 * GIB, {10 * GIB})
    assert "Run 2 ran out of RAM with 8 GiB." in recommend_from(tasks).message


def test_a_size_that_ran_out_once_and_has_sufficed_since_is_kept_and_not_raised():
    tasks = runs(RAM_OOM, {}, {}, {})
    assert [advice.memory_mib / GIB for advice in after_each(tasks)] == [64, 40, 40, 32]


def test_no_card_smaller_than_one_that_ran_out_is_advised():
    tasks = runs({}, GPU_OOM | {"gpu_gib": 78}, {}, {}, {})
    card_gib = tasks[0].recommendation.requested.gpu_memory_gib
    _, *later, last = after_each(tasks)
    assert all(advice.gpu_memory_gib > card_gib and not advice.cheaper_gpu for advice in later)
    assert (last.gpu_memory_gib, last.cheaper_gpu) == (card_gib, None)


def test_running_out_under_autosize_advises_no_less_than_was_written():
    autosize = Autosize("resized", written_cpus=8, written_memory_mib=32 * GIB)
    assert task(1, **RAM_OOM, memory=4 * GIB, context={"autosize": autosize}).recommendation.memory_mib == 32 * GIB


@pytest.mark.parametrize("error", [None, "exit code 137", "DataLoader worker (pid 7) is killed by signal: Killed."])
def test_a_kill_without_a_cause_holds_the_ram_until_a_good_run_follows(error):
    tasks = runs({}, {"state": "failed" if error else "interrupted", "error": error}, {})
    assert [advice.memory_mib / GIB for advice in after_each(tasks)] == [4, 32, 4]


def test_runs_on_fewer_gpus_cut_nothing_of_a_larger_job():
    grown = {"context": {"requested_gpus": 4}, "state": "failed", "error": "ValueError"}
    advice = recommend_from(runs({}, {}, {}, grown))
    assert (advice.runs, advice.gpus, advice.memory_mib) == (0, 4, 32 * GIB)


def test_cpus_are_kept_if_any_recent_run_may_have_waited_for_them():
    advice = recommend_from(runs({"busy": 40}, {}))
    assert (advice.cpus, [reason.id for reason in advice.reasons]) == (8, ["gpu-may-wait"])


def test_simulated_runs_never_feed_real_ones():
    tasks = runs({}, {"simulated": True, "ram_gib": 20})
    assert (recommend_from(tasks).memory_mib, recommend_from(tasks).runs) == (4 * GIB, 1)
    assert (recommend_from(tasks[1:]), recommend_from(tasks, simulated=True).memory_mib) == (None, 25 * GIB)


def test_the_line_to_paste_adds_no_gpu_to_a_request_for_a_mig_slice():
    request = Request("kubernetes", {"memory": "32768", "extended_resources": "{'nvidia.com/mig-1g.10gb': '1'}"})
    code = task(1, context={"requested_gpus": None, "requests": [request]}).recommendation.code
    assert ("mig-1g.10gb" in code, "gpu=" in code) == (True, False)
