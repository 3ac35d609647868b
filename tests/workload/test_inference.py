"""Real inference loops, on a scripted GPU whose time passes only when a test says so."""

import contextlib
import copy
import functools
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import gpucal_flow as gc
from gpucal_flow.result import recording_of
from gpucal_flow.workload import internals
from gpucal_flow.workload.calls.readback import Readback
from tests.support.scripted_gpu.beneath_torch import Dispatched, beneath_torch
from tests.support.scripted_gpu.device import FakeTime, ScriptedGpu
from tests.support.scripted_gpu.loop import loader, profiled

ONES = torch.ones(8, 4)


class Net(torch.nn.Module):
    """It launches its kernel and returns at once."""

    def __init__(self, gpu=None, seconds=0.02):
        super().__init__()
        self.layer, self.gpu, self.seconds = torch.nn.Linear(4, 4), gpu, seconds

    def forward(self, values, attention_mask=None):
        if self.gpu:
            self.gpu.launch(self.seconds)
        return self.layer(ONES if attention_mask is not None else values.reshape(-1, 4))


@pytest.fixture
def gpu():
    return ScriptedGpu(FakeTime())


def watched(gpu, work, grad=False):
    with profiled(gpu) as watch, torch.set_grad_enabled(grad):
        work()
    return recording_of(watch.result).training, {one.id: one for one in watch.result.findings if one.topic == "usage"}


def line_of(function, offset):
    return f"test_inference.py:{function.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize("has_loader", [True, False], ids=["DataLoader", "plain loop"])
@pytest.mark.parametrize(
    ("fetch_s", "reads_results", "wait_s"), [(0.05, True, 0.05), (0.05, False, 0.03), (0.01, False, 0)]
)
def test_a_batchs_wait_is_the_time_in_which_the_gpu_had_nothing_queued(gpu, has_loader, fetch_s, reads_results, wait_s):
    model, fetch = Net(gpu).eval(), lambda _: gpu.clock.sleep(fetch_s)

    def work():
        for batch in loader(30, fetch, (8, 4)) if has_loader else ((fetch(0), ONES)[1] for _ in range(30)):
            model(batch)
            if reads_results:
                gpu.synchronize()

    training, found = watched(gpu, work)
    assert (training.kind, training.count, training.clock, training.inference.items) == ("inference", 30, "cuda", 240)
    assert training.phases_s == pytest.approx({"data": wait_s, "forward": 0.02, "other": 0}, abs=1e-5)
    assert training.samples_per_s == pytest.approx(8 / (wait_s + 0.02), rel=1e-3)
    assert training.ranks[0].batch_shapes.count == 30
    assert gpu.waits == 30 * reads_results + 1
    assert {*found} - {"fp32-inference"} == (
        {"input-bound"} | ({"loader-workers"} if has_loader else set()) if wait_s else set()
    )
    if wait_s:
        assert line_of(work, 2) in found["input-bound"].action or has_loader
        assert found["input-bound"].evidence["loader_workers"] == (0 if has_loader else None)


def test_a_starved_loader_is_named_with_its_line_and_workers(gpu):
    def work():
        batches = DataLoader(range(24), batch_size=2, collate_fn=lambda _: (gpu.clock.sleep(0.1), ONES)[1])
        for batch in batches:
            model(batch)

    model = Net(gpu).eval()
    finding = watched(gpu, work)[1]["input-bound"]
    assert finding.title == "Inference waited for data 80% of the time"
    assert finding.evidence["place"] == line_of(work, 1)
    assert ("(now 0)" in finding.action, line_of(work, 1) in finding.action) == (True, True)


def test_gpu_work_between_the_calls_is_no_wait_for_data(gpu):
    model = Net(gpu).eval()
    training, found = watched(gpu, lambda: [(model(ONES), gpu.launch(0.1)) for _ in range(20)])
    assert training.phases_s == pytest.approx({"data": 0, "forward": 0.02, "other": 0.1}, abs=1e-5)
    assert "input-bound" not in found


