"""The demo, and the fleet's examples. The others run in the tests of their subjects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucal_flow.storage.files import parse_text
from tests.support.flows import Flow

EXAMPLES = Path(__file__).parents[1] / "examples"
# Each node's check in turn, where gpu07 has too few GPUs. The job itself is only shown.
SRUN = """#!/bin/bash
case "$*" in *train.py) echo "srun $*"; exit;; esac
while [[ $1 == --* ]]; do shift; done
"$@" --level passive --host gpu01
for host in gpu{02..18}; do sed "s/gpu01/$host/g" screening-1/gpu01.json > screening-1/$host.json; done
rm screening-1/gpu07.json
GPUCAL_SIMULATE=healthy "$@" --level passive --host gpu07
"""


def test_the_flow_names_the_nodes_to_use(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAL_SIMULATE", "healthy")
    monkeypatch.setenv("GPUCAL_HOST", "gpu01")
    flow = Flow(tmp_path, "")
    (tmp_path / "flow.py").write_text((EXAMPLES / "fleet_flow.py").read_text())
    output = flow.run()
    assert ("Use ['gpu01']; leave out []" in output, "The one node passed" in output) == (True, True)
    (card,) = tmp_path.glob(".metaflow/mf.cards/**/gpucal_fleet*.html")
    assert {tile["label"]: tile["value"] for tile in parse_text(card.read_text())["report"]["tiles"]}["GPUs"] == "4"


@pytest.mark.slow
def test_the_demo_names_the_lines_that_its_simulated_gpus_wait_for(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAL_SIMULATE", "slow-input")
    flow, source = Flow(tmp_path, ""), (EXAMPLES / "demo_flow.py").read_text()
    (tmp_path / "flow.py").write_text(source)
    flow.run("run", "--batches", "1")
    (card,) = tmp_path.glob(".metaflow/mf.cards/**/gpucal*.html")
    report = parse_text(card.read_text())["report"]
    first, *others = report["idle_lines"]
    assert first["text"] == "corpus = gzip.decompress(ARCHIVE)"
    assert "tokens = shlex.split(text)" in [line["text"] for line in others]  # as is `import torch`, where it is slow
    assert source.splitlines()[int(first["place"].partition(":")[2]) - 1].strip() == first["text"]
    assert (first["place"] in report["headline"], first["cost"] in report["headline"]) == (True, True)
    assert report["simulated"]


def test_the_slurm_job_trains_on_the_nodes_that_pass(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "gpu[01-18]",
        "GPUCAL_SIMULATE": "healthy-node",
    }
    printed = subprocess.check_output(
        ["bash", EXAMPLES / "screen_nodes.sbatch"], cwd=tmp_path, env=environment, text=True
    )
    hosts = ",".join(f"gpu{number:02}" for number in range(1, 18) if number != 7)
    assert printed.splitlines()[-1] == f"srun --nodes=16 --nodelist={hosts} python train.py"
