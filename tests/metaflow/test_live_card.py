import pytest

from tests.support.driver import H100
from tests.support.flows import Flow, one_step
from tests.support.waiting import wait_for


@pytest.mark.browser
def test_the_card_changes_in_chromium_while_the_step_runs(driver, tmp_path, page):
    driver.gpus(2, H100, used_mib=10_240)
    flow = Flow(tmp_path, one_step("@gpu_profile", "while not Path('done').exists(): time.sleep(0.1)"))
    with flow.started() as run:
        wait_for(lambda: list(tmp_path.glob(".metaflow/mf.cards/**/*.data.json")))
        with flow.card_server() as url:
            page.goto(url)
            card = page.frame_locator("#card-frame")
            card.get_by_text("10.0 of 79.6 GiB").wait_for()
            assert card.locator(".state").inner_text() == "live"
            line = card.locator(".lead .line").first
            points = line.get_attribute("d").count("L")
            page.frames[1].evaluate("window.sameDocument = true")

            driver.set(1, used_mib=80_896)
            card.get_by_role("heading", name="GPU 1 nearly ran out of memory").wait_for()
            assert line.get_attribute("d").count("L") > points
            assert page.frames[1].evaluate("window.sameDocument")

            (tmp_path / "done").touch()
            card.locator(".state.finished").wait_for()
        assert run.wait() == 0
    assert page.errors == []