SHAPES = {
    "two models": lambda first, second: second(first(ONES)),
    "one model twice": lambda first, second: first(ONES) + first(ONES.flip(0)),
    "an ensemble": lambda first, second: [model(ONES) for model in (first, second)],
    "forward called directly": lambda first, second: torch.nn.Sequential(first, second).forward(ONES),
    "a loss and a transform": lambda first, second: torch.nn.MSELoss()(first(torch.nn.ReLU()(ONES)), second(ONES)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_several_calls_in_one_round_of_the_loop_are_one_batch(gpu, shape):
    first, second = Net(gpu).eval(), Net(gpu).eval()
    training, _ = watched(gpu, lambda: [SHAPES[shape](first, second) for _ in range(12)])
    assert (training.count, training.inference.items, training.inference.reloads) == (12, 96, None)
    assert training.phases_s["forward"] == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("inputs", "items"),
    [(torch.ones(4), 1), ([torch.ones(3, 5, 5)] * 6, 6), ({"pixels": torch.ones(7, 2)}, 7), (["a text"], 0)],
    ids=["one item's features", "a detector's images", "a dict", "no tensor"],
)
def test_items_are_counted_by_the_inputs_shape(gpu, inputs, items):
    model = Net().eval()
    model.forward = lambda _: None
    assert watched(gpu, lambda: [model(inputs) for _ in range(3)])[0].inference.items == 3 * items


def four_fetches_at_a_time(batches):
    iterator = iter(batches)
    while group := [*itertools.islice(iterator, 4)]:
        yield from group


LOADER_LOOPS = {
    "three views of each batch": (lambda batches: (view for one in batches for view in (one, -one, 2 * one)), 12, 96),
    "each batch in halves": (lambda batches: (half for one in batches for half in one.split(4)), 24, 96),
    "fetched in groups": (four_fetches_at_a_time, 12, 96),
    "its first batch again and again": (lambda batches: [next(iter(batches))] * 20, 20, 160),
}


@pytest.mark.parametrize("loop", LOADER_LOOPS)
def test_a_loaders_items_count_once_however_often_the_model_sees_them(gpu, loop):
    model, (inputs_from, count, items) = Net(gpu).eval(), LOADER_LOOPS[loop]
    training, _ = watched(gpu, lambda: [model(values) for values in inputs_from(loader(12, size=(8, 4)))])
    assert (training.count, training.inference.items) == (count, items)


@pytest.mark.parametrize("count", [1, 4])
def test_a_run_that_is_all_warm_up_still_has_its_rates(gpu, count):
    model = Net(gpu, seconds=2.0).eval()
    training, _ = watched(gpu, lambda: (gpu.clock.sleep(9), [model(*masked([5, 10], 10)) for _ in range(count)]))
    assert (training.samples_per_s, training.inference.tokens_per_s, training.p50_s) == (1, 7.5, None)


def test_a_loader_that_keeps_up_with_no_workers_gets_no_advice(gpu):
    model, batches = Net(gpu).eval(), loader(20, lambda _: gpu.clock.sleep(0.002), (8, 4))
    assert {*watched(gpu, lambda: [(model(one), gpu.synchronize()) for one in batches])[1]} == {"fp32-inference"}


def test_threads_that_share_a_model_are_all_counted():
    model, all_inside = Net().eval(), threading.Barrier(3)
    model.layer.register_forward_pre_hook(lambda *_: (all_inside.wait(60), None)[1])
    with gc.profile() as watch, ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(model), [ONES] * 30))
    training = recording_of(watch.result).training
    assert (training.count, training.inference.items, training.gap) == (30, 240, None)


def test_marked_steps_stay_the_users(gpu):
    model = Net(gpu).eval()
    training, _ = watched(gpu, lambda: [([model(ONES) for _ in range(2)], gc.step(samples=5)) for _ in range(9)])
    assert (training.kind, training.count, training.p50_s) == ("inference", 9, pytest.approx(0.04))
    assert training.inference.has_marked_steps


