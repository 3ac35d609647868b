import pytest


@pytest.fixture(autouse=True)
def one_thread_and_no_gpu(no_driver, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
