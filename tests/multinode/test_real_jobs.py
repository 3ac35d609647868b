"""Two nodes of a real gloo job, on one machine. Each is given a host's name and a GPU of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpucal_flow as gc
from tests.support.flows import Flow
from tests.support.waiting import free_port

RANK = Path(__file__).with_name("rank.py")
DOCS = Path(__file__).parents[2] / "docs" / "multi-node.md"

PARALLEL = """
    if "step" in sys.argv and "train" in sys.argv:
        index = os.environ.get("MF_PARALLEL_NODE_INDEX", "0")
        os.environ |= {"CUDA_VISIBLE_DEVICES": index, "GPUCAL_HOST": f"gpu-{index}", "RANK": index}

    class F(FlowSpec):
        @step
        def start(self): self.next(self.train, num_parallel=2)
        @gpu_profile
        @resources(gpu=1)
        @parallel
        @step
        def train(self):
            import rank
            rank.train()
            self.next(self.join)
        @step
        def join(self, inputs): self.next(self.end)
        @step
        def end(self): pass
"""
CARD = "get_cards(run['train'].control_task, type='gpucal')[0].get_data()['data']"


def parallel_flow(folder, **variables):
    shutil.copy(RANK, folder)
    flow = Flow(folder, PARALLEL)
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    flow.environment |= {"WORLD_SIZE": "2", **rendezvous, **variables}
    return flow


def straggler(profile):
    return next(finding for finding in profile.findings if finding.id == "straggler")


def test_a_parallel_step_has_one_card_that_names_the_slow_ranks_host(driver, tmp_path):
    driver.gpus(2)
    flow = parallel_flow(tmp_path, SLOW_RANK="1")
    flow.run()
    card, own, joined = flow.ask(
        f"[{CARD}, gc.load(run['train'].control_task).to_dict(), gc.merge(run['train']).to_dict()]"
    )
    for job in (card, joined):
        assert straggler(gc.load(job)).evidence["hosts"] == "gpu-1"
        assert [(device["host"], device["index"]) for device in job["devices"]] == [("gpu-0", 0), ("gpu-1", 1)]
        assert job["state"] == "finished"
    assert (own["hosts"], len(own["devices"])) == ([], 1)


@pytest.mark.slow
def test_a_killed_node_is_shown_on_the_jobs_card_and_gives_the_cause(driver, tmp_path):
    driver.gpus(2)
    flow = parallel_flow(tmp_path, SLOW_RANK="1", KILLED_RANK="1")
    flow.run(succeeds=False)
    job = flow.ask(CARD)
    assert [host["member"]["state"] for host in job["hosts"]] == ["failed", "interrupted"]
    assert job["findings"][0]["evidence"]["hosts"] == "gpu-1"


def sbatch(folder, **variables):
    """Slurm itself is not here: this sets the variables that srun would, and runs its command once for each node."""
    shutil.copy(RANK, folder / "train.py")
    script = re.search(r"```\w*\n(#!/bin/bash\n#SBATCH.*?)```", DOCS.read_text(), re.DOTALL)[1]
    srun = """
    scontrol() { echo 127.0.0.1; }
    srun() {
      for node in 0 1; do
        SLURM_NODEID=$node SLURM_STEP_NUM_NODES=2 CUDA_VISIBLE_DEVICES=$node GPUCAL_HOST=gpu-$node "$@" &
      done
      wait
    }
    """
    variables |= {"SLURM_JOB_ID": "812", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = srun + script.replace("29500", str(free_port()))
    ended = subprocess.run(["bash", "-c", script], cwd=folder, env=os.environ | variables, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
    return gc.load(folder / "gpu-812.html")


@pytest.mark.slow
def test_the_documented_recipe_for_slurm_and_torchrun(driver, tmp_path):
    driver.gpus(2)
    assert straggler(sbatch(tmp_path, SLOW_RANK="1")).evidence["hosts"] == "gpu-1"
    assert json.loads((tmp_path / "gpu-812-1.json").read_text())["context"]["node_count"] == 2


@pytest.mark.slow
def test_a_rank_that_is_stuck_before_the_first_step_is_named_with_its_host_and_line(driver, tmp_path):
    driver.gpus(2, utilization=0)
    job = sbatch(tmp_path, STUCK_RANK="1", GPUCAL_HANG_AFTER_S="10", GPUCAL_STOP_ON="hang")
    (hang,) = [finding for finding in job.findings if finding.id == "hang"]
    assert (hang.evidence["culprit_ranks"], hang.evidence["hosts"]) == ("1", "gpu-1")
    assert "time.sleep(3600)" in RANK.read_text().splitlines()[int(hang.evidence["line"]) - 1]
