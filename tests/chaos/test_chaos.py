"""A slice of the campaign, and proof that each of its checks can fail."""

import json
import subprocess
from dataclasses import replace

import pytest

from tests.chaos import soak, trial
from tests.chaos.campaign import campaign, outcomes
from tests.chaos.oracle import violations
from tests.chaos.plan import Step, plan_for
from tests.chaos.work import TORCH_ACTS

pytestmark = pytest.mark.xdist_group("chaos")
POWER, FAN = "!nvmlDeviceGetPowerUsage", "!nvmlDeviceGetFanSpeed"
QUIET = replace(plan_for(0), host="profile", launch="plainly", before=[], during=[], ending=Step("end", ("return",)))


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return trial.build(tmp_path_factory.mktemp("chaos"))


@pytest.fixture(scope="module")
def sound(tmp_path_factory, libraries):
    """A real run, with no fan and with a stretch in which power could not be read, and its twin."""
    during = [Step("await_readings", (60,)), Step("script", (0, {POWER: "error 999"})), Step("pause", (0.5,))]
    plan = replace(QUIET, interval_s=0.05, before=[Step("script", (0, {FAN: "error 3"}))], during=during)
    pair = outcomes(plan, tmp_path_factory.mktemp("sound"), libraries)
    assert list(violations(*pair)) == []
    return pair


def broken(outcome, twin):
    return {check for check, _ in violations(outcome, twin)}


def test_a_slice_of_the_campaign_breaks_no_promise(tmp_path, libraries):
    def is_quick(plan):
        slow = [Step("storage", (0, -1)), *(Step("act", (name,)) for name in TORCH_ACTS)]
        return plan.host != "metaflow" and not any(step in slow for step in plan.before + plan.during)

    results = list(campaign([seed for seed in range(100) if is_quick(plan_for(seed))][:12], tmp_path, libraries))
    assert {seed: found for seed, found, _ in results if found} == {}
    met = {name for _, _, hits in results for name in hits}
    assert {"driver: error", "sampler killed", "live snapshot", "profile checked"} <= met


STUCK, MET, FREED = Step("storage", (0, -1)), Step("await_a_stuck_write", ()), Step("storage", (0, 0))
SAMPLING = Step("pause", (2,))


@pytest.mark.parametrize(
    ("host", "steps"),
    [
        pytest.param(
            "profile", [STUCK, Step("act", ("fork-and-linger",)), MET, SAMPLING], id="as a child is first told"
        ),
        pytest.param(
            "run",
            [SAMPLING, STUCK, MET, SAMPLING, Step("act", ("close-every-descriptor",)), FREED, SAMPLING],
            id="while the work reuses the number of a child's file",
        ),
        pytest.param("run", [SAMPLING, SAMPLING, STUCK], id="as a child ends", marks=pytest.mark.slow),
    ],
)
def test_stuck_storage_under_the_stack_sampler_harms_no_work(tmp_path, libraries, host, steps):
    plan = replace(QUIET, seed=1, host=host, has_samples=False, during=[Step("await_readings", (60,)), *steps])
    outcome, twin = outcomes(plan, tmp_path, libraries)
    assert outcome.hits["storage is stuck"]
    assert list(violations(outcome, twin)) == []


UNUSUAL = [
    "close-every-descriptor",
    "default-pythonpath",
    "reap-every-child",
    "catch-a-group-signal",
    "write-to-stderr",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "launch", "acts"),
    [
        ("profile", "as a subreaper", UNUSUAL),
        ("run", "with stderr a terminal", UNUSUAL),
        ("run", "from a script with no #!", UNUSUAL),
        *(("profile", "plainly", [name]) for name in TORCH_ACTS),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_each_unusual_kind_of_work_does_what_it_does_unwatched(tmp_path, libraries, host, launch, acts):
    during = [Step("await_readings", (60,)), *(Step("act", (name,)) for name in acts)]
    outcome, twin = outcomes(replace(QUIET, seed=1, host=host, launch=launch, during=during), tmp_path, libraries)
    assert (twin.exit_code, [outcome.hits[f"work: {name}"] for name in acts]) == (0, [1] * len(acts))
    assert list(violations(outcome, twin)) == []


def test_a_seed_gives_one_plan():
    assert plan_for(7) == plan_for(7) != plan_for(8)


@pytest.mark.parametrize(
    ("check", "change"),
    [
        ("result", {"result": "something else"}),
        ("exit code", {"exit_code": 120}),
        ("lost readings", {"live": [{"readings": 10**6}]}),
        ("profile", {"live": [{"fault": "KeyError()"}]}),
        ("profile", {"profile": None}),
        ("profile", {"profile": '{"format": "gpucal.profile", "vers'}),
    ],
)
def test_a_changed_outcome_is_noticed(sound, check, change):
    assert broken(replace(sound[0], **change), sound[1]) == {check}


def zero_for_a_gap(gpu):
    gpu["summary"]["power_w"]["min"] = 0


def a_reading_never_given(gpu):
    gpu["summary"]["fan_pct"] = gpu["summary"]["temperature_c"]


def a_true_value_carried_over_the_gap(gpu):
    series = gpu["series"]["power_w"]
    for column in ("min", "mean", "max"):
        series[column] += series[column][-1:] * 8


def errors_from_a_reset(gpu):
    gpu["counters"]["ecc_uncorrected"]["change"] = 2


@pytest.mark.parametrize(
    "forge", [zero_for_a_gap, a_reading_never_given, a_true_value_carried_over_the_gap, errors_from_a_reset]
)
def test_a_made_up_number_is_noticed(sound, forge):
    document = json.loads(sound[0].profile)
    forge(document["devices"][0])
    assert broken(replace(sound[0], profile=json.dumps(document)), sound[1]) == {"made-up number"}


def test_a_hang_is_noticed(sound, tmp_path, libraries, monkeypatch):
    monkeypatch.setattr(trial, "DEADLINE_S", 0.5)
    never_told_to_end = replace(QUIET, ending=Step("pause", (0,)))
    assert broken(trial.Trial(never_told_to_end, tmp_path, libraries, watched=True).run(), sound[1]) == {"hang"}


def test_a_process_that_is_left_is_noticed(sound, tmp_path, libraries, monkeypatch):
    monkeypatch.setattr(trial, "ORPHAN_S", 0.2)
    run = trial.Trial(QUIET, tmp_path, libraries, watched=True)
    with subprocess.Popen(["sleep", "60"], env=run.environment):
        assert broken(run.run(), sound[1]) == {"process left"}


def test_the_soak_notices_growth_only_after_the_warm_up():
    def parts(key, *values):
        return [{("step", key): value} for value in values]

    assert soak.growths(parts("MiB", 20, 30, 31, 31.5, 31.2)) == {}
    assert soak.growths(parts("MiB", 20, 30, 31, 32, 33)) == {("step", "MiB"): 2}
    assert soak.growths(parts("descriptors", 9, 9, 9, 9, 10)) == {("step", "descriptors"): 1}
