import sys

import pytest

from tests.support.driver import H100


@pytest.fixture(autouse=True)
def one_thread_and_no_gpu(no_driver, monkeypatch):
    """On a busy machine, torch's threads wait for each other for longer than any planted delay."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture
def h100s(driver):
    return driver.fault("sys", "nvmlInitWithFlags", None).gpus(4, H100)
