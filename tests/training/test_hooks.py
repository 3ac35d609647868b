"""Watching a loop changes nothing about it."""

import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gpucal_flow as gc
from gpucal_flow.training import hooks, internals
from gpucal_flow.training.process import followers
from gpucal_flow.training.tracker import MOST_QUEUED
from tests.support import training_job


def training_of(work, **options):
    with gc.profile(**options) as watch:
        work()
    return watch.result.to_dict()["training"]


def loop(model, steps=8, optimizer=None, forward=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for (batch,) in DataLoader(TensorDataset(torch.ones(2 * steps, 4)), batch_size=2):
        (forward or model)(batch).sum().backward()
        optimizer.step()


def small():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))


def test_losses_and_random_numbers_are_bit_identical():
    def run():
        random.seed(1)
        return training_job.train(), random.random(), torch.rand(1).item()

    alone = run()
    with gc.profile():
        assert run() == alone


def test_torch_is_left_as_it_was_found():
    def parts():
        tables = (
            internals.optimizer_module()._global_optimizer_pre_hooks,
            torch.nn.modules.module._global_forward_pre_hooks,
        )
        functions = torch.autograd.backward, DataLoader.__init__, internals.loader_iterator_class().__next__
        return functions, [len(table) for table in tables], list(sys.meta_path)

    loop(small())
    before = parts()
    with gc.profile():
        loop(small(), steps=1)
        assert parts() != before
    assert parts() == before


@pytest.mark.skipif(torch.__version__ < "2.4", reason="an early compiler strips every optimizer of its hooks")
@pytest.mark.parametrize("whole_step", [False, True], ids=["fullgraph model", "whole step"])
@pytest.mark.parametrize("fallback", [False, True], ids=["private", "public"])
def test_compiled_graphs_are_unchanged(whole_step, fallback, monkeypatch):
    if torch.__version__ >= "2.13":  # an older one may have only the public way
        assert internals.hidden_from_compiler(plain := lambda: None, recursive=True) is plain
    if fallback:
        torch.compiler.reset()  # the compiler takes its own copy of the name
        monkeypatch.delattr(torch._C._dynamo.eval_frame, "_FrameAction", raising=False)

    def graphs():
        torch.compiler.reset()
        seen, model = [], small()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def backend(graph, inputs):
            seen.append(graph.code)
            return graph.forward

        forward = model if whole_step else torch.compile(model, backend=backend, fullgraph=True)

        def step(batches):
            forward(next(batches)[0]).sum().backward()
            optimizer.step()

        step = torch.compile(step, backend=backend) if whole_step else step
        batches = iter(DataLoader(TensorDataset(torch.ones(12, 4)), batch_size=2))
        for _ in range(6):
            step(batches)
        return seen

    alone = graphs()
    with gc.profile() as watch:
        assert graphs() == alone != []
    torch._dynamo.utils.counters.clear()
    training = watch.result.to_dict()["training"]
    assert (training["count"], training["gap"], training["set_up"]["compiled"]) == (6, None, True)


def test_each_edge_of_a_step_that_the_gpu_times_is_told_as_it_happens():
    told, model = [], small()
    model.register_forward_hook(lambda *_: told.append("(the model runs)"))
    model[0].weight.register_hook(lambda _: told.append("(a gradient is made)"))
    with gc.profile():
        followers()[-1].tracker.on_edge = told.append
        loop(model, steps=2)
    step = ["other", "data", "(the model runs)", "forward", "(a gradient is made)", "backward", "other", "optimizer"]
    assert told == ["other", "data", *step, *step, "other", "data"]


def test_a_fault_in_the_gpus_clock_is_a_gap_and_the_training_goes_on():
    def work():
        followers()[-1].tracker.on_edge = lambda phase: [][0]
        loop(small())

    assert "IndexError" in training_of(work)["gap"]


def test_inference_in_which_no_step_ends_keeps_little():
    with gc.profile():
        assert sum(1 for _ in DataLoader(torch.ones(10_000))) == 10_000
        tracker = followers()[-1].tracker
        assert len(tracker.edges) <= MOST_QUEUED + 1
        assert len(tracker._timeline._batches) <= 2048


