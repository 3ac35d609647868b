"""@gpu_fleet, on real flows whose tasks each have a scripted driver of their own."""

import json

import pytest

from gpucal_flow.storage.files import parse_text
from tests.support.driver import H100, IDLE, Script
from tests.support.flows import Flow

pytestmark = pytest.mark.compat

# Before any decorator runs, a branch becomes the node of its index.
NODES = """
    from gpucal_flow import gpu_fleet
    if "--split-index" in sys.argv and "screen" in sys.argv:
        number = int(sys.argv[sys.argv.index("--split-index") + 1]) + 1
        os.environ.update(SCRIPTED_NVML=os.path.abspath(f"gpu0{number}"), GPUCAL_HOST=f"GPU0{number}.example")
"""
JOIN = "run['join'].task"


@pytest.fixture
def nodes(driver, library, tmp_path):
    Script(tmp_path / "gpu01", library).gpus(2, H100 | IDLE)
    sick = Script(tmp_path / "gpu02", library).gpus(2, H100 | IDLE).set(1, remap_failed=1)
    sick.fault("sys", "nvmlInitWithFlags", "sleep 2")  # as a real driver can: an empty step is over before then


def failures(verdict):
    return {(f["subject"], f["id"]) for f in verdict["findings"] if f["status"] == "fail"}


def test_a_foreach_names_the_sick_node_and_the_dead_third_in_an_artifact_and_a_card(nodes, tmp_path):
    source = """
    class F(FlowSpec):
        @gpu_profile  # which the dead branch inherits
        @step
        def start(self):
            self.hosts = ["gpu01", "gpu02", "gpu03"]
            self.next(self.screen, foreach="hosts")
        @catch(print_exception=False)
        @step
        def screen(self):
            if self.input == "gpu03":
                os.kill(os.getpid(), signal.SIGKILL)
            self.gpu_check = gc.check(sustained_s=0)
            self.next(self.join)
        @gpu_fleet
        @gpu_profile
        @step
        def join(self, inputs):
            self.merge_artifacts(inputs)
            assert not self.gpu_fleet["failing"], "too few nodes"
            self.next(self.end)
        @step
        def end(self): pass
    """
    flow = Flow(tmp_path, NODES + source)
    output = flow.run(succeeds=False)
    assert "Leave out 2 of 3 nodes. gpu[02-03]" in output
    assert "AssertionError: too few nodes" in output
    cards = f"{{card.id: card.get() for card in get_cards({JOIN})}}"
    verdict, cards, run_id, theirs = flow.ask(
        f"[{JOIN}['gpu_fleet'].data, {cards}, run.id,"
        " [t['gpu_check'].data.to_dict()['context']['screening_id'] for t in run['screen'] if 'gpu_check' in t]]"
    )
    assert (verdict["passing"], verdict["failing"]) == (["gpu01"], ["gpu02", "gpu03"])
    assert failures(verdict) == {("gpu02", "memory-repairs"), ("gpu03", "never-reported")}
    assert [verdict["screening_id"], *theirs] == [run_id] * 3
    assert parse_text(cards["gpu_fleet"])["report"]["exclude"] == "gpu[02-03]"
    assert parse_text(cards["gpu_profile"])["format"] == "gpucal.profile"


def test_parallel_gates_roll_up_and_the_card_is_drawn_even_if_metaflows_private_names_move(nodes, tmp_path):
    source = """
    from gpucal_flow.metaflow import internals
    if "join" in sys.argv:
        del internals.DirectCard
    class F(FlowSpec):
        @step
        def start(self):
            self.next(self.screen, num_parallel=2)
        @gpu_profile(check_options={"sustained_s": 0, "skip": ["memory-repairs"]})
        @parallel
        @step
        def screen(self):
            self.next(self.join)
        @gpu_fleet()
        @step
        def join(self, inputs):
            self.next(self.end)
        @step
        def end(self): pass
    """
    flow = Flow(tmp_path, NODES + source)
    flow.run()
    verdict, card = flow.ask(f"[run.data.gpu_fleet, get_cards({JOIN})[0].get()]")
    assert (verdict["passing"], failures(verdict)) == (["gpu01", "gpu02"], set()), json.dumps(verdict)
    assert parse_text(card)["report"]["headline"].startswith("All 2 nodes passed")


def test_a_join_that_looks_under_the_wrong_name_says_that_it_cannot_see_the_results(tmp_path):
    source = """
    from gpucal_flow import gpu_fleet
    class F(FlowSpec):
        @step
        def start(self):
            self.hosts = ["gpu01"]
            self.next(self.screen, foreach="hosts")
        @step
        def screen(self):
            self.result = {"format": "gpucal.profile"}
            self.next(self.join)
        @gpu_fleet
        @step
        def join(self, inputs):
            print([(finding["id"], finding["status"]) for finding in self.gpu_fleet["findings"]])
            self.next(self.end)
        @step
        def end(self): pass
    """
    output = Flow(tmp_path, source).run()
    assert "The join cannot see its nodes' results" in output
    assert "[('result-not-visible', 'unknown')]" in output
    assert "Never reported" not in output


@pytest.mark.parametrize(
    ("decorators", "message"),
    [
        ("@gpu_fleet @step", "goes on a join"),
        ("@step @gpu_fleet", "must be above a join's @step"),
        ("@gpu_fleet(artefact='x') @step", "did you mean artifact?"),
    ],
)
def test_misuse_fails_before_the_run(tmp_path, decorators, message):
    lines = ["from gpucal_flow import gpu_fleet", "class F(FlowSpec):", *(f"    {one}" for one in decorators.split())]
    lines += ["    def start(self): self.next(self.end)", "    @step", "    def end(self): pass"]
    assert message in Flow(tmp_path, "\n".join(lines)).run("check", succeeds=False)
