"""The fleet's page and its Markdown."""

import json
from pathlib import Path

import pytest

from gpucal_flow.fleet.model import decode_fleet, encode_fleet
from gpucal_flow.fleet.text import fleet_lines, fleet_markdown
from gpucal_flow.fleet.view import build_fleet_report, fleet_page
from gpucal_flow.util.errors import GpucalError
from tests.support.fleets import node, rolled_up, trouble
from tests.test_promises import holds

STORED = Path(__file__).parents[1] / "stored/version-1/fleet/fleet_report.json"
MARKUP = "</script><img src=x onerror=window.ran=1> | [a](b) *c*\n\x1b[2J"


@pytest.fixture(scope="module")
def large():
    """Of 1,000 nodes, 8 never report, 2 have a sick GPU, 1 is slow and 100 have another driver."""

    def edits(number):
        if number in (3, 700):
            return {
                "findings": [
                    trouble("fail", title=f"GPU {number % 2} was lost", subject=f"GPU-gpu{number:04}-{number % 2}")
                ]
            }
        if number == 5:
            return {"devices__1__probe__figures__tflops": 350}
        return {"driver__version": "550.54"} if number % 10 == 9 else {}

    names = {number: f"gpu{number:04}" for number in range(1, 1001)}
    nodes = [node(name, **edits(number)) for number, name in names.items() if not 101 <= number <= 108]
    return build_fleet_report(rolled_up(nodes, expected=list(names.values())))


def test_a_node_that_could_not_be_judged_comes_before_the_warnings():
    fleet = rolled_up([node("a", findings=[trouble("warn")]), node("b", findings=[trouble("unknown")])])
    assert [one.note.status for one in build_fleet_report(fleet).troubles] == ["unknown", "warn"]


def test_a_thousand_nodes_come_to_a_few_lines_with_the_failures_first(large):
    lines = [line for _, line in fleet_lines(large) if not line.startswith("  ->")]
    assert lines[1:4] == [
        "Leave out 10 of 1,000 nodes. gpu[0003,0101-0108,0700]",
        "[fail] gpu[0003,0700]: A GPU was lost. It said so.",
        "[fail] gpu[0101-0108] (8 nodes): Never reported. No result was found.",
    ]
    assert len(lines) == 6
    assert "(100 nodes): The driver is 550.54. It is 580.1 on 892 of the 992" in lines[5]


@pytest.mark.parametrize(
    ("check", "other", "notes"),
    [
        ("kernel-log", {"evidence": {"xid": 48}}, 2),
        ("fabric", {"action": "Start the fabric manager."}, 2),
        ("gemm-speed", {"title": "GPU 1 is slow, as an older release put it"}, 1),
    ],
)
def test_nodes_share_a_note_by_their_findings_id_evidence_and_advice_and_not_by_its_title(check, other, notes):
    nodes = [node("a", findings=[trouble("fail", check)]), node("b", findings=[trouble("fail", check, **other)])]
    troubles = build_fleet_report(rolled_up(nodes)).troubles
    assert [one.note.title.endswith("or the like") for one in troubles] == [notes == 1] * notes


@pytest.mark.parametrize(("cause", "slow_gpu", "notes"), [("cooling", 1, 1), ("power-limit", 2, 1), ("cooling", 3, 2)])
def test_a_slow_gpu_is_a_sign_of_a_cause_that_it_shares_with_others_of_its_node(cause, slow_gpu, notes):
    findings = [trouble("warn", cause, subject=f"GPU-a-{index}") for index in range(3)]
    sick = node("a", 4, findings=findings, **{f"devices__{slow_gpu}__probe__figures__tflops": 500})
    assert len(build_fleet_report(rolled_up([sick, node("b", 4)])).troubles) == notes


def test_a_fleet_in_which_every_node_has_its_own_trouble_is_still_short():
    nodes = [node(f"gpu{n}", findings=[trouble("fail", f"fault-{n}")]) for n in range(500)]
    markdown = fleet_markdown(build_fleet_report(rolled_up(nodes)))
    assert len(markdown.splitlines()) < 300
    for words in ("gpu[0-499]", "460 more kinds of finding", r"| 300 more |  | gpu\[200-499\] |"):
        assert words in markdown


@pytest.mark.browser
def test_the_first_screen_has_the_answer_and_the_heat_map_finds_the_slow_node(large, page):
    page.set_content(fleet_page(large))
    assert page.locator(".exclude").inner_text() == "gpu[0003,0101-0108,0700]"
    assert page.locator(".node-map").bounding_box()["y"] < 800
    assert [page.locator(f".node-map .{status}").count() for status in ("fail", "warn", "pass")] == [10, 101, 889]

    page.get_by_label("Colour by").select_option("GEMM speed")
    shades = page.locator(".node-map span").evaluate_all("cells => cells.map(c => c.style.getPropertyValue('--shade'))")
    assert (shades[4], shades.count("8%"), shades.count("")) == ("80%", 991, 8)
    page.locator(".node-map span").nth(4).hover()
    assert "gpu0005 350 TFLOPS" in page.locator(".reading").inner_text()

    page.set_viewport_size({"width": 400, "height": 800})
    assert (page.evaluate("document.documentElement.scrollWidth"), page.errors) == (400, [])


@pytest.mark.browser
def test_a_nodes_text_stays_text_and_simulated_data_says_so(page):
    sick = node("a", model=MARKUP, simulated=True, screening=MARKUP, findings=[trouble("fail", message=MARKUP)])
    report = build_fleet_report(rolled_up([sick]))
    page.set_content(fleet_page(report))
    assert MARKUP[:40] in page.locator(".note").inner_text()
    assert (page.evaluate("window.ran"), page.locator("img").count(), page.errors) == (None, 0, [])
    markdown, terminal = fleet_markdown(report), "".join(line for _, line in fleet_lines(report))
    assert r"\</script\>\<img src=x onerror=window.ran=1\> \| \[a\](b) \*c\*" in markdown
    assert " <img" not in markdown
    assert "\x1b" not in markdown + terminal
    assert all("Simulated data" in text for text in (markdown, terminal, page.locator("main").inner_text()))


def test_a_stored_report_opens_whole_and_a_newer_one_is_refused():
    stored = json.loads(STORED.read_text())
    fleet = decode_fleet(stored)
    assert holds(encode_fleet(fleet), stored)
    assert build_fleet_report(fleet).exclude == "gpu[03,05]"
    with pytest.raises(GpucalError, match="format version 2"):
        decode_fleet(stored | {"version": 2})
