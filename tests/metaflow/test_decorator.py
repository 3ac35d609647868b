"""@gpu_profile in real flows: what it stores, and what it leaves alone."""

import re

import pytest

import gpucal_flow as gc
from gpucal_flow.result import recording_of
from gpucal_flow.sizing.prices.cost import held_devices
from tests.support.driver import H100, uuid_of
from tests.support.flows import Flow, one_step

pytestmark = pytest.mark.compat
TASK = "run['start'].task"


def test_a_step_gets_a_card_a_summary_and_the_outerbounds_artifacts(driver, tmp_path):
    driver.gpus(2, H100)
    flow = Flow(tmp_path, one_step("@gpu_profile @resources(gpu=2)", "wait_for_card(2)"))
    output = flow.run()
    assert "Busy: 80% | Peak memory: 50.8 of 79.6 GiB" in output
    assert output.count("gpucal:") <= 5

    count, data, cards, loaded, from_dict, inherited = flow.ask(
        f"""[{TASK}.data.gpu_profile_num_gpus, {TASK}.data.gpu_profile_data,
        [(card.id, card.get_data()["reload_token"], card.get_data()["data"]["state"]) for card in get_cards({TASK})],
        gc.load({TASK}.pathspec).to_dict(), gc.load({TASK}.data.gpu_profile_data).to_dict(),
        "gpu_profile_data" in run["end"].task]"""
    )
    assert count == 2
    assert cards == [["gpu_profile", "final", "finished"]]
    assert data["gpucal"] == loaded == from_dict
    assert [device["uuid"] for device in loaded["devices"]] == [uuid_of(0), uuid_of(1)]
    assert (loaded["status"], loaded["context"]["requested_gpus"]) == ("pass", 2)
    assert (data["error"], data["cuda_version"], data["driver_version"]) == (None, "13.0", "580.105.08")
    assert data["devices"][0] == {"name": H100["name"], "device_id": "00000000:10:00.0", "memory": "81559 MiB"}
    assert data["interconnect"]["data"] == {"index": ["GPU0", "GPU1"], "GPU0": ["X", "NV18"], "GPU1": ["NV18", "X"]}
    columns = data["profile"]["00000000:11:00.0"]
    assert len({len(column) for column in columns.values()}) == 1
    assert re.fullmatch(r"\d{4}/\d\d/\d\d \d\d:\d\d:\d\d", columns["timestamp"][0])
    assert [columns[key][0] for key in ("gpu_utilization", "memory_used", "memory_total")] == ["80", "52000", "81559"]

    assert inherited
    with pytest.raises(AssertionError, match="no GPU profile of its own"):
        flow.ask("gc.load(run['end'].task).status")
    assert flow.ask("gc.load(run.pathspec).to_dict()") == loaded


def test_the_card_is_written_directly_and_starts_no_process(driver, tmp_path):
    """Pins the private names behind DirectCard: every interpreter that imports the flow is counted."""
    before = """
        print(*sys.argv, file=open('launches', 'a'))
        from metaflow.plugins.cards.card_datastore import CardDatastore
        CardDatastore.save_data = lambda *args, save=CardDatastore.save_data, **kwargs: (
            print("serialised twice", file=open('launches', 'a')), save(*args, **kwargs)
        )
    """
    flow = Flow(tmp_path, one_step("@gpu_profile", "wait_for_card()", before))
    flow.run()
    assert "card create" not in (tmp_path / "launches").read_text()
    assert "serialised twice" not in (tmp_path / "launches").read_text()


def test_when_the_private_card_api_has_moved_the_public_refresh_is_used(driver, tmp_path):
    before = """
        print(*sys.argv, file=open('launches', 'a'))
        if "step" in sys.argv:
            from metaflow.plugins.cards.card_datastore import CardDatastore
            CardDatastore.save_data = lambda self, renamed: None
    """
    flow = Flow(tmp_path, one_step("@gpu_profile", "wait_for_card()", before))
    flow.run()
    assert "card create" in (tmp_path / "launches").read_text()
    page, data = flow.ask(f"[get_cards({TASK})[0].get(), get_cards({TASK})[0].get_data()['data']]")
    assert data["state"] == "finished"
    assert '"state":"finished"' in page
    assert uuid_of(0) in page


