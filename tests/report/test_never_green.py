"""Work that failed, was killed or cannot be judged never looks like a pass, at any level."""

import json
import re
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpucal_flow as gc
from gpucal_flow.cli import gpucal
from gpucal_flow.diagnosis import rules as diagnosis
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Context
from gpucal_flow.report.page import render_page
from gpucal_flow.report.text import summary_lines
from gpucal_flow.result import card_of, judge, report_of
from gpucal_flow.runs.flow_run import FlowRun
from tests.support import cards, simulation

HEALTHY = simulation.recording(context=Context("metaflow", requested_gpus=4))
SHORT_AND_IDLE = simulation.recording("idle", 3, context=Context("metaflow", requested_gpus=1))
FINISHED = judge(HEALTHY)
FAILED = judge(replace(HEALTHY, state="failed", error="KeyError: 'label'"))


def last_snapshot():
    """A killed task's card, long after."""
    return {**card_of(judge(replace(HEALTHY, state="running"))), "started_at": "2020-01-01T00:00:00Z"}


def stored_as_a_pass():
    """The first release stored a failure of the work's own as `info`, and the profile as a pass."""
    card = card_of(FAILED)
    card["findings"][0]["status"] = card["report"]["status"] = "info"
    card["report"]["tiles"] = card_of(FINISHED)["report"]["tiles"]
    return {**card, "status": "pass"}


ENDINGS = {"failed": lambda: card_of(FAILED), "killed": last_snapshot, "stored as a pass": stored_as_a_pass}
each_ending = pytest.mark.parametrize("ending", ENDINGS)


def run_of(*profiles):
    run = FlowRun("F/1")
    for number, profile in enumerate(profiles):
        run.add(f"F/1/step{number}/{number}", None, profile)
    return run


@each_ending
def test_its_profile_and_report_fail(ending):
    profile = gc.load(ENDINGS[ending]())
    report = report_of(profile)
    assert (profile.status, profile.to_dict()["status"], report.status, report.notes[0].status) == ("fail",) * 4
    assert "pass" not in {*(tile.status for tile in report.tiles), *(status for status, _ in summary_lines(report))}
    assert "pass" not in str(profile)


def test_the_health_tile_agrees_with_an_error_that_blames_the_hardware():
    profile = judge(replace(HEALTHY, state="failed", error="RuntimeError: CUDA error: uncorrectable ECC error"))
    assert [tile.status for tile in report_of(profile).tiles if tile.label == "Health"] == ["fail"]
    assert "It ended with RuntimeError: CUDA error" in str(profile)


@pytest.mark.browser
def test_its_card_has_nothing_green_even_if_it_was_drawn_before_the_end(page):
    for ending, card in {**ENDINGS, "finished": lambda: card_of(FINISHED)}.items():
        page.goto("about:blank")
        page.set_content(render_page(card()))
        is_green = page.locator(".pass, .state.running").count() > 0
        is_red = page.locator(".answer.fail").count() > 0
        assert (is_green, is_red, page.errors) == (ending == "finished", ending != "finished", [])
        assert ("No problems" in page.locator("h2").inner_text()) == (ending == "finished")


@pytest.mark.browser
@pytest.mark.parametrize("state", ["interrupted", "failed"])
def test_the_one_fix_on_a_last_snapshot_is_for_its_ending(page, state):
    page.set_content(render_page(card_of(simulation.profile("input-bound", state="running"))))
    page.evaluate("state => showProfile(page.profile, state)", state)
    (action,) = page.locator(".action:visible").all_inner_texts()
    assert ("log" in action, "`" in action, page.locator(".verdict .action").count()) == (True, False, 1)
    assert page.locator("details.note .action").count() > 0


def test_health_is_no_pass_without_a_nodes_profile_and_a_fault_is_not_among_the_checks_that_passed():
    partial = report_of(cards.job(3, gpus=1, lost=[1], seconds=20)).tiles[-1]
    sick = report_of(simulation.profile("lost-gpu", 20)).tiles[-1]
    assert (partial.label, partial.status, sick.status, "other checks" in sick.note) == ("Health", None, "fail", True)