def train(model, steps, between=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(steps):
        model.train()(ONES).sum().backward()
        optimizer.step()
        between(step)


@torch.no_grad()
def validate(model, batches=20):
    for _ in range(batches):
        model.eval()(ONES)


def test_validation_before_during_and_after_a_training_leaves_it_a_training(gpu):
    model = Net(gpu)

    def work():
        validate(model)
        train(model, 60, lambda step: step % 20 == 19 and validate(model))

    training, _ = watched(gpu, work, grad=True)
    assert (training.kind, training.count, training.inference, training.set_up.autograd) == ("training", 60, None, None)
    assert training.p50_s == pytest.approx(0.02)
    (region,) = training.regions
    assert (region.name, region.count, region.total_s) == ("evaluation", 3, pytest.approx(1.2, abs=0.01))
    assert training.phases_s["forward"] == pytest.approx(0.02, rel=0.05)
    assert (training.ranks[0].batch_shapes.count, training.ranks[0].stalls.phase) == (20 + 60, "evaluation")


@pytest.mark.parametrize("what", ["a teacher", "rollouts in every step", "a loader's evaluation"])
def test_other_calls_without_autograd_make_no_evaluation_of_their_own(gpu, what):
    model, teacher = Net(gpu), Net(gpu)

    def each_batch():
        for _ in loader(4):
            validate(model, 5)

    between = {
        "a teacher": lambda step: step % 5 or validate(teacher),
        "rollouts in every step": lambda step: validate(model),
        "a loader's evaluation": lambda step: step == 5 and torch.no_grad()(each_batch)(),
    }
    training, _ = watched(gpu, lambda: (validate(model, 1), train(model, 12, between[what])), grad=True)
    assert [region.count for region in training.regions] == [1] * (what == "a loader's evaluation")


@pytest.mark.parametrize(
    "work",
    [
        lambda model: model(ONES),
        lambda model: (validate(model), model.train()(ONES)),
        lambda model: [model(ONES).sum().backward() for _ in range(20)],
        lambda model: [torch.autograd.grad(model(ONES).sum(), [*model.parameters()]) for _ in range(20)],
    ],
    ids=["a forward pass", "one after a validation", "accumulation", "gradients by hand"],
)
def test_what_may_come_before_a_first_step_is_no_inference(work):
    with gc.profile() as watch:
        work(Net())
    assert watch.result.to_dict()["training"] is None


def masked(lengths, width):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return mask.clone(), mask


@pytest.mark.parametrize(
    ("batch", "share", "length"),
    [
        (lambda step: masked([10, 30], 100), 0.8, 100),
        (lambda step: masked([10 + step % 2 * 10, 0, 0, 0], 10 + step % 2 * 10), 0.75, None),
        (lambda step: masked([18, 20], 20), 0.05, 20),
    ],
    ids=["to a fixed length", "to the longest", "healthy"],
)
def test_padding_is_read_from_the_masks_with_no_wait(gpu, batch, share, length):
    model, batches = Net(gpu).eval(), [batch(step) for step in range(40)]
    with (mode := Dispatched(gpu, 1e30)), mode.blocking_calls():
        training, found = watched(gpu, lambda: [model(*one) for one in batches])
    seen, real = training.inference, sum(int(mask.sum()) for _, mask in batches)
    assert (seen.padding_share, seen.padded_length, seen.tokens, gpu.waits) == (share, length, real, 1)
    assert seen.tokens_per_s == pytest.approx(real / 40 / 0.02, rel=0.02)
    if share < 0.1:
        assert "padding-waste" not in found
    else:
        finding = found["padding-waste"]
        assert (finding.status, finding.evidence["padding_share"]) == ("warn", share)
        assert ("max_length" in finding.action) == bool(length)


IDS, MASK = masked([10, 5, 3, 2], 10)
MASKS = {
    "booleans": ({"attention_mask": MASK.bool()}, 0.5),
    "ones and zeros as floats": ({"attention_mask": MASK.float()}, 0.5),
    "a tokenizer's, by another name": ({"mask": MASK}, 0.5),
    "additive": ({"attention_mask": MASK.float().log()}, None),
    "True on the padding": ({"attention_mask": MASK == 0}, None),
    "causal": ({"attention_mask": torch.ones(10, 10, dtype=torch.long).tril()}, None),
    "of the tokens to predict": ({"mask": MASK.bool()}, None),
}


@pytest.mark.parametrize("kind", MASKS)
def test_only_a_mask_of_the_real_tokens_is_read_as_one(gpu, kind):
    model, (options, share) = Net().eval(), MASKS[kind]
    model.forward = lambda ids, **_: None
    training, found = watched(gpu, lambda: [(model(IDS, **options), gpu.launch(0.01)) for _ in range(12)])
    assert (training.inference.padding_share, "padding-waste" in found) == (share, bool(share))


def test_masks_that_come_too_fast_to_read_still_count(gpu):
    model, lengths = Net().eval(), [10] * 50 + [2] * 150
    training, _ = watched(gpu, lambda: [model(*masked([length], 10)) for length in lengths])
    assert (training.inference.padding_share, training.inference.tokens) == (0.6, sum(lengths))


def test_a_tensor_on_the_gpu_is_read_only_once_the_gpu_has_got_there(gpu):
    read, on_the_gpu = [], property(lambda _: torch.device("cuda", 0))
    with beneath_torch(gpu), mock.patch.object(torch.Tensor, "device", on_the_gpu):
        readback = Readback(torch.cuda)
        gpu.launch(1.0)
        readback.ask(torch.tensor(7), read.append)
        readback.read()
        assert read == []
        gpu.clock.sleep(1.0)
        with gpu.capturing():
            readback.read()
        readback.read()
    assert (read, gpu.waits) == ([7], 0)


@pytest.mark.parametrize("twin", [None, "no_grad", "inference_mode", "frozen", "saliency"])
def test_autograd_that_nothing_uses_is_found(gpu, twin):
    model, values = Net(gpu).eval().requires_grad_(twin != "frozen"), ONES.clone().requires_grad_(twin == "saliency")

    def work():
        with getattr(torch, twin or "", contextlib.nullcontext)():
            for _ in range(12):
                output = model(values)
                if twin == "saliency":
                    torch.autograd.grad(output.sum(), values)

    training, found = watched(gpu, work, grad=True)
    assert (training.kind, "autograd-on" in found) == ("inference", twin is None)
    assert twin or line_of(work, 3) in found["autograd-on"].action


def test_a_model_that_was_left_in_training_mode_is_an_inference_too(gpu):
    model = Net(gpu)
    assert "autograd-on" in watched(gpu, lambda: [model(ONES) for _ in range(12)], grad=True)[1]


@pytest.mark.parametrize(
    ("how", "precision"),
    [("plain", "fp32"), ("autocast", "bf16-mixed"), ("autocast inside", "bf16-mixed"), ("weights", "bf16")],
)
def test_the_precision_is_that_of_the_calls(gpu, how, precision):
    autocast = torch.autocast("cpu", dtype=torch.bfloat16)
    dtype = torch.bfloat16 if how == "weights" else torch.float32
    call = model = Net(gpu).eval().to(dtype)
    if how == "autocast inside":
        model.forward = autocast(lambda values: Net.forward(model, values).float())
    elif how == "autocast":
        call = autocast(lambda values: model(values))
    training, found = watched(gpu, lambda: [call(ONES.to(dtype)) for _ in range(12)])
    assert (training.set_up.precision, "fp32-inference" in found) == (precision, precision == "fp32")


@pytest.mark.parametrize(
    "how", ["built", "unpickled", "unpickled and kept", "in place", "a sweep over checkpoints", "once"]
)
def test_a_model_that_is_loaded_again_and_again_is_found(gpu, how):
    kept = Net().eval()
    state = copy.deepcopy(kept.state_dict())

    def load():
        model = copy.deepcopy(kept) if how.startswith("unpickled") else kept
        if how in ("built", "a sweep over checkpoints"):
            model = Net()
        if how in ("built", "in place"):
            model.load_state_dict(state)
        if how != "once":
            gpu.clock.sleep(0.5)
        if how == "unpickled and kept":
            model.cycle = [model]
        return model.eval()

    def work():
        for _ in range(12):
            load()(ONES)
            gpu.clock.sleep(0.001)

    training, found = watched(gpu, work)
    assert training.count == 12
    assert {*found} - {"fp32-inference"} == (
        set() if how in ("once", "a sweep over checkpoints") else {"model-reloaded"}
    )
    if finding := found.get("model-reloaded"):
        place = line_of(work, 2) if how == "in place" else line_of(load, 3 if how == "built" else 1)
        assert finding.evidence == {"loads": 12, "seconds": pytest.approx(11 * 0.501), "place": place}


def tiny(kind):
    if kind == "gpt2":
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=1, eos_token_id=1)
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 16}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