def test_arguments_rename_or_drop_the_artifacts_and_load_still_finds_the_profile(driver, tmp_path):
    source = """
        class F(FlowSpec):
            @gpu_profile(artifact_prefix="mine_", interval=0.1, max_memory_mb=50, samples_path="s.csv")
            @step
            def start(self):
                wait_for_card()
                self.next(self.end)
            @gpu_profile(include_artifacts=False, samples_path="s.csv")
            @step
            def end(self): wait_for_card()
    """
    flow = Flow(tmp_path, source)
    flow.run()
    names, first, last = flow.ask(
        f"[[a.id for a in run['end'].task], gc.load({TASK}).to_dict(), gc.load(run['end'].task).to_dict()]"
    )
    assert sorted(set(names) - {"name"}) == ["mine_data", "mine_num_gpus"]
    assert first["interval_s"] == 0.1
    assert "memory_clock_mhz" in first["devices"][0]["series"]  # only the artifact has this
    assert "/end/" in last["context"]["task"]
    assert len({first["context"]["samples_path"], last["context"]["samples_path"]}) == 2
    assert all(uuid_of(0) in path.read_text() for path in tmp_path.glob("s*.csv"))


def test_with_attaches_it_from_the_command_line_once(driver, tmp_path):
    flow = Flow(tmp_path, one_step("@gpu_profile(interval=0.2)", "pass"))
    flow.run("run", "--with", "gpu_profile:interval=2,include_artifacts=False")
    found = flow.ask("{s.id: [len(get_cards(s.task)), gc.load(s.task).to_dict()['interval_s']] for s in run}")
    assert found == {"start": [1, 0.2], "end": [1, 2]}


@pytest.mark.parametrize("decorator", ["@gpu_profile_all", "@gpu_profile_all(interval=0.5)"])
def test_gpu_profile_all_covers_the_steps_that_ask_for_a_gpu(driver, tmp_path, decorator):
    source = f"""
        {decorator}
        class F(FlowSpec):
            config = Config("config", default_value={{"gpus": 3, "interval": 0.25}})
            @resources(gpu=0)
            @step
            def start(self): self.next(self.big)
            @resources(gpu=config.gpus)
            @step
            def big(self):
                wait_for_card()
                self.next(self.end)
            @gpu_profile(interval=config.interval)
            @resources(gpu="1.0")
            @step
            def end(self): pass
    """
    flow = Flow(tmp_path, source)
    flow.run()
    assert not list(tmp_path.glob(".metaflow/mf.cards/**/start"))
    cards = flow.ask("{name: [c.get_data()['data'] for c in get_cards(run[name].task)] for name in ('big', 'end')}")
    found = {name: [(p["context"]["requested_gpus"], p["interval_s"]) for p in one] for name, one in cards.items()}
    assert found == {"big": [(3, 0.5 if "0.5" in decorator else 1)], "end": [(1, 0.25)]}
    assert cards["big"][0]["findings"][0]["id"] == "gpu-count"


def test_foreach_and_merge_artifacts_work_as_they_do_without_us(driver, tmp_path):
    source = """
        class F(FlowSpec):
            @step
            def start(self):
                self.items, self.shared = [1, 2], "kept"
                self.next(self.work, foreach="items")
            @gpu_profile
            @step
            def work(self): self.next(self.join)
            @step
            def join(self, inputs):
                self.merge_artifacts(inputs)
                self.next(self.split)
            @step
            def split(self): self.next(self.left, self.right)
            @gpu_profile
            @step
            def left(self):
                assert self.shared == "kept" and not hasattr(self, "gpu_profile_data")
                self.next(self.meet)
            @step
            def right(self): self.next(self.meet)
            @step
            def meet(self, inputs):
                self.merge_artifacts(inputs)
                self.next(self.end)
            @step
            def end(self):
                assert "/left/" in self.gpu_profile_data["gpucal"]["context"]["task"]
    """
    flow = Flow(tmp_path, source)
    flow.run()
    pairs = flow.ask("[(task.pathspec, gc.load(task).to_dict()['context']['task']) for task in run['work']]")
    assert len(pairs) == 2
    assert all(pathspec == maker for pathspec, maker in pairs)
    with pytest.raises(AssertionError, match="3 profiled tasks; name one"):
        flow.ask("gc.load(run).status")


