"""SeaweedFS as Metaflow's datastore."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.driver import uuid_of
from tests.support.flows import Flow, on_s3, one_step


@pytest.fixture
def flow(driver, seaweedfs, tmp_path):
    """Its first attempt is killed, once it has read its own live card back from the store."""
    body = "wait_for_card(2)\nif not current.retry_count: os.kill(os.getpid(), signal.SIGKILL)"
    flow = Flow(tmp_path, one_step("@retry(times=1) @resources(gpu=1) @gpu_profile", body))
    on_s3(flow, seaweedfs)
    assert "could not" not in flow.run()
    return flow


def test_the_live_card_the_artifact_and_the_history_of_a_flow_come_from_s3(flow, seaweedfs):
    assert sum(key.endswith(".html") and "gpucal-gpu_profile" in key for key in seaweedfs.keys()) == 2  # noqa: SIM118
    assert not list(flow.folder.rglob("*.html"))
    killed, finished = flow.ask("[gc.load(Task(run['start'].task.pathspec, attempt=n)).to_dict() for n in (0, 1)]")
    assert (killed["state"], finished["state"]) == ("interrupted", "finished")
    assert killed["devices"][0]["uuid"] == finished["devices"][0]["uuid"] == uuid_of(0)

    command = [sys.executable, "-m", "gpucal_flow", "history", "F", "--json"]
    history = json.loads(subprocess.check_output(command, cwd=flow.folder, env=os.environ | flow.environment))
    (step,) = history["steps"]
    held_s = killed["totals"]["held_gpu_s"] + finished["totals"]["held_gpu_s"]
    assert (step["name"], step["runs"], step["held_gpu_s"]) == ("F/start", 1, pytest.approx(held_s, abs=0.1))
