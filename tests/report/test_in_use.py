"""Ordinary jobs on the pages, done in Chromium as a new user would."""

import re
from dataclasses import replace
from datetime import datetime, timezone

import pytest

import gpucal_flow as gc
from gpucal_flow.fleet.screening import absent, result_of, screen_tasks
from gpucal_flow.fleet.view import build_fleet_report, fleet_page
from gpucal_flow.model.recording import Context, Event
from gpucal_flow.report.page import render_page
from gpucal_flow.result import card_of, judge, report_of
from gpucal_flow.runs.flow_run import FlowRun
from tests.support import cards, fleets, loops, simulation

pytestmark = pytest.mark.browser
STEP = Context("metaflow", "F/1/train/2", 0, requested_gpus=4)
HEALTHY = simulation.recording(context=STEP)


@pytest.fixture(autouse=True)
def no_script_fails(page):
    yield
    assert page.errors == []


def live(scenario, seconds, **changes):
    return simulation.profile(
        scenario, seconds, state="running", started_at=datetime.now(timezone.utc), context=STEP, **changes
    )


def ticks(page):
    return page.locator(".plot").first.locator(".tick").all_text_contents()


def tip_time(page):
    return page.locator(".tip b").inner_text()


def test_an_update_keeps_the_tooltip_the_focus_and_a_selection_even_when_a_note_appears(page):
    page.set_content(render_page(card_of(live("healthy", 90))))
    page.get_by_role("button", name="GPU 1").click()
    page.locator(".plot").first.hover()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
    pointed = page.locator(".tip").inner_text()
    page.evaluate(
        "card => metaflow_card_update(card)",
        card_of(
            live(
                "healthy", 100, idle_lines=cards.IDLE_LINES, events=[Event(95, "xid", "Xid 79", "GPU-simulated-0", 79)]
            )
        ),
    )
    assert "Xid 79" in page.locator("h2").inner_text()
    assert page.locator(".tip").inner_text() == pointed
    assert page.evaluate("[document.activeElement.innerText, String(getSelection())]") == ["GPU 1", STEP.task]
    page.mouse.move(5, 5)
    assert page.locator(".tip").count() == 0


def test_an_open_note_keeps_the_focus_when_its_title_and_its_place_change(page):
    def card(*idle_s):
        lines = zip(cards.IDLE_LINES, idle_s, strict=False)
        lines = [replace(line, idle_s=own_s, idle_gpu_s=4 * own_s) for line, own_s in lines]
        return card_of(live("input-bound", 600, interval_s=3, idle_lines=sorted(lines, key=lambda one: -one.idle_s)))

    page.set_content(render_page(card(150, 80, 70)))
    page.locator("[data-key='title of notes']").click()
    page.locator("details.note > summary", has_text="data.py:9").click()
    page.evaluate("card => metaflow_card_update(card)", card(150, 80, 130))
    (opened,) = page.locator("details.note[open] > summary").all_inner_texts()
    assert "data.py:9" in opened == page.evaluate("document.activeElement.innerText")
    page.locator("[data-key='title of notes']").click()
    page.evaluate("card => metaflow_card_update(card)", card(150, 80, 140))
    assert page.locator("[data-key=notes][open]").count() == 0


@pytest.mark.parametrize("screen", [{"width": 1280, "height": 800}, {"width": 400, "height": 800}])
def test_a_chart_is_read_zoomed_and_reset_by_keyboard(page, screen):
    page.set_viewport_size(screen)
    page.set_content(judge(HEALTHY).to_html())
    chart = page.get_by_role("slider", name="Utilisation:")
    page.get_by_role("button", name="Reset zoom").focus()
    page.keyboard.press("Tab")
    assert tip_time(page) == "1m"
    page.keyboard.press("ArrowRight")
    busy = HEALTHY.devices[0].series["utilization_pct"].mean[61]
    assert re.match(rf"1m 1s, GPU 0\s{busy} %", chart.get_attribute("aria-valuetext"))
    whole = ticks(page)
    for key in "+++":
        page.keyboard.press(key)
    assert ("0s" in ticks(page), tip_time(page)) == (False, "1m 1s")
    page.keyboard.press("End")
    assert (ticks(page)[-1], tip_time(page), "no reading" in page.locator(".tip").inner_text()) == ("2m", "2m", False)
    page.keyboard.press("0")
    assert ticks(page) == whole
    page.keyboard.press("Tab")
    assert "GiB" in page.locator(".tip").inner_text()


