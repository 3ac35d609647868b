"""Watching a loop changes nothing about it."""

import functools
import random
import sys
import threading
import weakref
from collections import UserDict
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gpucal_flow as gc
from gpucal_flow.workload import internals
from gpucal_flow.workload.batches import shape_of
from gpucal_flow.workload.gpu import TrainingGpu
from gpucal_flow.workload.process import followers
from gpucal_flow.workload.timeline import MAX_MICRO_BATCHES
from gpucal_flow.workload.tracker import MAX_QUEUED, Tracker
from tests.support import training_job
from tests.support.scripted_gpu.beneath_torch import beneath_torch
from tests.support.scripted_gpu.device import ScriptedGpu

keeps_its_hooks = pytest.mark.skipif(torch.__version__ < "2.4", reason="an early compiler strips optimizers of hooks")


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
        return functions, torch.serialization._save, [len(table) for table in tables], list(sys.meta_path)

    loop(small())
    before = parts()
    with gc.profile():
        loop(small(), steps=1)
        assert parts() != before
    assert parts() == before


@keeps_its_hooks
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


@keeps_its_hooks
@pytest.mark.parametrize("steps", [1, 2])
def test_a_model_traces_exports_and_compiles_after_any_step_as_it_does_unwatched(steps):
    def results():
        torch.compiler.reset()
        graphs, model, inputs = [], small(), (torch.ones(2, 4),)
        loop(model, steps)
        traced, exported = torch.jit.trace(model, inputs), torch.export.export(model, inputs, strict=True)
        compiled = torch.compile(model, backend=lambda graph, _: (graphs.append(graph.code), graph.forward)[1])
        loop(model, 3, forward=compiled)
        return [node.kind() for node in traced.inlined_graph.nodes()], exported.graph_module.code, graphs

    alone = results()
    with gc.profile():
        assert results() == alone
    torch._dynamo.utils.counters.clear()


class Untouchable(Mapping):
    """As `np.load("x.npz")` is, whose members are read from the disk when they are asked for."""

    def __getitem__(self, key=None):
        raise OSError("a member was read")

    __iter__ = __len__ = __getitem__


class Unread(list):
    __iter__ = __getitem__ = __len__ = Untouchable.__getitem__


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (Untouchable(), 2),
        (Unread([Untouchable(), torch.ones(3)]), 3),
        (UserDict(names=["a"], loss=torch.ones(()), input_ids=torch.ones(5, 7)), 5),
        ({"inputs": {"pixels": torch.ones(6, 3)}, "names": []}, 6),
        ([[1] * 2048] * 32, 2),
    ],
    ids=["a lazy mapping", "a lazy list", "a tokenizer's", "nested", "lists of numbers"],
)
def test_a_batchs_size_is_found_without_running_its_code(batch, samples):
    def work():
        optimizer = torch.optim.SGD([weight := torch.ones((), requires_grad=True)], lr=0)
        for _ in DataLoader(range(12), batch_size=2, collate_fn=lambda items: batch):
            weight.clone().backward()
            optimizer.step()

    training = training_of(work)
    assert (training["count"], training["gap"], training["set_up"]["batch_size"]) == (6, None, samples)


@pytest.mark.parametrize("shape", [lambda n: [[1] * n] * n, lambda n: {key: {"a": [None] * n} for key in range(n)}])
def test_the_work_to_size_a_batch_does_not_grow_with_it(shape):
    def calls(size):
        batch, seen = shape(size), []
        sys.setprofile(lambda *event: seen.append(1))
        shape_of(batch, torch.Tensor)
        sys.setprofile(None)
        return len(seen)

    assert calls(2048) == calls(32)


def test_looking_for_the_model_keeps_no_tensor_alive_and_leaves_the_works_locals_alone():
    def work(keeps_locals):
        model = {"policy": small()}
        optimizer = torch.optim.SGD(model["policy"].parameters(), lr=0)
        kept, output = locals() if keeps_locals else {"model": model}, model["policy"](torch.ones(4))
        output.sum().backward()
        optimizer.step()
        gone = weakref.ref(output)
        del output
        assert kept["model"] is model
        assert keeps_locals or gone() is None

    for keeps_locals in (False, True):
        assert training_of(functools.partial(work, keeps_locals))["set_up"]["parameters"] == 25


def test_inference_in_which_no_step_ends_keeps_little():
    with gc.profile():
        assert sum(1 for _ in DataLoader(torch.ones(10_000))) == 10_000
        tracker = followers()[-1].tracker
        assert len(tracker.edges) <= MAX_QUEUED + 1
        assert len(tracker._timeline._batches) <= MAX_MICRO_BATCHES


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
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    with beneath_torch(ScriptedGpu(index=3)):
        assert str(TrainingGpu(torch, Tracker(0)).follow_weights(torch.device("cpu"))) == device


def test_flops_follow_the_mean_batch_and_not_the_first_nor_a_skipped_step():
    def work():
        model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        lengths = [101] + [10] * 89 + [1] * 10
        batches = [{"input_ids": torch.zeros(1, length, dtype=torch.long)} for length in [1, *lengths]]
        for step, batch in enumerate(DataLoader(batches, batch_size=None)):
            model(batch["input_ids"]).sum().backward()
            if step not in (1, 2):  # as a GradScaler skips
                optimizer.step()

    assert training_of(work)["flops_per_step"] == pytest.approx(6 * 4 * 10, rel=0.01)
