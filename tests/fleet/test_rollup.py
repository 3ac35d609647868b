"""The roll-up's rules."""

from dataclasses import replace
from datetime import timedelta

import pytest

from gpucal_flow.fleet.admission import Screening
from gpucal_flow.fleet.rollup import roll_up
from gpucal_flow.fleet.screening import absent, result_of, screen_tasks
from tests.support.fleets import H100, NOW, healthy, node, rolled_up, trouble, troubles


def test_like_nodes_pass_with_nothing_to_say():
    fleet = rolled_up(healthy(3), expected=["gpu01", "gpu02", "gpu03"])
    assert (fleet.status, fleet.passing, fleet.failing) == ("pass", ["gpu01", "gpu02", "gpu03"], [])
    assert troubles(fleet) == {}


@pytest.mark.parametrize(
    ("findings", "status", "passes"),
    [
        ([trouble("fail"), trouble("warn", "pcie")], "fail", False),
        ([trouble("warn")], "warn", True),
        ([trouble("warn"), trouble("unknown", "smoke")], "unknown", False),
        ([trouble("pass"), trouble("unknown", "kernel-log", optional=True)], "pass", True),
        ([trouble("pass"), trouble("warn", "idle", topic="usage")], "pass", True),
        ([], "unknown", False),
    ],
)
def test_a_node_passes_on_what_would_open_a_gate(findings, status, passes):
    fleet = rolled_up([*healthy(2), node("odd", findings=findings)])
    assert (fleet.nodes[-1].status, "odd" in fleet.passing, "odd" in fleet.failing) == (status, passes, not passes)


def test_trouble_on_several_gpus_is_one_finding_about_the_node():
    findings = [trouble("fail", subject=f"GPU-odd-{index}") for index in (1, 2, 3)]
    [finding] = rolled_up([node("odd", 4, findings=findings)]).findings
    assert (finding.subject, finding.message) == ("odd", "It said so. Also: GPU 2, GPU 3.")
    assert finding.evidence == {"uuid": "GPU-odd-1", "gpu": "GPU 1", "uuids": "GPU-odd-1,GPU-odd-2,GPU-odd-3"}


@pytest.mark.parametrize(
    ("odd", "terms", "check"),
    [
        (None, {"expected": ["gpu01", "gpu02", "odd"]}, "never-reported"),
        (node("odd", screening="6"), {"id": "7"}, "stale-result"),
        (node("odd", screening=None), {"id": "7"}, "stale-result"),
        (node("odd", screening="6", age_s=200), {}, "stale-result"),
        (node("odd", age_s=2 * 86_400), {}, "stale-result"),
        (node("odd", age_s=700), {"id": "any", "max_age_s": 600}, "stale-result"),
        (node("odd", simulated=True), {}, "simulated-result"),
        (node("odd", simulated=True, screening="8", age_s=61), {}, "stale-result"),
        (node("odd", state="running"), {}, "unfinished-result"),
    ],
)
def test_only_a_whole_real_result_of_this_screening_passes(odd, terms, check):
    fleet = rolled_up([*healthy(2), *filter(None, [odd])], **terms)
    assert (troubles(fleet), fleet.passing, fleet.failing) == ({("odd", check): "fail"}, ["gpu01", "gpu02"], ["odd"])
    assert not fleet.simulated


def test_any_screening_counts_on_request_and_a_wholly_simulated_fleet_says_so():
    fleet = rolled_up([node("a", screening="1", simulated=True), node("b", screening="2", simulated=True)], id="any")
    assert (fleet.passing, fleet.simulated, fleet.screening_id) == (["a", "b"], True, None)


def test_a_result_that_does_not_count_has_no_vote():
    stale = [node(name, screening="6", driver__version="550") for name in "abc"]
    assert {check for _, check in troubles(rolled_up([*healthy(2), *stale], id="7"))} == {"stale-result"}