@pytest.mark.parametrize(("kind", "prefill_s"), [("gpt2", 0.1), ("t5", 0.11)])
def test_generate_is_one_batch_of_prefill_and_decode(gpu, kind, prefill_s):
    model, (ids, mask) = tiny(kind), masked([10, 8], 10)
    table = model.get_input_embeddings() if kind == "gpt2" else model.encoder.embed_tokens
    for one in {table, table if kind == "gpt2" else model.decoder.embed_tokens}:
        one.register_forward_hook(lambda _, inputs, output: (gpu.launch(0.01 * inputs[0].shape[1]), None)[1])
    generate = functools.partial(type(model).generate, model, max_new_tokens=5, min_new_tokens=5, pad_token_id=0)
    alone = generate(ids, attention_mask=mask)
    gpu.synchronize()

    def work():
        for _ in range(6):
            assert torch.equal(model.generate(ids, attention_mask=mask, **generate.keywords), alone)

    training, _ = watched(gpu, work)
    made = training.inference.generation
    assert (training.count, training.inference.items, training.inference.tokens) == (6, 12, 6 * (18 + 10))
    assert (made.calls, made.prompt_tokens, made.new_tokens) == (6, 6 * 18, 60)
    assert (made.prefill_s, made.decode_s, made.decode_tokens_per_s) == pytest.approx((6 * prefill_s, 6 * 0.04, 200))


