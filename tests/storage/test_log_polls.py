"""Late polls, gaps, and logs in which no column names the GPU."""

import random
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import gpucal_flow as gc

LOGS = Path(__file__).with_name("logs")
START = datetime(2026, 1, 5, 10)


@pytest.fixture
def opened(tmp_path):
    def load(names, rows):
        """A row is (seconds, its other cells), or None for the header again."""
        lines = [
            f"{START + timedelta(seconds=row[0]):%Y/%m/%d %H:%M:%S.%f}, {row[1]}" if row else f"timestamp, {names}"
            for row in [None, *rows]
        ]
        (tmp_path / "log.csv").write_text("\n".join(lines) + "\n")
        return gc.load(tmp_path / "log.csv")

    return load


def facts(profile):
    return len(profile.devices), profile.to_dict()["log"]["ambiguity"] is not None


@pytest.mark.parametrize("name", ["regular-pauses-one-gpu.csv", "late-polls.csv"])
def test_300_watts_for_330_seconds_are_27_5_watt_hours_on_one_gpu(name):
    profile = gc.load(LOGS / name)
    assert (facts(profile), profile.to_dict()["log"]["missing_s"]) == ((1, False), 0)
    assert round(profile.devices[0].energy_j / 3600, 1) == 27.5


@pytest.mark.parametrize(
    ("other", "is_ambiguous"),
    [("L40S,\N{NO-BREAK SPACE}46068\N{NO-BREAK SPACE}MiB", False), ("L40S, 46068MiB", False), ("L4, 23034 MiB", True)],
)
def test_spacing_does_not_make_a_second_kind_of_card(opened, other, is_ambiguous):
    rows = [(poll, f"{other if poll == 7 else 'L40S, 46068 MiB'}, 300") for poll in range(20)]
    assert facts(opened("name, memory.total, power.draw", rows)) == (1, is_ambiguous)


@pytest.mark.parametrize(("every_s", "late_s"), [(0.1, 3), (5, 20), (60, 200)])
def test_a_late_poll_stands_for_the_time_since_the_last(opened, every_s, late_s):
    rows = [(poll * every_s + (late_s - every_s) * (poll > 20), "0, 300") for poll in range(40)]
    stored = opened("index, power.draw", rows).to_dict()
    assert (stored["devices"][0]["energy_j"], stored["events"]) == (pytest.approx(300 * stored["duration_s"]), [])


def test_a_real_gap_is_recorded_and_counts_for_nothing(opened):
    rows = [(t_s, "0, 300, 0x8") for t_s in (0, 1, 600, 601)] + [(t_s, "0, 300, 0x0") for t_s in range(602, 700)]
    profile = opened("index, power.draw, clocks_event_reasons.active", rows)
    stored, (device,) = profile.to_dict(), profile.devices
    assert [(event["t_s"], event["end_s"]) for event in stored["events"] if event["kind"] == "gap"] == [(1.5, 599.5)]
    assert (stored["log"]["missing_s"], device.energy_j) == (598, 300 * 101.5)
    assert device.throttle["hardware_slowdown"].longest_s < 5


def test_a_gpu_whose_rows_stop_has_a_gap_to_the_end(opened):
    rows = [(t_s, f"{gpu}, 300") for t_s in range(100) for gpu in range(2 if t_s < 40 else 1)]
    assert opened("index, power.draw", rows).to_dict()["log"]["missing_s"] == 60


def groups(size, step_s, pause_s, cells, count=20):
    period_s = (size - 1) * step_s + pause_s
    return [(group * period_s + place * step_s, cells(place)) for group in range(count) for place in range(size)]


def noise(place, chance=random.Random(1)):  # noqa: B008
    return chance.randint(100, 300)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param(groups(4, 1, 5, lambda place: 300), (1, False), id="a pause at every fourth poll"),
        pytest.param(groups(8, 1, 5, lambda place: 50 + 30 * place), (1, False), id="and work in step with it"),
        pytest.param(groups(30, 0.1, 2, noise), (1, False), id="quick polls, more than a node has GPUs"),
        pytest.param(groups(4, 0.1, 5, noise), (1, True), id="bursts of quick polls"),
        pytest.param(groups(4, 0.003, 1, lambda place: 300), (1, True), id="rows that are all alike"),
        pytest.param(groups(4, 0.003, 1, noise, count=3), (4, False), id="faster than the driver renews a reading"),
        pytest.param(groups(8, 0.05, 5, lambda place: 70 if place else noise(0)), (8, False), id="one GPU works"),
    ],
)
def test_a_rhythm_alone_never_makes_several_gpus(opened, rows, expected):
    profile = opened("power.draw", rows)
    assert (facts(profile), profile.to_dict()["log"]["missing_s"]) == (expected, 0)


def test_a_header_above_each_poll_or_different_cards_settle_it(opened):
    rows = groups(2, 0.003, 1, lambda place: 300)
    assert facts(opened("power.draw", [row for i in range(0, 40, 2) for row in (None, *rows[i : i + 2])])) == (2, False)
    cards = ("Tesla T4, 30", "NVIDIA L4, 30")
    assert facts(opened("name, power.draw", groups(2, 0.003, 1, cards.__getitem__))) == (2, False)
    assert facts(opened("name, power.draw", groups(2, 1, 1, cards.__getitem__))) == (1, True)
