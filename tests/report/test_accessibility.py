"""Every kind of page passes axe-core, with its folds open."""

import pytest
from axe_playwright_python.sync_playwright import Axe

import gpucal_flow as gc
from gpucal_flow.bench.model import Bench, BenchPlan, Gemm, RankInfo, Stop, Transfer
from gpucal_flow.bench.rules import bench_findings
from gpucal_flow.bench.view import bench_page, build_bench_report
from gpucal_flow.fleet.view import build_fleet_report, fleet_page
from gpucal_flow.runs.flow_run import FlowRun
from gpucal_flow.runs.history.result import history
from tests.support import cards, fleets, histories, simulation

pytestmark = pytest.mark.browser


def run():
    run = FlowRun("F/1")
    run.add("F/1/embed/2", None, cards.starved())
    run.add("F/1/train/3", None, simulation.profile("lost-gpu", 20))
    return run.to_html()


def fleet():
    edits = {
        "b": {"findings": [fleets.trouble("fail")]},
        "c": {"driver__version": "550"},
        "d": {"findings": [fleets.trouble("unknown")]},
    }
    return fleet_page(
        build_fleet_report(fleets.rolled_up([fleets.node(name, **edits.get(name, {})) for name in "abcd"]))
    )


def bench():
    ranks, gemms = [RankInfo(n, "box", n) for n in (0, 1)], [Gemm(n, 5.0, "float32", 8, 0) for n in (0, 1)]
    transfers = [Transfer("all-reduce", [0, 1], 1, size, 0.1, 0.1, 2.0, 2.0, []) for size in (1024, 4096)]
    plan = BenchPlan(["gemm", "all-reduce"], [1024, 4096], [], 1, 1, 1)
    bench = Bench(plan, 2, "gloo", ranks, gemms, transfers, Stop("hung", "ring", [1]))
    return bench_page(bench, build_bench_report(bench, bench_findings(bench)))


PAGES = {
    "card": lambda: cards.everything().to_html(),
    "card of a fault": lambda: simulation.profile("lost-gpu", 20, state="failed", error="KeyError: 1").to_html(),
    "run": run,
    "compare": lambda: gc.compare(simulation.profile(seconds=40), simulation.profile(seconds=20)).to_html(),
    "fleet": fleet,
    "bench": bench,
    "history": lambda: history([histories.profile(run, busy=50) for run in range(8)]).to_html(),
}


# WCAG 2.2 AA, and axe's best practices.
VIOLATIONS = """async () => {
  const found = await axe.run({resultTypes: ["violations"], rules: {"target-size": {enabled: true}}});
  return Object.fromEntries(found.violations.map(({id, nodes}) => [id, nodes[0].html + nodes[0].failureSummary]));
}"""


def open_with_axe(page, html):
    page.set_content(html)
    page.add_script_tag(content=Axe().axe_script)
    page.evaluate("document.querySelectorAll('details').forEach((one) => { one.open = true; })")


@pytest.mark.parametrize("kind", PAGES)
def test_it_passes_in_light_at_1280_px_and_in_dark_at_400(kind, page):
    open_with_axe(page, PAGES[kind]())
    for scheme, width in (("light", 1280), ("dark", 400)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("width => document.documentElement.scrollWidth <= width", arg=width)
        assert (page.evaluate(VIOLATIONS), page.errors) == ({}, [])


@pytest.mark.parametrize("kind", ["run", "history"])
def test_the_page_of_a_step_passes_in_dark_at_1280_px(kind, page):
    page.emulate_media(color_scheme="dark")
    open_with_axe(page, PAGES[kind]())
    title = page.locator("h1").inner_text()
    page.locator("td a").first.click()
    page.wait_for_function("title => document.querySelector('h1').innerText !== title", arg=title)
    assert (page.evaluate(VIOLATIONS), page.errors) == ({}, [])


def test_the_checker_can_fail(page):
    open_with_axe(page, fleet().replace("--muted: light-dark(#5b6573", "--muted: light-dark(#ccc"))
    assert set(page.evaluate(VIOLATIONS)) == {"color-contrast"}