@pytest.mark.browser
def test_airflows_tab_takes_its_word_for_how_a_task_ended(page):
    page.set_content(render_page(card_of(FINISHED)))
    static = Path(gc.__file__).with_name("airflow") / "static"
    page.add_script_tag(path=static / "api.js")
    # The rest of tab.js would poll Airflow.
    page.add_script_tag(content=re.search(r"^function stateFor.*?^}", (static / "tab.js").read_text(), re.M | re.S)[0])
    for state, status in (("success", "pass"), ("failed", "fail"), ("up_for_retry", "fail")):
        page.evaluate("state => showProfile(page.profile, stateFor(page.profile, state))", state)
        assert (page.locator(f".answer.{status}").count(), page.errors) == (1, [])


@each_ending
def test_its_step_and_its_run_fail_and_the_headline_names_it(ending):
    run = run_of(FINISHED, gc.load(ENDINGS[ending]()))
    document, view = run.to_dict(), run.view()
    assert (document["status"], view.status, view.notes[0].status) == ("fail",) * 3
    assert {(s["step"], s["status"], s["failed_attempts"]) for s in document["steps"]} == {
        ("step0", "pass", 0),
        ("step1", "fail", 1),
    }
    (task,) = [task for task in document["tasks"] if task["status"] == "fail"]
    assert task["finding"]["id"] == "failure-cause"
    assert view.headline.startswith("step1/1 was killed." if ending == "killed" else "step1/1 failed.")
    assert ("KeyError: 'label'" in view.notes[0].message) == (ending != "killed")
    assert ("fail", f"[fail] {view.headline}") in summary_lines(view)


def test_a_run_fails_with_a_task_that_has_no_profile_and_counts_a_profiled_one_once():
    run = run_of(FINISHED, FAILED)
    run.add_failures(["F/1/step0/7", "F/1/step1/1", "F/1/end/9"])
    document = run.to_dict()
    assert document["failed_outside_profiles"] == ["F/1/step0/7", "F/1/end/9"]
    assert [(step["status"], step["failed_attempts"]) for step in document["steps"]] == [("fail", 1)] * 2
    assert run.view().headline.startswith("3 attempts failed or were killed")


def test_what_may_have_been_killed_moments_ago_is_no_pass():
    live = judge(replace(HEALTHY, state="running", started_at=datetime.now(timezone.utc)))
    assert (run_of(FINISHED, live).to_dict()["status"], gc.compare(FINISHED, live).status) == ("unknown", "unknown")


@each_ending
def test_a_comparison_fails_with_the_new_run_and_is_unknown_against_such_a_baseline(ending, tmp_path):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    good.write_text(json.dumps(FINISHED.to_dict()))
    bad.write_text(json.dumps(ENDINGS[ending]()))
    assert gc.compare(good, bad).regressions[0].id == "run-failed"
    for runs, code, status in (((good, bad), 1, "fail"), ((bad, bad), 1, "fail"), ((bad, good), 3, "unknown")):
        arguments = ["compare", *map(str, runs), "--fail-on-regression"]
        done = CliRunner().invoke(gpucal, arguments, standalone_mode=False)
        assert (done.return_value, f"[{status}]" in done.output, "[pass]" in done.output) == (code, True, False)


def test_a_run_too_short_to_judge_says_so_on_its_card_and_in_its_runs_report():
    profile = judge(SHORT_AND_IDLE)
    assert "too-short" in {finding.id for finding in profile.findings}
    assert "[unknown] Too short to diagnose" in str(profile)
    run = run_of(profile, profile)
    assert (run.to_dict()["status"], run.to_dict()["tasks"][0]["too_short"]) == ("unknown", True)
    assert ("too short to diagnose" in run.view().headline, "100%" in run.view().headline) == (True, False)
    assert run_of(profile, FINISHED).to_dict()["status"] == "pass"


@pytest.mark.parametrize("state", ["running", "finished"])
def test_an_idle_gpu_is_never_headlined_as_no_problem(state):
    report = report_of(simulation.profile("idle", 90, state=state))
    assert report.status != "pass"
    assert ("idle" in report.headline, "No problems" in report.headline) == (True, False)


def test_no_rule_can_lose_more_gpu_time_than_was_held(monkeypatch):
    def overstated(recording):
        yield Finding("input-bound", "warn", "The GPUs waited", topic="usage", lost_gpu_s=1e6)

    monkeypatch.setattr(diagnosis, "RULES", (overstated,))
    profile = judge(replace(HEALTHY, context=replace(HEALTHY.context, price_per_hour=360)))
    assert profile.findings[0].lost_gpu_s == 4 * 120
    assert report_of(profile).headline.endswith("about $12 of this step's $12.")