def test_under_someone_elses_wrapper_ours_stays_and_does_nothing_after_the_watch(monkeypatch):
    iterator = internals.loader_iterator_class()
    monkeypatch.setattr(iterator, "__next__", iterator.__next__)  # so that it is put back
    with gc.profile():
        ours, tracker = iterator.__next__, followers()[-1].tracker
        iterator.__next__ = lambda self: ours(self)
    assert (len(list(DataLoader(torch.ones(5)))), len(tracker.edges)) == (5, 0)


def test_torch_false_leaves_the_loop_alone():
    assert training_of(lambda: loop(small()), torch=False) is None


def test_a_moved_internal_is_a_gap_and_the_training_goes_on(monkeypatch):
    monkeypatch.setattr(internals, "loader_settings", lambda iterator: iterator._renamed)
    with gc.profile() as watch:
        losses = training_job.train()
    assert len(losses) == 55
    assert "_renamed" in watch.result.to_dict()["training"]["gap"]
    assert "Step phases" in watch.result.to_html()


def test_a_class_that_has_gone_is_a_gap(monkeypatch):
    monkeypatch.delattr(internals.optimizer_module(), "register_optimizer_step_post_hook")
    backward = torch.autograd.backward
    with gc.profile() as watch:
        assert torch.autograd.backward is backward
        loop(small())
    assert "register_optimizer_step_post_hook" in watch.result.to_dict()["training"]["gap"]


def test_an_optimizer_that_raises_does_not_end_the_counting():
    model = small()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def work():
        loop(model, 3, optimizer)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        loop(model, 4, optimizer)

    assert training_of(work)["count"] == 7


def test_two_optimizers_make_one_step():
    def work():
        model = small()
        optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (model[0], model[2])]
        for _ in range(9):
            model(torch.ones(4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    training = training_of(work)
    assert training["count"] == 9
    assert "data" not in training["phases_s"]  # no DataLoader was seen, which is not the same as no wait


def test_training_in_another_thread_is_followed():
    thread = threading.Thread(target=loop, args=(small(),))
    assert training_of(lambda: (thread.start(), thread.join()))["phases_s"].keys() >= {"data", "backward"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_set_up_is_observed(reentrant):
    model = torch.nn.Sequential(torch.nn.Unflatten(1, (1, 4)), torch.nn.Conv1d(1, 2, 3), torch.nn.Linear(2, 1))
    model[2].requires_grad_(False)

    def forward(batch):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return checkpoint(model, batch.requires_grad_(), use_reentrant=reentrant)

    training = training_of(lambda: loop(model, forward=forward))
    expected = {"batch_size": 2, "loader_workers": 0, "precision": "bf16-mixed", "optimizer": "AdamW"}
    expected |= {"convolutions": True, "checkpointing": True, "lora": False, "parallel": "none", "compiled": False}
    expected |= {"parameters": 11, "trainable_parameters": 8, "device": "cpu", "trainer": None}
    assert {key: training["set_up"][key] for key in expected} == expected
    assert training["count"] == 8


def test_a_loaders_settings_may_be_numpys_as_a_sweeps_are():
    def work():
        model = small()
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in DataLoader(torch.ones(8, 4), num_workers=np.int64(1), prefetch_factor=np.int64(3)):
            model(batch).sum().backward()
            optimizer.step()

    set_up = training_of(work)["set_up"]
    assert (set_up["loader_workers"], set_up["prefetch_factor"]) == (1, 3)


def test_fp32_master_weights_of_a_bf16_model_are_mixed_precision():
    model = small().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    work = lambda: loop(model, optimizer=torch.optim.AdamW(masters), forward=lambda x: model(x.bfloat16()))  # noqa: E731
    assert training_of(work)["set_up"]["precision"] == "bf16-mixed"


@pytest.mark.parametrize(("backend", "device"), [("cpu:gloo,cuda:nccl", "cuda:3"), ("gloo", "cpu")])
def test_an_offloaded_optimizer_does_not_make_it_a_cpu_job(backend, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    assert str(hooks._where_it_computes(torch, torch.device("cpu"))) == device
