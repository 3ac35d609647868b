"""The saving of artifacts is part of the task."""

import json
import re

import pytest

from tests.support.flows import Flow, on_s3, one_step

pytestmark = pytest.mark.compat
TASK = "run['start'].task"
ATTEMPT = f"gc.load(Task({TASK}.pathspec, attempt={{}})).to_dict()"
BEFORE = """
    import atexit, json
    from metaflow.datastore.task_datastore import TaskDataStore

    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    class Slow:
        def __reduce__(self):
            return time.sleep(2) or (int, ())

    def peak_mib():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    def timed_persist(store, flow, persist=TaskDataStore.persist):
        began_s, body_mib = time.monotonic(), peak_mib()
        persist(store, flow)
        if current.is_running_flow and current.step_name == "start":
            Path("own.json").write_text(json.dumps([time.monotonic() - began_s, body_mib, peak_mib()]))
    TaskDataStore.persist = timed_persist

    def gpu_goes_idle():
        script = Path(os.environ["SCRIPTED_NVML"])
        script.with_suffix(".new").write_text(script.read_text().replace("utilization 80", "utilization 0"))
        script.with_suffix(".new").replace(script)

    @user_step_decorator
    def nosy(step_name, flow, inputs=None, attributes=None):
        yield
        flow.gpus_seen = flow.gpu_profile_num_gpus

    class outermost(StepMutator):
        def mutate(self, step):
            step.add_decorator(nosy, duplicates=step.OVERRIDE)
"""
# The first attempt is killed while its artifacts are saved.
BODY = """
    self.big = bytearray(b'x') * 100 * 2**20 if current.retry_count else Fatal()
    if current.retry_count:
        self.slow = Slow()
        wait_for_card()
        gpu_goes_idle()
"""


def finding(profile, name):
    return next(finding for finding in profile["findings"] if finding["id"] == name)


@pytest.mark.parametrize("datastore", ["local", pytest.param("s3", marks=pytest.mark.slow)])
def test_the_profile_holds_the_ram_and_the_idle_time_of_saving(driver, request, tmp_path, datastore):
    decorators = "@outermost @retry(times=1) @resources(gpu=1,memory=16000,disk=100000) @gpu_profile(interval=0.1)"
    flow = Flow(tmp_path, one_step(decorators, BODY, BEFORE))
    if datastore == "s3":
        on_s3(flow, request.getfixturevalue("s3"))
    output = flow.run()
    killed, whole, artifact, card, gpus_seen = flow.ask(
        f"""[{ATTEMPT.format(0)}, gc.load({TASK}).to_dict(), {TASK}.data.gpu_profile_data["gpucal"],
        max((card.get_data()["data"] for card in get_cards({TASK})), key=lambda one: one["context"]["attempt"]),
        {TASK}.data.gpus_seen]"""
    )
    saving_s, body_mib, peak_mib = json.loads((tmp_path / "own.json").read_text())
    assert peak_mib > body_mib + 128
    assert artifact == whole
    for profile in (whole, card):
        assert profile["state"] == "finished"
        assert profile["host"]["summary"]["memory_mib"]["max"] >= 0.98 * peak_mib
        assert saving_s <= profile["saving"]["total_s"] < profile["duration_s"]
        assert finding(profile, "artifact-saving")["evidence"]["seconds"] == profile["saving"]["total_s"]
    ((start_s, end_s),) = whole["saving"]["spans_s"]
    busy = whole["devices"][0]["series"]["utilization_pct"]
    assert end_s == whole["duration_s"]
    assert set(busy["max"][int(start_s / busy["step_s"]) + 2 :]) - {None} == {0}
    assert "memory_clock_mhz" in whole["devices"][0]["series"]  # a card has less
    assert [band["name"] for band in card["report"]["bands"]] == ["saving artifacts"]
    assert "could not" not in output
    assert gpus_seen == 1
    assert whole["context"]["requests"] == [
        {
            "decorator": "resources",
            "arguments": {"gpu": "1", "memory": "16000", "disk": "100000"},
            "withheld": [],
            "in_source": True,
        }
    ]

    assert (killed["state"], killed["saving"]["is_open"]) == ("interrupted", True)
    assert killed["status"] != "pass"
    assert "RAM" in finding(killed, "artifact-saving")["action"]


@pytest.mark.slow
def test_an_artifact_that_cannot_be_saved_fails_the_profile_as_it_does_the_task(driver, tmp_path):
    flow = Flow(tmp_path, one_step("@gpu_profile", "wait_for_card()\nself.rows = (row for row in ())"))
    assert len(re.findall("gpucal: Busy", flow.run(succeeds=False))) == 1
    profile = flow.ask(f"gc.load({TASK}).to_dict()")
    assert (profile["state"], profile["saving"]["is_open"]) == ("failed", False)
    assert "rows" in profile["error"]


@pytest.mark.slow
def test_a_killed_attempt_is_not_taken_for_the_earlier_one_that_left_artifacts(driver, tmp_path):
    body = "assert current.retry_count\nself.big = Fatal()"
    flow = Flow(tmp_path, one_step("@retry(times=1) @gpu_profile", body, BEFORE))
    flow.run(succeeds=False)
    profile = flow.ask(f"gc.load({TASK}).to_dict()")
    assert (profile["context"]["attempt"], profile["state"]) == (1, "interrupted")


@pytest.mark.slow
def test_catchs_last_attempt_keeps_a_kill_while_saving(driver, tmp_path):
    flow = Flow(tmp_path, one_step("@catch @gpu_profile", "self.big = Fatal()", BEFORE))
    flow.run()
    profile = flow.ask(f"{TASK}.data.gpu_profile_data['gpucal']")
    assert (profile["state"], profile["saving"]["is_open"]) == ("interrupted", True)


@pytest.mark.slow
def test_a_clone_without_artifacts_has_the_card_of_its_origins_last_attempt(driver, tmp_path):
    source = one_step("@retry(times=1) @gpu_profile(include_artifacts=False)", "assert current.retry_count")
    flow = Flow(tmp_path, source.replace("def end(self): pass", "def end(self): assert current.origin_run_id"))
    flow.run(succeeds=False)
    failed = "__import__('gpucal_flow.storage.metaflow_tasks', fromlist='.').failed_tasks(run.pathspec)"
    assert [task.split("/")[2] for task in flow.ask(failed)] == ["end"]
    flow.run("resume")
    profile, failures = flow.ask(f"[gc.load({TASK}).to_dict(), {failed}]")
    assert (profile["context"]["attempt"], profile["state"], failures) == (1, "finished", [])


@pytest.mark.slow
def test_when_the_saving_cannot_be_watched_the_profile_says_so(driver, tmp_path):
    before = """
        from metaflow.datastore.task_datastore import TaskDataStore
        save = TaskDataStore.save_artifacts
        TaskDataStore.save_artifacts = lambda store, artifacts, len_hint, added=None: save(store, artifacts, len_hint)
        TaskDataStore.save_artifacts.__signature__ = __import__("inspect").signature(lambda store, renamed: None)
    """
    flow = Flow(tmp_path, one_step("@gpu_profile", "wait_for_card()", before))
    flow.run()
    profile = flow.ask(f"{TASK}.data.gpu_profile_data['gpucal']")
    assert (profile["state"], profile["saving"]) == ("finished", None)
