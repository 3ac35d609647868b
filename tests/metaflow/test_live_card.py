import pytest

from tests.support.driver import H100
from tests.support.flows import Flow, one_step
from tests.support.waiting import wait_for

# What the reader has done to the card.
PLACE = """({
  ticks: [...document.querySelectorAll('.lead .tick')].map((one) => one.textContent),
  lines: document.querySelectorAll('.lead .line').length,
  open: [...document.querySelectorAll('details[open]')].map((one) => one.dataset.key),
  focus: document.activeElement.dataset.key,
  tooltip: document.querySelector('.tip b').textContent,
})"""


@pytest.mark.browser
def test_the_card_changes_while_the_step_runs_and_keeps_its_readers_place(driver, tmp_path, page):
    driver.gpus(2, H100, used_mib=10_240)
    flow = Flow(tmp_path, one_step("@gpu_profile", "while not Path('done').exists(): time.sleep(0.1)"))
    with flow.started() as run:
        wait_for(lambda: list(tmp_path.glob(".metaflow/mf.cards/**/*.data.json")))
        with flow.card_server() as url:
            page.goto(url)
            card = page.frame_locator("#card-frame")
            card.get_by_text("10.0 of 79.6 GiB").wait_for()
            assert card.locator(".state").inner_text() == "live"
            chart = card.locator(".plot").first
            wait_for(lambda: float(chart.get_attribute("aria-valuemax")) > 2)
            end_s = float(chart.get_attribute("aria-valuemax"))
            page.frames[1].evaluate("window.sameDocument = true")

            card.get_by_role("button", name="GPU 1").click()
            card.get_by_text("Drivers and devices").click()
            chart.press("+")
            place = page.frames[1].evaluate(PLACE)

            driver.set(1, used_mib=80_896)
            card.get_by_role("heading", name="GPU 1 nearly ran out of memory").wait_for()
            assert float(chart.get_attribute("aria-valuemax")) > end_s
            assert page.frames[1].evaluate("window.sameDocument")
            assert page.frames[1].evaluate(PLACE) == place

            (tmp_path / "done").touch()
            card.locator(".state.finished").wait_for()
            assert not page.frames[1].evaluate("window.sameDocument")  # Metaflow loaded it anew
            assert page.frames[1].evaluate(PLACE) == place
            assert (place["lines"], place["open"], place["focus"]) == (2, ["Drivers and devices"], "Utilisation")
        assert run.wait() == 0
    assert page.errors == []
