import json

import pytest
import torch

import gpucal_flow as gc
from gpucal_flow.model.recording import Context
from tests.support import simulation
from tests.support.scripted_gpu.device import FakeTime, ScriptedGpu
from tests.support.scripted_gpu.loop import on_its_clock

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def saved(tmp_path):
    for name, scenario, seconds in (("good", "healthy", 120), ("starved", "input-bound", 200), ("brief", "idle", 3)):
        profile = simulation.profile(scenario, seconds, context=Context(image=f"{name}{MARKUP}"))
        (tmp_path / f"{name}.json").write_text(json.dumps(profile.to_dict()))


def train(path, load_s):
    """Real torch on the CPU, on a clock that only the loader moves."""
    clock = FakeTime()

    def collate(samples):
        clock.sleep(load_s)
        return torch.stack(samples)

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with on_its_clock(ScriptedGpu(clock)), gc.profile() as watch:
        for batch in torch.utils.data.DataLoader(list(torch.randn(480, 4)), batch_size=8, collate_fn=collate):
            model(batch).square().mean().backward()
            optimizer.step()
    path.write_text(json.dumps(watch.result.to_dict()))


def test_real_training_with_a_planted_regression_gets_it_first_and_its_twin_gets_none(no_driver, tmp_path):
    for name, load_s in (("baseline", 0.06), ("twin", 0.061), ("slower", 0.12)):
        train(tmp_path / f"{name}.json", load_s)
    top = gc.compare(tmp_path / "baseline.json", tmp_path / "slower.json").findings[0]
    assert (top.id, top.status) == ("step-time-regression", "warn")
    assert "Most of it is waiting for data" in top.message
    twins = gc.compare(tmp_path / "baseline.json", tmp_path / "twin.json")
    assert (twins.status, twins.regressions) == ("pass", [])


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        ("good.json", 0, "[pass] No regression in peak memory or utilisation"),
        ("starved.json", 1, "[warn] Utilisation fell"),
        ("brief.json", 3, "[unknown] Nothing could be compared"),
    ],
)
def test_fail_on_regression_gives_ci_an_exit_code(gpucal, saved, new, code, words):
    done = gpucal("compare", "good.json", new, "--fail-on-regression")
    assert (done.returncode, words in done.stdout, "Simulated data" in done.stdout) == (code, True, True)


def test_json_is_the_comparison_and_a_regression_alone_does_not_fail(gpucal, saved):
    done = gpucal("compare", "good.json", "starved.json", "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["format"], document["status"]) == (0, "gpucal.comparison", "warn")
    assert (document["baseline"]["name"], document["simulated"]) == ("good.json", True)
    assert {measure["key"]: measure["verdict"] for measure in document["measures"]} == {
        "step_time_s": "unknown",
        "samples_per_s": "unknown",
        "peak_memory_mib": "improved",
        "utilization_pct": "regressed",
    }
    assert document["changes"] == [{"key": "image", "before": f"good{MARKUP}", "after": f"starved{MARKUP}"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["good.json", "missing.json"], "missing.json: cannot read it"),
        (["good.json", "starved.json", "--html", "starved.json"], "would be overwritten"),
    ],
)
def test_compare_refuses_in_one_line(gpucal, saved, arguments, message):
    done = gpucal("compare", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert message in done.stderr


@pytest.mark.browser
def test_the_page_overlays_both_runs_and_keeps_text_as_text(gpucal, saved, page, tmp_path):
    gpucal("compare", "good.json", "starved.json", "--html", "c.html")
    page.goto((tmp_path / "c.html").as_uri())
    assert page.locator("h2").inner_text().endswith("points.")
    assert page.locator(".legend button").all_inner_texts() == ["Baseline: good.json", "New: starved.json"]
    assert page.locator("svg[aria-label='Memory over time'] path.line").count() == 2
    assert (MARKUP in page.locator("main").inner_text(), page.locator("img").count(), page.errors) == (True, 0, [])