def test_a_chart_is_read_zoomed_and_reset_by_touch_at_400_px(browser):
    with browser.new_page(viewport={"width": 400, "height": 800}, has_touch=True, is_mobile=True) as page:
        page.set_content(cards.starved().to_html())
        chart, whole = page.locator(".plot").first, ticks(page)
        chart.tap(position={"x": 150, "y": 90})
        tip, tapped = page.locator(".tip").bounding_box(), tip_time(page)
        assert (page.locator(".tip tr").count(), tip["x"] >= 0, tip["x"] + tip["width"] <= 400) == (4, True, True)
        page.get_by_role("button", name="Zoom in").tap()
        assert (ticks(page) != whole, tip_time(page)) == (True, tapped)
        page.get_by_role("button", name="Reset zoom").tap()
        assert ticks(page) == whole

        finger, y = page.context.new_cdp_session(page), chart.bounding_box()["y"] + 90
        for kind, x in (("touchStart", 200), ("touchMove", 240), ("touchMove", 300), ("touchEnd", None)):
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}] if x else []})
        page.locator("[data-key='Reset zoom'][aria-disabled=false]").wait_for()
        page.locator("h1").tap()
        assert page.locator(".tip").count() == 0
        heights = page.locator("button:visible, summary:visible").evaluate_all(
            "all => all.map(one => one.offsetHeight)"
        )
        assert min(heights) >= 44


