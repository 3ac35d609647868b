"""The hook that finds a model's calls changes nothing that torch does with the model."""

import copy
import io
import pickle
import sys

import pytest
import torch
from torch import nn

import gpucal_flow as gc
from gpucal_flow.workload.internals import CALL_SLOT
from tests.support.scripted_gpu.device import FakeTime, ScriptedGpu
from tests.support.scripted_gpu.loop import profiled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ONES = torch.ones(2, 4)


class Layer(nn.Module):
    """As transformers' layers are. The compiler cannot take its short cut from the call to `forward`."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def __call__(self, *arguments):
        return super().__call__(*arguments)

    def forward(self, values):
        return self.inner(values)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), Layer())

    def forward(self, values):
        return self.layers(values)


@pytest.fixture(autouse=True)
def no_autograd_and_a_fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch._dynamo.utils.counters.clear()


def batches(watch):
    training = watch.result.to_dict()["training"]
    assert not training or training["gap"] is None
    return training["count"] if training else 0


def to_onnx(model):
    pytest.importorskip("onnx")
    torch.onnx.export(model, (ONES,), file := io.BytesIO(), dynamo=False)
    return file.getvalue()


def to_onnx_by_export(model):
    pytest.importorskip("onnxscript")
    return [node.op_type for node in torch.onnx.export(model, (ONES,), dynamo=True, verbose=False).model.graph]


def kinds(scripted):
    return [node.kind() for node in scripted.inlined_graph.nodes()]


TOOLS = {
    "jit.trace": lambda model: kinds(torch.jit.trace(model, ONES, check_trace=False)),
    "jit.script": lambda model: kinds(torch.jit.script(model)),
    "strict export": lambda model: torch.export.export(model, (ONES,), strict=True).graph_module.code,
    "export": lambda model: torch.export.export(model, (ONES,), strict=False).graph_module.code,
    "fx": lambda model: torch.fx.symbolic_trace(model).code,
    "onnx": to_onnx,
    "onnx by export": to_onnx_by_export,
    "vmap": lambda model: torch.vmap(model)(ONES).tolist(),
    "pickle": lambda model: sorted(vars(pickle.loads(pickle.dumps(model)))),
    "deepcopy": lambda model: sorted(vars(copy.deepcopy(model))),
    "swap_tensors": lambda model: torch.utils.swap_tensors(model.layers[0].weight, nn.Parameter(torch.ones(4, 4))),
    "its members": lambda model: (sorted(vars(model)), getattr(model, CALL_SLOT), dict(model._forward_hooks)),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("has_trained", [False, True], ids=["inferring", "training"])
def test_tools_give_what_they_give_unwatched_and_make_no_batch(tool, has_trained):
    def results():
        model = Model().eval()
        outputs = [model(ONES).tolist() for _ in range(5)]
        if has_trained:
            torch.optim.SGD(model.parameters(), lr=0).step()
        return outputs, TOOLS[tool](model)

    alone = results()
    with gc.profile() as watch:
        assert results() == alone
    assert batches(watch) == (1 if has_trained else 5)
    assert (vars(nn.Module)[CALL_SLOT], CALL_SLOT in vars(Model)) == (None, False)


def in_place(model, **options):
    model.compile(**options)
    return model


def only_its_layers(model, **options):
    model.layers = torch.compile(model.layers, **options)
    return model


def in_a_function(model, **options):
    return torch.compile(lambda values: model(values), **options)


@pytest.mark.parametrize("compile_it", [torch.compile, in_place, only_its_layers, in_a_function])
@pytest.mark.parametrize("is_warm", [False, True], ids=["compiled inside", "compiled before"])
def test_a_model_is_compiled_once_and_whole_wherever_a_watch_begins_and_ends(compile_it, is_warm):
    graphs, model, eager = [], Model().eval(), nn.Linear(4, 1).eval()
    model.layers[0].register_forward_hook(lambda *_: None)
    expected = model(ONES)
    compiled = compile_it(model, backend=lambda graph, _: (graphs.append(graph), graph.forward)[1], fullgraph=True)
    if is_warm:
        compiled(ONES)
    with gc.profile() as watch:
        for _ in range(8):
            output = compiled(ONES)
            assert torch.equal(output, expected)
            eager(output)
    compiled(ONES)
    assert (len(graphs), sum(torch._dynamo.utils.counters["graph_break"].values())) == (1, 0)
    if compile_it is in_a_function:  # whose calls are in the graph
        assert batches(watch) == 0
    else:
        set_up = watch.result.to_dict()["training"]["set_up"]
        assert (batches(watch), set_up["compiled"], set_up["precision"]) == (8, True, None)


def test_a_model_whose_graph_breaks_has_the_same_graphs_and_one_batch_a_call():
    def graphs():
        torch.compiler.reset()
        seen, model = [], Model().eval()
        model.layers[2].forward = torch.compiler.disable(model.layers[2].forward)
        compiled = torch.compile(model, backend=lambda graph, _: (seen.append(graph.code), graph.forward)[1])
        return [compiled(ONES).tolist() for _ in range(6)], seen, dict(torch._dynamo.utils.counters.pop("frames"))

    alone = graphs()
    with gc.profile() as watch:
        assert graphs() == alone
    assert batches(watch) == 6


def test_a_model_that_was_called_in_the_watch_compiles_as_it_does_unwatched():
    def graphs():
        torch.compiler.reset()
        seen, layer = [], Layer().eval()
        layer(ONES)
        outer = nn.Sequential(layer)
        torch.compile(outer, backend=lambda graph, _: (seen.append(graph.code), graph.forward)[1], fullgraph=True)(ONES)
        return seen

    alone = graphs()
    with gc.profile():
        assert graphs() == alone != []


@pytest.mark.parametrize(
    "made",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, ONES),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (ONES,)).module(),
        lambda model: nn.LazyLinear(4),
    ],
    ids=["scripted", "traced", "fx", "exported", "lazy"],
)
def test_what_those_tools_make_has_batches_too(made):
    model = made(Model().eval())
    with gc.profile() as watch:
        for _ in range(6):
            model(ONES)
    assert batches(watch) == 6


def test_a_capture_gets_no_event_and_is_no_batch():
    gpu, model = ScriptedGpu(FakeTime()), Model().eval()
    with profiled(gpu) as watch:
        for is_captured in (False, False, True, False):
            gpu.is_capturing = is_captured  # in which the scripted GPU refuses events and waits
            model(ONES)
    assert batches(watch) == 3


def test_a_class_that_is_pickled_by_value_takes_nothing_of_ours():
    model = Model()
    with gc.profile():
        model(ONES)
        torch.optim.SGD(model.parameters(), lr=0).step()
        assert pickle.loads(pickle.dumps(vars(Model)[CALL_SLOT])) is None


@pytest.mark.parametrize("question", [1, 2])
def test_a_timeout_that_strikes_within_the_hook_leaves_the_model_usable(question):
    model, asked = Model().eval(), []

    def strike(frame, event, _):  # where Python would run a signal's handler
        if event == "call" and frame.f_code.co_name == "__get__" and (asked.append(1) or len(asked) == question):
            raise TimeoutError

    expected = model(ONES).tolist()
    with gc.profile() as watch:
        sys.setprofile(strike)
        try:
            with pytest.raises(TimeoutError):
                model(ONES)
        finally:
            sys.setprofile(None)
        assert [model(ONES).tolist() for _ in range(3)] == [expected] * 3
    assert batches(watch) == 3


def test_nested_watches_each_count_their_own_and_an_error_passes_through():
    model = Model().eval()
    with gc.profile() as outer:
        with gc.profile() as inner:
            [model(ONES) for _ in range(3)]
        for values in (ONES, torch.ones(5, 3), ONES):
            try:
                model(values)
            except RuntimeError as error:
                failed = error
    assert "shapes cannot be multiplied" in str(failed)
    assert (batches(inner), batches(outer)) == (3, 4)
    assert outer.result.to_dict()["training"]["ranks"][0]["batch_shapes"]["largest"] == [5, 3]