def test_unexpected_nodes_are_judged_unless_an_earlier_screening_left_them():
    fleet = rolled_up([*healthy(2), node("old", screening="6")], id="7", expected=["gpu01"])
    assert (fleet.status, fleet.passing, fleet.failing) == ("pass", ["gpu01", "gpu02"], [])
    assert {f.id: f.message for f in fleet.findings if f.status == "info"} == {
        "unexpected-nodes": "gpu02",
        "left-over-results": "old",
    }


PORT = {"device": "mlx5_0", "port": 1, "state": "ACTIVE", "firmware": "28.39"}


@pytest.mark.parametrize(
    ("edit", "trait", "value"),
    [
        ({"driver__version": "550.54"}, "driver", "550.54"),
        ({"driver__cuda_version": "12.4"}, "cuda", "12.4"),
        ({"software__rocm": "6.2"}, "rocm", "6.2"),
        ({"software__torch": "2.4.0"}, "torch", "2.4.0"),
        ({"software": {"kernel": "6.8", "nccl": "2.27"}}, "torch", "none"),
        ({"software__nccl": "2.21"}, "nccl", "2.21"),
        ({"software__kernel": "5.15"}, "kernel", "5.15"),
        ({"host__condition__rdma_ports__1__firmware": "28.1"}, "nic-firmware", "28.1 and 28.39"),
        ({"host__condition__rdma_ports": [PORT, PORT | {"state": "DOWN"}]}, "port-count", "1"),
        ({"gpus": 1}, "gpu-count", "1"),
        ({"criteria__level": "passive"}, "check-level", "passive"),
        ({"devices__1__condition__pcie_width": 8}, "pcie-width", "x16 and x8"),
        ({"devices__1__condition__pcie_generation": 3}, "pcie-generation", "3 and 5"),
        ({"devices__1__memory_total_mib": 81000}, "memory-size", "81000 MiB and 81559 MiB"),
    ],
)
def test_drift_from_the_majority_warns_and_the_node_still_passes(edit, trait, value):
    fleet = rolled_up([*healthy(2), node("odd", **edit)])
    assert (troubles(fleet), fleet.failing) == ({("odd", f"drift-{trait}"): "warn"}, [])
    assert fleet.findings[0].evidence["value"] == value


def test_without_a_majority_no_node_is_blamed():
    fleet = rolled_up([*healthy(2), *(node(name, driver__version="550") for name in "ab")])
    assert troubles(fleet) == {(None, "drift-driver"): "warn"}
    assert {one.status for one in fleet.nodes} == {"pass"}


def test_other_models_and_missing_sections_are_not_drift():
    other = node("l4", 1, "NVIDIA L4", driver__version="550", devices__0__probe__figures={"tflops": 90})
    bare = node("bare", software={}, driver={}, host__condition=None)
    bare["devices"] = [{"uuid": f"GPU-{index}", "name": H100} for index in range(2)]
    mixed = node("mixed", 3, devices__2={"uuid": "GPU-2", "name": "NVIDIA T400"})
    assert troubles(rolled_up([*healthy(3), other, bare, mixed, node("nameless", model=None)])) == {}


@pytest.mark.parametrize(
    ("figure", "slow", "fine", "check"),
    [
        ("tflops", 600, 660, "slow-gemm-speed"),
        ("memory_gb_s", 2000, 2400, "slow-memory-bandwidth"),
        ("host_copy_gb_s", 12, 25, "slow-host-copy"),
        ("all_reduce_busbw_gb_s", 200, 350, "slow-all-reduce"),
    ],
)
def test_a_node_whose_gpus_are_all_slow_stands_out_only_in_a_fleet(figure, slow, fine, check):
    def at(name, value):
        return node(name, **{f"devices__{index}__probe__figures__{figure}": value for index in (0, 1)})

    fleet = rolled_up([*healthy(3), at("slow", slow), at("spread", fine)])
    assert (troubles(fleet), fleet.failing) == ({("slow", check): "warn"}, [])