@pytest.mark.parametrize("overlap", ["", pytest.param("until the first has read both", marks=pytest.mark.slow)])
def test_each_parallel_node_and_a_profiled_join_have_their_own_profile(driver, tmp_path, overlap):
    """Run locally, the second node is a child of the first. Each uses one GPU, and only the second has steps."""
    driver.gpus(2).set(0, processes="NODE0:900").set(1, processes="NODE1:900")
    source = """
        class F(FlowSpec):
            @step
            def start(self): self.next(self.work, num_parallel=2)
            @gpu_profile
            @resources(gpu=1)
            @parallel
            @step
            def work(self):
                script = Path(os.environ["SCRIPTED_NVML"])
                if current.parallel.node_index:
                    for _ in range(3):
                        gc.step()
                    text = script.read_text().replace("NODE0", str(os.getppid())).replace("NODE1", str(os.getpid()))
                    script.with_suffix(".new").write_text(text)
                    script.with_suffix(".new").replace(script)
                    first = Task(current.pathspec.removesuffix("_node_1"))
                    while os.environ["OVERLAP"] and not any(
                        "task_memory_mib" in gpu.summary for gpu in gc.load(first).devices
                    ):
                        time.sleep(0.2)
                self.next(self.join)
            @gpu_profile
            @step
            def join(self, inputs):
                self.merge_artifacts(inputs)
                self.next(self.end)
            @step
            def end(self): pass
    """
    flow = Flow(tmp_path, source)
    flow.environment["OVERLAP"] = overlap
    flow.run()
    found = flow.ask("{t.pathspec: t.data.gpu_profile_data['gpucal'] for t in [*run['work'], *run['join']]}")
    assert len(found) == 3
    assert all(pathspec == profile["context"]["task"] for pathspec, profile in found.items())
    first, second = (recording_of(gc.load(found[task])) for task in sorted(found) if "/work/" in task)
    assert [[gpu.index for gpu in held_devices(node)] for node in (first, second)] == [[0], [1]]
    assert (first.training, second.training.count, first.context.task_count) == (None, 3, 2)


def test_a_resumed_run_keeps_the_profile_of_the_step_that_it_cloned(driver, tmp_path):
    source = one_step("@gpu_profile", "pass").replace("def end(self): pass", "def end(self): Path('fixed').stat()")
    flow = Flow(tmp_path, source)
    flow.run(succeeds=False)
    original = flow.ask(f"gc.load({TASK}).to_dict()")
    flow.run("resume", succeeds=False)
    (tmp_path / "fixed").touch()
    flow.run("resume")
    assert flow.ask(f"gc.load({TASK}).to_dict()") == original


def test_the_users_own_card_is_unchanged(driver, tmp_path):
    body = """
        from metaflow.cards import Markdown
        current.card.append(Markdown("the user's own words"))
        assert len(current.card.components) == 1
    """
    flow = Flow(tmp_path, one_step("@card(type='blank') @gpu_profile", body))
    assert "WARNING" not in flow.run()
    cards = flow.ask(f"{{card.type: 'gpucal-data' in card.get() for card in get_cards({TASK})}}")
    assert cards == {"blank": False, "gpucal": True}


def test_without_a_gpu_the_step_runs_and_the_artifact_says_why(no_driver, tmp_path):
    flow = Flow(tmp_path, one_step("@gpu_profile", "wait_for_card()"))
    assert flow.run().count("No GPU was found") == 1
    count, data = flow.ask(f"[{TASK}.data.gpu_profile_num_gpus, {TASK}.data.gpu_profile_data]")
    assert (count, data["devices"], data["driver_version"]) == (0, [], "unknown")
    assert "not loaded" in data["error"]


def test_an_old_outerbounds_artifact_loads_from_its_own_task_only(tmp_path):
    body = """
        self.gpu_profile_data = {"error": None, "cuda_version": "12.4", "driver_version": "550.54.15", "profile": {},
            "devices": [{"name": "NVIDIA L4", "device_id": "00000000:10:00.0", "memory": "23034 MiB"}]}
    """
    flow = Flow(tmp_path, one_step("", body))
    flow.run()
    assert flow.ask(f"gc.load({TASK}).devices[0].name") == "NVIDIA L4"
    with pytest.raises(AssertionError, match="no GPU profile of its own"):
        flow.ask("gc.load(run['end'].task).status")


@pytest.mark.parametrize(
    ("decorator", "message"),
    [
        ("@gpu_profile(intervall=2)", "unknown argument 'intervall'; did you mean interval?"),
        ("@gpu_profile(interval=-1)", "interval must be a number from 0.01 to 3600, not -1"),
        ("@gpu_profile(2)", "keyword arguments only"),
        ("@gpu_profile(artifact_prefix='my-gpu')", "artifact_prefix must be"),
        ("@gpu_profile_all", "goes on the flow's class"),
    ],
)
def test_a_wrong_argument_fails_before_the_run_by_name(tmp_path, decorator, message):
    output = Flow(tmp_path, one_step(decorator, "pass")).run(succeeds=False)
    assert message in output
    assert "Workflow starting" not in output


@pytest.mark.parametrize("decorator", ["@gpu_profile", "@gpu_profile()"])
def test_below_step_it_says_so(tmp_path, decorator):
    source = one_step("", "pass").replace("    def start", f"    {decorator}\n    def start")
    assert "@gpu_profile must be above @step, and on start it is not" in Flow(tmp_path, source).run(succeeds=False)


def test_a_wrong_argument_to_with_fails_before_the_run(tmp_path):
    output = Flow(tmp_path, one_step("", "pass")).run(
        "run", "--with", "gpucal_flow.gpu_profile:interval=x", succeeds=False
    )
    assert "interval must be a number" in output
    assert "Workflow starting" not in output
