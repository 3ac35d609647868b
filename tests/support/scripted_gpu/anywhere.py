"""Puts a scripted GPU, in real time, beneath every Python that a test starts and that imports torch."""

import contextlib
import json
import os
import sys
from pathlib import Path

from tests.support.driver import uuid_of
from tests.support.scripted_gpu import readings

ROOT = Path(__file__).parents[3]
SITECUSTOMIZE = """
from gpucal_flow.workload.boot.gpucal_import_watch import ImportWatch
from tests.support.scripted_gpu import anywhere
ImportWatch("torch", anywhere.begin).start()
"""
gpu = None
"""This process's, once it has imported torch."""
_for_good = contextlib.ExitStack()


def environment(driver, gpus=1, flops_per_s=None):
    """A rank gets the GPU of its LOCAL_RANK. With `flops_per_s`, torch's own operators launch kernels and allocate."""
    (folder := driver.path.with_suffix(".site")).mkdir()
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    # As an installed package, so that the stand-in's own lines are not taken for the user's.
    (packages := folder / "site-packages").mkdir()
    (packages / "tests").symlink_to(ROOT / "tests")
    plan = {"readings": [readings.connect(driver, index) for index in range(gpus)], "flops_per_s": flops_per_s}
    return {"PYTHONPATH": os.pathsep.join(map(str, (folder, packages, ROOT))), "SCRIPTED_GPU": json.dumps(plan)}


def begin():
    from tests.support.scripted_gpu.beneath_torch import Dispatched, beneath_torch
    from tests.support.scripted_gpu.device import ScriptedGpu

    global gpu
    plan, index = json.loads(os.environ["SCRIPTED_GPU"]), int(os.environ.get("LOCAL_RANK", 0))
    gpu = ScriptedGpu(readings=readings.Readings(*plan["readings"][index]), index=index, uuid=uuid_of(index))
    gpu.allocator.empty_cache()  # so that the driver sees its context
    _for_good.enter_context(beneath_torch(gpu))
    sys.modules["torch.version"].cuda = "13.0"  # or the card would rightly say that this build cannot use a GPU
    if plan["flops_per_s"]:
        _for_good.enter_context(_for_good.enter_context(Dispatched(gpu, plan["flops_per_s"])).blocking_calls())
