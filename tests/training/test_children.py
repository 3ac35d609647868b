"""The processes that a task starts."""

import json
import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gpucal_flow as gc
from gpucal_flow.training import process
from tests.support.waiting import until

STEPS = "import gpucal_flow as gc\nfor _ in range(7): gc.step()"


def python(code, *flags, **options):
    return subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True, check=True, **options)


def test_torch_is_noticed_when_it_is_imported_and_never_imported_by_us():
    code = """
        import sys, gpucal_flow as gc
        with gc.profile() as watch:
            watch.result
            assert "torch" not in sys.modules
            import torch
            list(torch.utils.data.DataLoader(range(4)))
            assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
            weight = torch.ones(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight])
            for _ in range(5):
                weight.sum().backward()
                optimizer.step()
        print(watch.result.to_dict()["training"]["count"])
    """
    assert python(textwrap.dedent(code)).stdout == "5\n"


def test_a_child_without_torch_loads_nothing_of_ours_and_keeps_its_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path, 'gpucal_flow' in sys.modules)"
    alone = python(code)
    with gc.profile():
        assert os.environ["PYTHONPATH"] != str(tmp_path)
        watched = python(code)
    assert (watched.stdout, watched.stderr) == (alone.stdout, "")
    assert os.environ["PYTHONPATH"] == str(tmp_path)
    assert process.WATCHES not in os.environ


def test_a_child_in_an_environment_without_gpucal_is_followed(tmp_path):
    import torch

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    # A path in a .pth file does not bring that folder's own .pth files, and ours is one of them.
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("torch.pth").write_text(
        str(Path(torch.__file__).parents[1])
    )
    code = "import torch\no = torch.optim.SGD([torch.ones(1, requires_grad=True)])\nfor _ in range(6): o.step()"
    with gc.profile() as watch:
        done = subprocess.run([tmp_path / "env/bin/python", "-c", code], cwd=tmp_path, capture_output=True, check=True)
    assert (watch.result.to_dict()["training"]["count"], done.stderr) == (6, b"")


def test_a_child_shows_while_it_runs_and_after_it_is_killed():
    with gc.profile() as watch:
        child = subprocess.Popen([sys.executable, "-c", STEPS + "\ninput()"], stdin=subprocess.PIPE)
        until(watch, lambda profile: (profile.to_dict()["training"] or {}).get("count") == 7)
        child.kill()
        child.communicate()
        folder = Path(json.loads(os.environ[process.WATCHES])[0][0])
        assert folder.is_dir()
    assert watch.result.to_dict()["training"]["count"] == 7
    assert not folder.exists()


def test_a_childs_file_beyond_the_limits_is_left_out():
    with gc.profile() as watch:
        python(STEPS)
        (whole,) = Path(json.loads(os.environ[process.WATCHES])[0][0]).glob("*.json")
        whole.with_name("large.json").write_text(whole.read_text() + " " * 2**20)
        whole.with_name("deep.json").write_text("[" * 100_000)
    assert [rank["count"] for rank in watch.result.to_dict()["training"]["ranks"]] == [7]


def test_a_forks_steps_are_its_own():
    with gc.profile() as watch:
        for _ in range(3):
            gc.step()
        child = multiprocessing.get_context("fork").Process(target=exec, args=(STEPS,))
        child.start()
        child.join()
    assert sorted(rank["count"] for rank in watch.result.to_dict()["training"]["ranks"]) == [3, 7]


def test_a_watch_inside_a_watch_and_both_see_the_child():
    with gc.profile() as outer:
        with gc.profile() as inner:
            python(STEPS)
        python(STEPS)
    assert [len(watch.result.to_dict()["training"]["ranks"]) for watch in (outer, inner)] == [2, 1]
