from pathlib import Path

from tests.support.driver import H100
from tests.support.flows import Flow

EXAMPLE = Path(__file__).parents[2] / "examples" / "sizing_flow.py"


def test_the_example_goes_from_an_estimate_through_a_trial_to_a_pick(driver, tmp_path):
    driver.gpus(1, H100, used_mib=1200)
    flow = Flow(tmp_path, "")
    (tmp_path / "flow.py").write_text(EXAMPLE.read_text().replace("SizingFlow", "F"))

    printed = flow.run("run", "--batch", "1", "--steps", "12")

    estimate, choice, card = flow.ask("[run.data.estimate, run.data.choice, get_cards(run['trial'].task)[0].get()]")
    # On a loaded machine even this trial can be long enough to count.
    sizes = {"formula": round(estimate["required_gib"], 2), "measured": 1.29}
    assert choice["required_gib"] == sizes[choice["evidence"]]
    assert choice["candidates"][0]["gpu"] == "T4"
    assert choice["candidates"][0]["run_s"]["high"] > 0
    assert choice["verdict"] in printed
    assert "@resources(gpu=1, cpu=" in card
