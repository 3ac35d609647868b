"""The page, in Chromium."""

from dataclasses import replace

import pytest

from gpucal_flow.model.recording import Context, Driver, Event
from gpucal_flow.model.training import Region, Training
from gpucal_flow.result import card_of, judge
from tests.support import simulation

pytestmark = pytest.mark.browser
MARKUP = "</script><img src=x onerror=window.ran=1><!--<script>"


@pytest.fixture
def show(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(profile):
        (tmp_path / "report.html").write_text(profile.to_html(), encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_page
    assert page.errors == []
    assert all(url.endswith("report.html") for url in requests)


def test_the_first_screen_holds_the_answer_and_both_lead_charts(show):
    recording = simulation.recording("unused-gpu", events=[Event(9, "xid", "Xid 31", "GPU-simulated-0", 31)])
    page = show(judge(replace(recording, context=Context("metaflow", "F/1/train/2", 0, requested_gpus=8))))
    assert page.locator("h2").inner_text().endswith("Only 4 of 8 GPUs.")
    assert page.locator(".note").count() == 3
    assert page.locator(".tiles dt").all_inner_texts() == ["Busy", "Peak memory", "Energy", "Idle", "Cost", "Health"]
    boxes = [figure.bounding_box() for figure in page.locator(".lead figure").all()]
    assert len(boxes) == 2
    assert all(box["y"] + box["height"] <= 800 for box in boxes)


def test_a_gap_is_drawn_as_a_gap(show):
    def edit(reading):
        if 40 < reading.t_s < 80:
            reading.values.clear()

    page = show(simulation.profile(edit=edit))
    assert page.locator(".lead .line").first.get_attribute("d").count("M") == 2
    page.locator(".lead .plot").first.hover()
    assert page.locator(".tip").inner_text().count("no reading") == 4


def test_the_cursor_and_the_zoom_are_shared_and_outlast_an_update(show):
    page = show(simulation.profile("lost-gpu"))
    box = page.locator(".lead .plot").first.bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 100)
    assert {cursor.get_attribute("width") for cursor in page.locator(".cursor").all()} == {"1"}

    def ticks():
        return [plot.locator(".tick").first.text_content() for plot in page.locator(".plot").all()]

    assert set(ticks()) == {"0s"}
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 100)
    page.mouse.up()
    assert "0s" not in ticks()

    page.get_by_text("Drivers and devices").click()
    page.get_by_role("button", name="GPU 1").click()
    scrolled = page.evaluate("scrollY")
    page.evaluate("profile => metaflow_card_update(profile)", card_of(simulation.profile("lost-gpu", seconds=200)))
    assert "ran 3 min" in page.locator(".facts").inner_text()
    assert "0s" not in ticks()
    assert (page.locator("details[open]").count(), page.locator(".lead .line").count()) == (1, 6)
    assert page.evaluate("scrollY") == scrolled
    page.get_by_role("button", name="Reset zoom").click()
    assert set(ticks()) == {"0s"}


def test_an_event_is_marked_and_named_under_the_cursor(show):
    page = show(simulation.profile("lost-gpu"))
    mark = page.locator(".lead .mark").first.bounding_box()
    page.mouse.move(mark["x"], mark["y"] + 50)
    assert "GPU 3: Xid 79" in page.locator(".tip").inner_text()


def test_names_stay_text(show):
    recording = simulation.recording(seconds=20, context=Context("metaflow", MARKUP), error=MARKUP)
    devices = [replace(recording.devices[0], name=MARKUP, uuid=MARKUP, gaps={MARKUP: MARKUP})]
    page = show(judge(replace(recording, devices=devices, events=[Event(1, "device-lost", MARKUP, MARKUP)])))
    assert page.locator("h1").inner_text() == MARKUP
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_it_fits_400_px_and_follows_dark_mode(show, page):
    page.set_viewport_size({"width": 400, "height": 800})
    page.emulate_media(color_scheme="dark")
    show(simulation.profile("healthy-node", context=Context(task="VeryLongFlowName/1798180437242590/train_model/2")))
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 22, 29)"


def test_without_a_gpu_it_says_why_and_shows_the_host(show):
    page = show(simulation.profile(devices=[], topology=[], driver=Driver("absent", detail="no library")))
    assert "no library" in page.locator(".note").inner_text()
    assert page.locator("figcaption b").all_inner_texts() == ["Host CPU", "Host memory"]


def test_a_live_card_that_has_gone_quiet_says_so(show, page):
    profile = simulation.profile(state="running")
    page.clock.install(time="2026-12-01T09:02:10Z")
    assert show(profile).locator(".state").inner_text() == "live"
    page.clock.run_for("05:00")
    assert page.locator(".state").inner_text() == "stopped reporting"


def test_numbers_are_written_as_the_browser_would_write_them(show):
    page = show(simulation.profile())
    for digits, values in {3: [0, 0.0004, 0.125, 0.9996], 1: [1, 7.26, 99.96], 0: [100, 999.5, 1980, 1234567]}.items():
        wanted = f"values => values.map(v => v.toLocaleString('en-US', {{maximumFractionDigits: {digits}}}))"
        assert page.evaluate("values => values.map(formatNumber)", values) == page.evaluate(wanted, values)


def test_evaluation_and_checkpoints_are_shaded_apart_and_have_a_key(show):
    regions = [Region("evaluation", 2, 8, [[10, 14], [30, 34]]), Region("checkpoint", 1, 0.01, [[34, 34.01]])]
    page = show(judge(simulation.recording("healthy", training=Training(regions=regions))))
    shaded = page.locator(".lead figure").first.locator("rect.region")
    fills = shaded.evaluate_all("boxes => boxes.map((box) => getComputedStyle(box).fill)")
    swatches = page.locator(".toolbar .region")
    keys = swatches.evaluate_all("keys => keys.map((key) => getComputedStyle(key).backgroundColor)")
    assert page.locator(".toolbar .key").all_inner_texts() == ["evaluation", "checkpoint"]
    assert (fills, len(set(keys))) == ([keys[0], keys[0], keys[1]], 2)


def test_all_eight_tiles_fit_one_row(show):
    loop = Training(count=200, mean_s=0.5, p50_s=0.45, p90_s=0.6, samples_per_s=12_345)
    context = Context("metaflow", "F/1/train/2", 0, requested_gpus=4, flops_per_step=5e14)
    page = show(simulation.profile(seconds=20, context=context, training=loop))
    tops = [tile.bounding_box()["y"] for tile in page.locator(".tiles > div").all()]
    assert (len(tops), len(set(tops))) == (8, 1)
