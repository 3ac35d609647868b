import random

import pytest

from gpucal_flow.runs.history.trends import latest_shift

NOISES = {
    "normal": lambda noise, run: noise.gauss(100, 20),
    "long-tailed": lambda noise, run: noise.lognormvariate(4, 0.5),
    "spiky": lambda noise, run: noise.gauss(100, 2) * (3 if noise.random() < 0.05 else 1),
    "weekly": lambda noise, run: noise.gauss(100, 2) * (2 if run % 7 > 4 else 1),
}


def found(values):
    shift = latest_shift(values, min_share=0.08)
    return shift and shift.first


@pytest.mark.parametrize("kind", NOISES)
def test_noise_is_seldom_called_a_change(kind):
    noise = random.Random(0)
    lengths = [6, 8, 12, 14, 20, 21, 50, 100] * 100
    alarms = sum(found([NOISES[kind](noise, run) for run in range(length)]) is not None for length in lengths)
    assert alarms <= 0.01 * len(lengths)


@pytest.mark.parametrize(("before", "after"), [(3, 2), (3, 3), (5, 3), (10, 2), (20, 20), (150, 2), (400, 30)])
@pytest.mark.parametrize("level", [50, 150])
def test_a_clear_change_is_placed_at_its_first_run(before, after, level):
    noise = random.Random(1)
    for _ in range(20):
        values = [noise.gauss(100, 1.5) for _ in range(before)] + [noise.gauss(level, 1.5) for _ in range(after)]
        assert found(values) == before


@pytest.mark.parametrize(
    ("values", "first"),
    [
        ([100] * 6 + [200] * 6 + [300] * 4, 12),
        ([100] * 8 + [200] * 5 + [100] * 6, 13),
        ([100, 100, 900, *[100] * 5, *[150] * 4], 8),
        ([100] * 9 + [200], None),
        ([100] * 5 + [200] + [100] * 5, None),
        ([100] * 5 + [104] * 5, None),
        ([100, 100, 200, 200], None),
        ([0] * 10, None),
        ([], None),
    ],
)
def test_the_latest_lasting_change_is_named_and_a_spike_is_none(values, first):
    assert found(values) == first
