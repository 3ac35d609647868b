"""The manual's commands and Python run as they are printed, and what it names or quotes exists."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gpucal_flow.cli import COMMANDS, gpucal
from tests.support.airflows import Airflow
from tests.support.doc_blocks import BUILD_DAGS, PAGES, ROOT, SHELL, TUTORIAL, as_flow, blocks, commands_in
from tests.support.jobs import job, trained

# What one small machine needs changed.
STAND_INS = {
    r"node-\d\.json": "profile.json",
    r"^srun( --\S+)* (?=gpucal check)": "",
    r"torchrun --nproc-per-node 8": "python",
    r"burn_s=120": "burn_s=1",
}
# Installing, and what needs a cluster, a GPU or a browser. Of a gpucal command among them, the flags are still read.
NOT_RUN = re.compile(
    r"(pip|make|pytest|srun|torchrun|nvidia-smi|(\S+/)?python -m (tests|bench|pytest))\S* "
    r"|python \S+ card (view|server)"
)
TRAIN = """\
import os
import time

import gpucal_flow as gc


def train(model, dataset):
    from torch.utils.data import DataLoader

    for batch in DataLoader(dataset, batch_size=8, shuffle=True):
        model(batch.cuda()).backward()


if __name__ == "__main__":
    for _ in range(10_000 if "GPUCAL_CALIBRATION" in os.environ else 5):
        time.sleep(0.02)
        gc.step()
"""
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "hidden_act": "silu"}
GEMMA_TEXT = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
GEMMA_TEXT |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024}
GEMMA_VISION = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 14}
GEMMA_VISION |= {"num_hidden_layers": 27, "num_attention_heads": 16, "image_size": 896, "vision_use_head": False}
GEMMA = {"model_type": "gemma3", "text_config": GEMMA_TEXT, "vision_config": GEMMA_VISION}

# What the pages' Python takes for granted. A block gets the lines whose first name it uses.
GIVEN = {
    "gc": "import gpucal_flow as gc",
    "train": "def train(): ...",
    "profile": "profile = gc.load('profile.json')",
    "baseline": "baseline = new = gc.load('main.json')",
    "estimate": "estimate = gc.estimate('1B')",
    "Task": "from metaflow import Task",
    "resnet50": "import torch\ndef resnet50(): return torch.nn.Conv2d(3, 8, 7)",
    "H100": "from tests.support.driver import H100\nfrom tests.support.waiting import has_read, until",
    "ScriptedGpu": """import pytest
from gpucal_flow.result import recording_of
from tests.support.scripted_gpu.device import FakeTime, ScriptedGpu
from tests.support.scripted_gpu.loop import Job, loader, profiled""",
}
# The tutorial's blocks are run in their order, by a test of its own.
REFERENCE = [page for page in PAGES if page != TUTORIAL]
PYTHON = blocks(["python"], REFERENCE)
FLOWS = {name: code for name, code in PYTHON.items() if "@step\n" in code}
DAGS = {name: code for name, code in PYTHON.items() if re.search(r"@task\.|GpuCheckOperator\(|GpuFleetCheck\(", code)}
SCRIPTS = {name: code for name, code in PYTHON.items() if name not in FLOWS | DAGS}


def each(found):
    """Those that need a finished flow share one."""
    together = pytest.mark.xdist_group("docs")
    return [pytest.param(code, id=name, marks=[together] * ("TrainFlow/" in code)) for name, code in found.items()]


@pytest.fixture(scope="module")
def train_flow(tmp_path_factory):
    """The folder of a finished run of the example flow, and its profiled task's pathspec."""
    folder = tmp_path_factory.mktemp("train_flow")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GPUCAL_", "METAFLOW_"))}
    # The example would import torch only to find that it has no GPU.
    (folder / "torch.py").write_text("raise ImportError")
    (folder / "flow.py").write_text((ROOT / "examples" / "train_flow.py").read_text())
    environment = inherited | {"USER": "tester", "GPUCAL_SIMULATE": "healthy-node"}
    printed = shell("python flow.py --no-pylint run --seconds 0.5", cwd=folder, env=environment)
    return folder, re.search(r"TrainFlow/\d+/train/\d+", printed)[0]