def test_a_pipeline_is_followed_and_known_by_its_name(gpu, tmp_path):
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"])}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=6, **sizes)).eval()
    classify = transformers.pipeline("text-classification", model, tokenizer=transformers.BertTokenizer(vocabulary))

    def work():
        classify(["a", "a " * 18] * 24, batch_size=4)

    training, _ = watched(gpu, work)
    assert (training.count, training.inference.items, training.inference.tokens) == (12, 48, 24 * (3 + 20))
    set_up = training.set_up
    assert (set_up.trainer, set_up.batch_size, set_up.loader_workers, set_up.autograd) == ("pipeline", 4, 0, False)
    assert training.inference.place == line_of(work, 1)


def test_children_that_infer_side_by_side_are_one_job(gpucal, tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, torch\n"
        "def score(meeting):\n"
        "    model = torch.nn.Linear(4, 4).requires_grad_(False)\n"
        "    transform = torch.nn.Linear(4, 4).requires_grad_(False)\n"
        "    for batch in torch.utils.data.DataLoader(range(20), collate_fn=lambda _: transform(torch.ones(8, 4)),"
        " num_workers=1):\n"
        "        model(batch), meeting.wait()\n"
        "forks = multiprocessing.get_context('fork')\n"
        "children = [forks.Process(target=score, args=(meeting,)) for meeting in [forks.Barrier(2)] * 2]\n"
        "[child.start() for child in children], [child.join() for child in children]\n"
    )
    done = gpucal("run", "--out", "p.json", "--", sys.executable, "job.py")
    assert done.returncode == 0, done.stderr
    training = recording_of(gc.load(tmp_path / "p.json")).training
    assert (training.kind, training.count, training.inference.items, len(training.ranks)) == ("inference", 20, 320, 2)
    assert training.samples_per_s == pytest.approx(sum(rank.samples_per_s for rank in training.ranks))
    assert training.set_up.loader_workers == 1


def test_neither_a_model_nor_its_tensors_are_kept_alive():
    with gc.profile():
        model, values = Net(), ONES.clone()
        gone = [weakref.ref(one) for one in (model, values, model(values))]
        del model, values
        assert [one() for one in gone] == [None] * 3


def test_a_fault_in_following_the_calls_is_a_gap_and_spares_a_training(monkeypatch):
    monkeypatch.setattr(internals, "version_of", lambda weight: weight._renamed)
    with gc.profile() as inference:
        validate(Net())
    with gc.profile() as training:
        train(Net(), 5)
    assert "_renamed" in inference.result.to_dict()["training"]["gap"]
    assert [training.result.to_dict()["training"][key] for key in ("count", "gap")] == [5, None]
