import json

import pytest

from gpucal_flow.model.codec import encode
from gpucal_flow.model.reading import Inventory, Reading
from gpucal_flow.model.recorder import Recorder
from gpucal_flow.model.recording import Device, Driver, Event


def record(polls):
    recorder = Recorder(1.0)
    recorder.add(Inventory(Driver("ready"), [Device(uuid="GPU-a")]))
    for t_s, values in enumerate(polls, 1):
        recorder.add(Reading(t_s, "GPU-a", values, {}))
    return recorder.snapshot(len(polls))


@pytest.mark.parametrize("nonsense", [float("nan"), float("inf"), -1, 4294967295])
def test_nonsense_is_a_gap_not_a_number(nonsense):
    recording = record([{"temperature_c": 60, "power_w": nonsense}, {"temperature_c": nonsense}, {"temperature_c": 62}])
    (device,) = recording.devices
    assert (device.summary["temperature_c"].count, device.summary["temperature_c"].max) == (2, 62)
    assert device.series["temperature_c"].mean == [None, 60, None, 62]
    assert "power_w" not in device.summary
    assert "implausible" in device.gaps["power_w"]
    json.dumps(encode(recording, []), allow_nan=False)


def test_a_reading_that_misses_several_metrics_is_one_gap():
    read = {"temperature_c": 60, "power_w": 100, "utilization_pct": 50}
    missed = dict.fromkeys(read, -1)
    assert [(event.t_s, event.count) for event in record([read, missed, missed, read, missed]).events] == [
        (2, 1),
        (5, 1),
    ]


def test_when_the_counter_and_power_disagree_one_method_is_used_and_named():
    (device,) = record([{"power_w": 100, "energy_j": 5000 + 130 * t} for t in range(61)]).devices
    assert (device.energy_j, device.energy_method) == (7800, "counter")


def test_the_energy_counter_survives_a_reset_and_a_wild_jump():
    counter = [1000, 1100, 1200, 0, 100, 9e11, 9e11 + 100]
    (device,) = record([{"energy_j": joules} for joules in counter]).devices
    assert device.energy_j == 400


@pytest.mark.parametrize("counter", [lambda t: {"energy_j": 77}, lambda t: {"energy_j": 100 * t} if t < 9 else {}])
def test_a_counter_that_is_stuck_or_stops_gives_way_to_integrated_power(counter):
    (device,) = record([{"power_w": 100, **counter(t)} for t in range(100)]).devices
    assert (device.energy_j, device.energy_method) == (10_000, "integrated power")


def test_no_counter_and_no_power_is_unknown_energy_not_zero():
    (device,) = record([{"temperature_c": 50}] * 5).devices
    assert (device.energy_j, device.energy_method) == (None, None)


def test_a_flood_of_events_is_counted_and_crowds_no_xid_out():
    recorder = Recorder(1.0)
    for i in range(50_000):
        recorder.add(Event(i, "gap", f"reason {i % 500}"))
        recorder.add(Event(i, "xid", "Xid 13", code=13))
    recorder.add(Event(50_000, "xid", "Xid 79", code=79))
    events = recorder.snapshot(50_000).events
    assert len(events) <= 201
    assert sum(event.count for event in events if event.code == 13) == 50_000
    assert events[-1].code == 79