@pytest.mark.parametrize("width", [1280, 400])
def test_time_labels_differ_and_have_room_at_any_zoom_anywhere_in_a_week(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    card = card_of(judge(HEALTHY))
    card["report"]["charts"] = card["report"]["charts"][:1]
    page.set_content(render_page({**card, "duration_s": 7 * 86400}))
    zooms = [[at, at + span] for at in (0, 55, 3605, 90_017, 601_234.5) for span in (0.01, 3, 10, 70, 900, 3500)]
    drawn = page.evaluate(
        """zooms => zooms.flatMap((zoom) => {
          zoomTo(zoom);
          return [...document.querySelectorAll('.plot')].map((plot) => [...plot.querySelectorAll('.tick')].map(
            (tick) => [tick.textContent, tick.getBBox().x, tick.getBBox().x + tick.getBBox().width]));
        })""",
        [*zooms, None],
    )
    for axis in drawn:
        labels, edges = [label for label, *_ in axis], [edge for _, *box in axis for edge in box]
        assert len(set(labels)) == len(labels) >= 2, labels
        assert edges == sorted(edges), axis


def test_no_label_is_clipped_and_long_names_stay_distinct_at_400_px(page):
    page.set_viewport_size({"width": 400, "height": 800})
    names = [f"WWWMMMFlow/{run}/{'embed_the_documents' * 2}/WWWMMM" for run in (1, 2)]
    page.set_content(gc.compare(*(simulation.profile(seconds=90, context=Context(task=n)) for n in names)).to_html())
    clipped = """all => all.filter((text) => {
      const {x, width} = text.getBBox();
      return x < -0.5 || x + width > text.ownerSVGElement.clientWidth + 0.5;
    }).map((text) => text.textContent)"""
    assert page.locator(".plot text").evaluate_all(clipped) == []
    rows = page.locator("[data-key='Utilisation, side by side'] text:not(.tick)").all_text_contents()
    assert [row[:3] for row in rows] == ["Bas", "New"]


def test_small_values_have_distinct_labels_too(page):
    def trickle(reading):
        reading.values["pcie_rx_mib_s"] = 1

    page.set_content(simulation.profile(seconds=20, edit=trickle).to_html())
    labels = page.locator("[data-key='PCIe to the GPU'] text:not(.tick)").all_text_contents()
    assert len(set(labels)) == len(labels) > 2


def run_of(*tasks):
    run = FlowRun("F/1")
    for number, (step, recording) in enumerate(tasks):
        context = replace(STEP, task=f"F/1/{step}/{number}", requested_gpus=len(recording.devices))
        host = replace(recording.host, name=f"node-{number}")
        run.add(context.task, None, judge(replace(recording, context=context, host=host)))
    return run


def test_one_click_leads_from_a_run_to_the_step_that_wasted_most(page, tmp_path):
    idle = simulation.recording("idle", 100)
    run = run_of(
        ("train", HEALTHY),
        ("embed", simulation.recording("input-bound", idle_lines=cards.IDLE_LINES)),
        *[("score", replace(idle, duration_s=20))] * 9,
    )
    (tmp_path / "run.html").write_text(run.to_html(), encoding="utf-8")
    page.goto((tmp_path / "run.html").as_uri())
    page.locator(".tiles").get_by_role("link", name="embed").click()
    page.get_by_role("heading", name="F/1/embed/1").wait_for()
    assert page.locator(".facts").inner_text().startswith("on node-1")
    assert (page.locator(".lead .line").count(), page.locator(".place").first.inner_text()) == (8, "flow.py:48")
    page.go_back()
    page.get_by_role("link", name="score/10").click()  # beyond those whose readings are kept
    assert "gpucal report F/1/score/10" in page.locator("pre").inner_text()
    page.locator(".back a").click()
    page.get_by_role("heading", name="F/1", exact=True).wait_for()


@pytest.mark.parametrize(
    ("scenario", "changes", "status", "headline"),
    [
        ("lost-gpu", {}, "fail", "train/1: GPU 3 was lost."),
        ("poor-cooling", {}, "warn", "train/1: GPU 3 was slowed by heat."),
        ("healthy", {"state": "failed", "error": "KeyError: 1"}, "fail", "train/1 failed."),
    ],
)
def test_a_runs_headline_is_about_what_its_sign_stands_for(page, scenario, changes, status, headline):
    page.set_content(run_of(("load", HEALTHY), ("train", simulation.recording(scenario, 70, **changes))).to_html())
    assert page.locator(f".answer.{status} h2 span").last.inner_text() == headline
    assert page.get_by_role("link", name="Open its report").count() == 1


def trained(data_s):
    return {"training": loops.job(loops.rank(data=data_s))}


@pytest.mark.parametrize(
    ("before", "after", "headline"),
    [
        ({}, {"seconds": 60}, "The new run is 2.0 times as fast: it ran 60 s, against 2 min."),
        (trained(0.104), trained(0.004), "The new run is 2.0 times as fast: 320 samples/s, against 160 samples/s."),
        ({"seconds": 60}, {}, "The new run took 2.0 times as long: it ran 2 min, against 60 s."),
        (
            {},
            {"seconds": 60, "scenario": "memory-near-limit"},
            "The new run is 2.0 times as fast, but peak memory rose 58%.",
        ),
        ({}, {"seconds": 60, "state": "failed"}, "The new run failed."),
        (
            trained(0.004),
            {"seconds": 60, "training": loops.job(loops.rank(100, data=0.004))},
            "No regression in step time,",
        ),
    ],
)
def test_a_comparison_leads_with_the_change_in_speed_and_names_its_runs(page, before, after, headline):
    runs = [simulation.profile(context=Context(task=f"F/{n}/train/2"), **own) for n, own in ((1, before), (2, after))]
    page.set_content(gc.compare(*runs).to_html())
    assert page.locator("h2 span").last.inner_text().startswith(headline)
    assert page.locator(".legend button").all_inner_texts() == ["Baseline: F/1/train/2", "New: F/2/train/2"]


def test_tasks_on_one_host_are_one_node_whose_hot_gpu_is_one_note(page):
    signs = [
        ("gemm-speed", "GPU 3 is slow"),
        ("thermal-slowdown", "GPU 3 was slowed"),
        ("cooling", "GPU 3 is poorly cooled"),
    ]
    findings = [fleets.trouble("warn", check, title=title, subject="GPU-box-3") for check, title in signs]
    box = fleets.node("box", 4, findings=findings, devices__3__probe__figures__tflops=500)
    lost = [fleets.trouble("fail", check, title=check, subject="GPU-sick-0") for check in ("xid", "device-lost")]
    documents = [box, box, box, *[fleets.node("sick", 4, findings=lost)] * 2]
    results = [result_of(document, f"task-{number}") for number, document in enumerate(documents)]
    page.set_content(fleet_page(build_fleet_report(screen_tasks([*results, absent("task-5", "It died.")], "7"))))
    assert page.locator("h2 span").last.inner_text() == "Leave out 1 of 2 nodes. 1 task gave no result."
    assert page.locator(".exclude").inner_text() == "sick"
    assert page.locator(".tiles dd:not(.muted)").all_inner_texts() == ["1", "1", "0", "4", "1"]
    assert page.locator(".note b").all_inner_texts() == ["device-lost.", "Never reported.", "GPU 3 is poorly cooled."]
    page.get_by_text("3 more signs of it").click()
    assert "500 TFLOPS" in page.locator(".note").last.inner_text()
    page.locator(".node-map").press("End")
    page.locator(".node-map").press("ArrowLeft")
    assert page.locator(".reading").inner_text().endswith(f"sick 4 \N{MULTIPLICATION SIGN} {fleets.H100}. device-lost")


def test_the_mark_of_a_task_that_resumed_is_not_red_as_a_faults_is(page):
    events = [Event(20, "xid", "Xid 79", code=79), Event(40, "resumed", "resumed on a worker")]
    page.set_content(gc.Profile(replace(simulation.recording(seconds=60), events=events), []).to_html())
    fault, resumed = (page.locator(".lead .mark").nth(n) for n in range(2))
    fill = "mark => getComputedStyle(mark).fill"
    assert fault.evaluate(fill) == "rgb(194, 42, 29)" != resumed.evaluate(fill)


def test_a_lost_gpu_is_one_note_and_its_tooltip_says_each_thing_once(page):
    page.set_content(simulation.profile("lost-gpu").to_html())
    mark = page.locator(".lead .mark").first.bounding_box()
    page.mouse.move(mark["x"], mark["y"] + 50)
    assert page.locator(".tip .event").all_inner_texts() == ["GPU 3: Xid 79", "GPU 3: the GPU has fallen off the bus"]
    assert page.locator(".note", has_text="off the bus").count() == 1


@pytest.mark.parametrize("scenario", ["unused-gpu", "input-bound", "healthy"])
def test_the_first_minute_is_too_early_to_judge_and_gives_no_advice(page, scenario):
    for changes in ({"seconds": 1}, {"seconds": 55}, {"seconds": 30, **trained(0.001)}):
        early = live(scenario, **changes)
        page.goto("about:blank")
        page.set_content(render_page(card_of(early)))
        assert "Too early to judge" in page.locator(".answer.unknown h2").inner_text()
        assert not re.search("No problems|Next time|->", page.locator("main").text_content() + str(early))
        assert page.locator(".action").count() == 0


def test_a_fault_is_said_at_once_and_a_short_run_that_ended_is_judged():
    assert report_of(live("lost-gpu", 20)).headline == "GPU 3 was lost."
    assert report_of(live("unused-gpu", 70)).headline.startswith("GPU 3 was not used")
    ended = report_of(simulation.profile("unused-gpu", 30, context=STEP))
    assert (ended.headline.startswith("GPU 3 was not used"), bool(ended.next_time)) == (True, True)
