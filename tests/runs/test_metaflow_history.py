"""One real flow, run and then resumed, in Metaflow's local store."""

import json
from pathlib import Path

import pytest

from tests.support.flows import Flow

SOURCE = """
class F(FlowSpec):
    @step
    def start(self):
        self.shards = ["raises", "killed"]
        self.next(self.train, foreach="shards")

    @gpu_profile(interval=0.2)
    @retry(times=1, minutes_between_retries=0)
    @resources(gpu=4)
    @step
    def train(self):
        wait_for_card()
        if current.retry_count == 0 and self.input == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        assert current.retry_count
        self.next(self.inherits)

    @step
    def inherits(self):
        self.next(self.join)

    @step
    def join(self, inputs):
        assert current.origin_run_id
        self.next(self.end)

    @step
    def end(self): pass
"""
QUESTIONS = """
def tried(ask):
    try:
        return ask().to_dict()
    except gc.GpucalError as error:
        return str(error)

namespace("user:colleague")
names = ["F", "F/train", "F/latest", "F/latest/train", f"F/{run.id}", "F/inherits", "F/nope", "Nope"]
answers = {name: tried(lambda: gc.history(name)) for name in names}
answers |= {"all": tried(gc.history), "future": tried(lambda: gc.history(since="2999-01-01")), "resumed": run.id}
answers |= {f"pick {name}": tried(lambda: gc.pick(name)) for name in ("F/latest", "F/train", "F")}
from gpucal_flow.runs.flow_run import load_run
answers["report"] = load_run("F/latest", lambda profile: profile).to_dict()
"""


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    flow = Flow(tmp_path_factory.mktemp("history"), SOURCE)
    flow.environment["GPUCAL_SIMULATE"] = "input-bound"
    flow.run(succeeds=False)
    flow.run("resume")
    return flow


def ask(flow):
    return flow.ask(f"(exec({QUESTIONS!r}, globals()), answers)[1]")


@pytest.fixture(scope="module")
def answers(flow):
    return ask(flow)


def test_each_attempt_counts_once_whoever_inherited_or_cloned_its_profile(answers):
    (step,) = answers["all"]["steps"]
    assert (step["name"], step["runs"], step["tasks"], step["attempts"], step["failed_attempts"]) == (
        "F/train",
        1,
        2,
        4,
        2,
    )
    assert answers["all"] == answers["F"] == answers["F/train"]
    assert [(user["name"], user["attempts"]) for user in answers["all"]["users"]] == [("tester", 4)]
    assert (answers["all"]["skipped"], answers["future"]["steps"], answers["F/inherits"]["steps"]) == (0, [], [])


def test_latest_names_the_latest_run_in_a_history_a_report_and_a_pick(answers):
    assert answers["F/latest"] == answers["F/latest/train"] == answers[f"F/{answers['resumed']}"]
    assert answers["report"]["run"] == f"F/{answers['resumed']}"
    assert answers["F/latest"]["held_gpu_s"] == pytest.approx(answers["report"]["held_gpu_s"])
    assert {answers[f"pick {name}"]["evidence"] for name in ("F/latest", "F/train", "F")} == {"measured"}


def test_what_is_not_there_is_refused_by_name(answers):
    assert answers["F/nope"] == "F/nope: this flow has no such run or step"
    assert answers["Nope"] == "Nope: there is no such file or folder, and Metaflow knows no such flow"


def test_tasks_without_totals_in_their_metadata_are_read_from_their_artifacts(flow, answers):
    briefs = list(Path(flow.folder, ".metaflow").rglob("sysmeta_gpucal-profile-*"))
    assert all(len(json.loads(path.read_text())["value"]) < 8000 for path in briefs)
    assert len(briefs) == 3
    for path in briefs:
        path.unlink()
    assert ask(flow)["all"] == answers["all"]