@pytest.mark.parametrize(
    "edit",
    [
        {"devices__0__probe__figures__matrix_size": 2048},
        {"devices__0__probe__dtype": "float32"},
        {"devices__0__parent_uuid": "GPU-card"},
        {"criteria__skip": ["gemm-speed"]},
        {"criteria__peer_tolerance_pct": 50},
    ],
)
def test_speed_is_compared_only_like_with_like_and_as_asked(edit):
    assert troubles(rolled_up([*healthy(3), node("odd", devices__0__probe__figures__tflops=400, **edit)])) == {}


def test_each_figure_has_its_min_median_and_max_by_model():
    speeds = {"a": 690, "b": 720, "c": 705}
    nodes = [node(name, 1, devices__0__probe__figures__tflops=speed) for name, speed in speeds.items()]
    fleet = rolled_up([*nodes, node("l4", 2, "NVIDIA L4", devices__1__probe__figures={"tflops": 90, "steady_c": 75})])
    spreads = {(s.model, s.figure): (s.count, s.min, s.median, s.max, s.min_node, s.max_node) for s in fleet.spreads}
    assert spreads[H100, "tflops"] == (3, 690, 705, 720, "a", "b")
    assert {figure for model, figure in spreads if model == H100} == set(node("a")["devices"][0]["probe"]["figures"])
    assert (fleet.nodes[-1].figures["tflops"], fleet.nodes[-1].figures["steady_c"]) == (90, 75)


@pytest.mark.parametrize(
    ("claims_late_s", "stored_late_s", "skew_s"),
    [(120, 0, 120), (-120, 0, -120), (-120, -120, None), (0, -120, None), (5, 0, None)],
    ids=["ahead", "behind", "started early", "written late or copied", "within the noise"],
)
def test_a_clock_is_held_against_the_file_systems(claims_late_s, stored_late_s, skew_s):
    def stored(document, late_s=0):
        return replace(result_of(document, "file"), stored_at=NOW + timedelta(seconds=late_s - 500))

    results = [*map(stored, healthy(3, age_s=560)), stored(node("odd", age_s=560 - claims_late_s), stored_late_s)]
    found = {f.subject: f.evidence.get("skew_s") for f in roll_up(results, Screening(now=NOW)).findings if f.subject}
    assert found == ({"odd": skew_s} if skew_s else {})


def test_a_result_from_the_future_shows_skew_without_any_file():
    assert troubles(rolled_up([node("odd", age_s=-600)])) == {("odd", "clock-skew"): "warn"}


def test_slow_driver_calls_stand_out_but_a_slow_start_does_not():
    nodes = [node("slow", driver__call_s__power=2.0), node("switch", driver__call_s__init=18.0)]
    assert troubles(rolled_up([*healthy(2), *nodes])) == {("slow", "slow-driver"): "warn"}
    assert troubles(rolled_up(healthy(3, driver__call_s__power=2.0))) == {}


def test_leaked_processes_are_named_and_desktops_are_not():
    def holding(name, process, owner):
        return node(name, devices__1__at_rest__processes=[{"pid": 42, "owner": owner, "name": process}])

    fleet = rolled_up([holding("a", "python", "other"), holding("b", "Xorg", "other"), holding("c", None, "unknown")])
    assert troubles(fleet) == {("a", "leaked-processes"): "warn", ("c", "leaked-processes"): "info"}
    assert fleet.findings[0].message == "python (42) on GPU 1."


def test_tasks_may_share_a_host_which_passes_only_if_they_all_do():
    documents = {"a": node("box"), "b": node("box", findings=[trouble("fail")]), "c": node("other", screening=None)}
    fleet = screen_tasks([*(result_of(one, task) for task, one in documents.items()), absent("d", "Gone.")], "7")
    assert {one.name: one.status for one in fleet.nodes} == {"box": "fail", "d": "fail", "other": "pass"}
    assert fleet.passing_sources == ["a", "c"]
    assert (fleet.passing, fleet.failing) == (["other"], ["box", "d"])
