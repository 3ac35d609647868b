import json

import pytest

import gpucal_flow as gc
from tests.support.histories import GPU_OOM, profile


@pytest.fixture(scope="module")
def nights():
    return [profile(run, gpu_gib=gib, step_s=0.5) for run, gib in enumerate((12, 13, 30, 12), 1)]


def best(*evidence, **options):
    result = gc.pick(*evidence, provider="aws", **options).to_dict()
    return result["required_gib"], result["candidates"][0]["gpu"]


def folder_of(tmp_path, profiles):
    for number, one in enumerate(profiles):
        (tmp_path / f"{number}.json").write_text(json.dumps(one.to_dict()))
    return tmp_path


def test_a_steps_history_is_sized_by_its_largest_recent_run_in_any_form(nights, tmp_path):
    assert best(nights[-1]) == (13.2, "L4")
    history = gc.history(nights)
    for evidence in (nights, [folder_of(tmp_path, nights)], [history], [history.to_dict()]):
        assert best(*evidence) == (33, "L40S")
    result = gc.pick(tmp_path, rank="cost")
    assert result.candidates[0]["run_usd"]
    assert "Sized on 4 attempts of F/train, in 4 runs: 4 good and recent." in str(result)


def test_the_json_of_a_history_is_piped_in(nights, gpucal):
    done = gpucal("pick", "-", "--json", input=json.dumps(gc.history(nights).to_dict()))
    assert json.loads(done.stdout)["required_gib"] == 33


def test_a_foreach_goes_by_each_resources_largest_task_and_not_by_a_short_one():
    shards = [profile(1, task=1, gpu_gib=20), profile(1, task=2, ram_gib=20), profile(1, task=3, duration_s=3)]
    assert "1 GPU with 22.0 GiB (measured, with headroom), bf16, 2 CPUs, 25 GiB of RAM" in str(gc.pick(*shards))


def test_no_card_as_small_as_one_that_ran_out_is_listed(nights):
    ran_out = profile(3, task=2, gpu_gib=78, **GPU_OOM)
    for evidence in ([*nights, ran_out], [nights[2], ran_out], [gc.history(nights, ran_out)]):
        result = gc.pick(*evidence)
        assert min(one["memory_mib"] for one in result.candidates) > 81559
        assert "Run 3 ran out of GPU memory" in str(result)


def test_a_foreach_with_a_failed_task_lists_no_smaller_card():
    assert best(profile(1, task=1, state="failed", error="ValueError"), profile(1, task=2))[0] > 79


def test_a_latest_run_that_had_nothing_to_do_does_not_hide_the_others(nights):
    assert best(*nights, profile(5, busy=0, gpu_gib=0)) == (33, "L40S")


def test_simulated_runs_size_nothing_real(nights):
    assert best(nights[0], profile(9, gpu_gib=60, simulated=True))[0] == 13.2


def test_one_of_several_steps_must_be_named(nights, tmp_path):
    both = [*nights, profile(1, "embed", gpu_gib=5)]
    for evidence in (folder_of(tmp_path, both), gc.history(both)):
        assert best(evidence, step="embed")[0] == best(evidence, step="F/embed")[0] == 5.5
        with pytest.raises(gc.GpucalError, match="2 profiled steps; name one with --step: F/embed, F/train"):
            gc.pick(evidence)
        with pytest.raises(gc.GpucalError, match="no profiled step 'emb'"):
            gc.pick(evidence, step="emb")


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"steps": 3}, "no step that held a GPU"),
        ({"steps": [{"name": "a", "recommendation": {"cpus": "x"}}]}, "recommendation.cpus should be a number"),
    ],
)
def test_a_damaged_history_is_refused(history, message):
    with pytest.raises(gc.GpucalError, match=message):
        gc.pick({"format": "gpucal.history", **history})


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(gc.GpucalError, match="no GPU profile of a run was found"):
        gc.pick(tmp_path)