def with_a_real_run(block, request):
    if "TrainFlow/" not in block:
        return block
    folder, task = request.getfixturevalue("train_flow")
    Path(".metaflow").symlink_to(folder / ".metaflow")
    return re.sub(r"TrainFlow/81\d/train/3", task, block).replace("TrainFlow/812", task.rsplit("/", 2)[0])


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the pages speak of."""
    profile = json.dumps(job(training=trained(p50_s=0.5, p90_s=0.5)).to_dict())
    rows = "".join(f"2026/03/01 09:00:{second:02}.000, 90 %, 9000 MiB\n" for second in range(30))
    files = {
        **dict.fromkeys(("profile.json", "main.json", "branch.json"), profile),
        "train.py": TRAIN,
        "bare.csv": rows,
        "log.csv": f"timestamp, utilization.gpu [%], memory.used [MiB]\n{rows}",
        "llama-3.1-8b/config.json": json.dumps(LLAMA),
        "gemma-3-27b/config.json": json.dumps(GEMMA),
        "short.toml": "burn_s = 1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUCAL_SIMULATE", "healthy-node")
    monkeypatch.setenv("GPUCAL_CONFIG", "short.toml")
    monkeypatch.setenv("GPUCAL_HOST", "gpu01")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu01")
    monkeypatch.setenv("USER", "tester")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def shell(command, **options):
    bash = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(bash, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("block", each(blocks(SHELL, REFERENCE)))
def test_the_commands_run(desk, monkeypatch, request, block):
    if "gpucal calibrate" in block:  # it waits for memory to settle, and the scripted driver's is flat at once
        request.getfixturevalue("driver")
        monkeypatch.delenv("GPUCAL_SIMULATE")
        monkeypatch.setenv("GPUCAL_INTERVAL", "0.2")
    block = with_a_real_run(block, request)
    for command, shown in commands_in(block):
        for pattern, replacement in STAND_INS.items():
            command = re.sub(pattern, replacement, command)
        if not NOT_RUN.match(command):
            printed = [line.split() for line in shell(command).splitlines()]
            assert [line for line in shown if line.split() not in printed] == []
        elif ours := re.search(r" gpucal(?:_flow)? (.*)", command):
            name, *arguments = shlex.split(ours[1], comments=True)
            gpucal.get_command(None, name).make_context(name, arguments)
        elif target := re.match(r"make (\S+)", command):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("block", each(SCRIPTS))
def test_the_python_runs(desk, monkeypatch, request, block):
    given = [line for name, line in GIVEN.items() if name == "gc" or re.search(rf"(?<![\w.]){name}\b", block)]
    code = "\n".join([*given, with_a_real_run(block, request)])
    if "TrainFlow/" in block:  # Metaflow's client keeps the first datastore that it finds
        subprocess.run([sys.executable, "-c", code], check=True)
        return
    names = {"__name__": "__main__"}
    exec(compile(code, request.node.name, "exec", dont_inherit=True), names)
    for test in [value for name, value in names.items() if name.startswith("test_")]:
        monkeypatch.delenv("GPUCAL_SIMULATE", raising=False)
        test(*map(request.getfixturevalue, inspect.signature(test).parameters))


@pytest.mark.parametrize("block", each(FLOWS))
def test_metaflow_accepts_the_steps(desk, block):
    Path("flow.py").write_text(as_flow(block))
    assert "The graph looks good" in shell("python flow.py --no-pylint check 2>&1")


def test_airflow_builds_the_tasks(tmp_path):
    done = Airflow(tmp_path, "").command(sys.executable, "-c", BUILD_DAGS, json.dumps(DAGS))
    assert done.returncode == 0, done.stdout
    built = json.loads(done.stdout.splitlines()[-1])
    assert [name for name in DAGS if not built[name]] == []
    assert built["airflow-0"] == ["gate", "train", "evaluate"]


def without_figures(text):
    """Text without what differs from run to run: numbers, hashes, spacing, and verdicts on the machine's speed."""
    return " ".join(re.sub(r"hash \w+|[-+]?\d[\d.,]*|improved|held|regressed", "N", text).split())


@pytest.mark.slow
def test_the_tutorial_finds_the_slow_loader_and_its_advice_shortens_the_wait(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USER", "tester")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shutil.copytree(ROOT / "examples", "examples")
    printed = ""
    for command, shown in [one for block in blocks(SHELL, [TUTORIAL]).values() for one in commands_in(block)]:
        if advice := re.search(r"Set num_workers=(\d+)", printed):
            command = re.sub(r"--workers \d+", f"--workers {advice[1]}", command)
        if not NOT_RUN.match(command):
            printed += (output := shell(f"exec 2>&1; {command}"))
            assert [line for line in shown if without_figures(line) not in without_figures(output)] == []
    assert "Training waited for data" in Path("card.html").read_text()
    _, code = blocks(["python"], [TUTORIAL]).values()
    code += "print(*(run.to_dict()['training']['phases_s']['data'] for run in (slow, fixed)))"
    warnings, _, waits_s = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert f"# {warnings}\n" in code
    before_s, after_s = map(float, waits_s.split())
    assert after_s < 0.6 * before_s  # two workers halve it, even if the model takes no time


def test_the_tutorial_quotes_its_flow():
    flow = (ROOT / "examples" / "tutorial_flow.py").read_text()
    excerpt, *_ = blocks(["python"], [TUTORIAL]).values()
    assert textwrap.indent(excerpt, "    ") in flow


def test_the_messages_in_troubleshooting_are_the_code_s():
    """They are in italics, with an ellipsis for each part that varies."""
    files = [path for kind in ("py", "js") for path in (ROOT / "gpucal_flow").rglob(f"*.{kind}")]
    source = re.sub(r'"\n\s+f?"', "", "".join(path.read_text() for path in files))
    messages = re.findall(r"(?<![*\w])\*([^*\n]+)\*(?!\*)", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert len(messages) > 20
    assert [part for message in messages for part in message.split("…") if part.strip() not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_source_files_that_are_named_exist(page):
    """A path is from the repository's root or the package's. A bare file name may be the reader's own."""
    paths = re.findall(r"(?<![\w/.])(?:\w+/)+\w+\.(?:py|js|css|c|pth)\b|(?<=`)(?:\w+/)+(?=`)", page.read_text())
    assert [path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "gpucal_flow"))] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(command):
    manual = "".join(page.read_text() for page in PAGES)
    options = [[*option.opts, *option.secondary_opts] for option in gpucal.get_command(None, command).params]
    assert [flags for flags in options if flags[0].startswith("--") and not any(f in manual for f in flags)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], target
