"""Every private torch name that we use. If one has moved, phases become a gap and the training goes on."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

# What a moved name looks like. Not Exception: a timeout's signal handler may raise while one of our hooks runs.
FAULTS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
COMPILER = "torch._dynamo"
# What writes a checkpoint: (module, class, function). One that has moved or is not loaded is passed over.
# These are methods and inner functions, so that `from torch import save` is timed too, and still pickles.
SAVERS = (
    ("torch.serialization", None, "_save"),
    ("torch.distributed.checkpoint.state_dict_saver", None, "_save_state_dict"),
    ("safetensors.torch", None, "serialize_file"),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("transformers.trainer", "Trainer", "_save_checkpoint"),
    ("transformers.trainer", "Trainer", "save_model"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
    ("accelerate.accelerator", "Accelerator", "save_state"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "save_checkpoint"),
)
# What computes gradients, for `torch.autograd.grad` too.
DIFFERENTIATE = ("torch.autograd", None, "_make_grads")
# What compiled code calls before its guards are checked or anything is traced. Uncompiled code passes it None.
# The first that this torch has.
COMPILED_ENTRY = (
    "torch._dynamo.eval_frame",
    None,
    ("_callback_from_stance", "_maybe_set_eval_frame", "set_eval_frame"),
)
GENERATE = ("transformers.generation.utils", "GenerationMixin", ("generate",))
# A module's call runs the first of these, which `Module.compile()` sets, and if that is None the second.
CALL_SLOT, PLAIN_CALL = "_compiled_call_impl", "_call_impl"


def owner_of(module: str, kind: str | None, name: str) -> Any:
    """The module or class that has that function, or None if it has moved or is not loaded."""
    owner = getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
    return owner if owner and name in vars(owner) else None


def call_slot_reader(torch: Any) -> CodeType | None:
    """The code that reads CALL_SLOT for a module's call. None if this torch has none."""
    code: CodeType | None = getattr(getattr(torch.nn.Module, "_wrapped_call_impl", None), "__code__", None)
    return code if code and CALL_SLOT in code.co_names and PLAIN_CALL in code.co_names else None


def arguments_of_call(frame: FrameType) -> list[Any]:
    """From a frame of that code."""
    variables = frame.f_locals
    return [*variables["args"], *variables["kwargs"].values()]


def is_traced_by_compiler(torch: Any) -> Callable[[], bool]:
    """Returns a function that gives False when it is run, and that the compiler reads as True."""
    return getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling  # type: ignore[no-any-return]


def is_under_compiler(torch: Any) -> Callable[[], bool]:
    """Returns a function that gives True within compiled code, where what we call could be compiled too."""
    is_traced, swap_callback = is_traced_by_compiler(torch), torch._C._dynamo.eval_frame.set_eval_frame

    def is_under_it() -> bool:
        if is_traced():
            return True
        swap_callback(callback := swap_callback(None))
        return callback is not None

    return never_compiled(is_under_it)


def is_being_traced(torch: Any) -> bool:
    """Whether modules are being called by fx, export, the compiler, torch.jit.trace or torch.func, to trace them."""
    by_fx = sys.modules.get("torch.fx._symbolic_trace")
    return bool(
        getattr(by_fx, "_is_fx_tracing_flag", False)
        or getattr(torch.compiler, "_is_compiling_flag", False)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def autocast_dtype(torch: Any) -> Any:
    """That of the autocast which is on, or None."""
    if not hasattr(torch, "get_autocast_dtype"):  # before 2.4
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return next((torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)


def may_be_a_model(module: Any) -> bool:
    """Not a leaf without weights, nor one of the copies that DataParallel calls on threads of its own."""
    members = module.__dict__  # a traced module has neither table there
    return bool(members.get("_modules", True) or members.get("_parameters")) and "_is_replica" not in members


def weights_in(torch: Any, module: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each weight that holds numbers, or will, with its layer and its name there."""
    for _, layer in torch.nn.Module.named_modules(module):
        for name, weight in layer._parameters.items():
            if weight is not None and not weight.is_meta and type(weight).__name__ != "FakeTensor":
                yield layer, name, weight


def weight_of(layer: Any, name: str) -> Any:
    weights = layer._parameters
    return weights[name] if name in weights else None  # noqa: SIM401  # a scripted module's has no `get`


def version_of(weight: Any) -> int | None:
    """It rises when the weight is written to. None if it was made in inference mode, or is yet to be made."""
    with contextlib.suppress(RuntimeError, ValueError):
        return int(weight._version)
    return None


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given, if it made this one."""
    return module._orig_mod if type(module).__name__ == "OptimizedModule" else module


def loader_iterator_class() -> Any:
    return sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter


def loader_batch_size(iterator: Any) -> int:
    """What the DataLoader was asked for, or 0."""
    size = getattr(iterator._index_sampler, "batch_size", None) if iterator._auto_collation else None
    return size if type(size) is int else 0


def backward_pass_id(torch: Any) -> Callable[[], int]:
    """Returns a function that gives -1 outside a backward pass. It knows autograd's own threads too."""
    return torch._C._current_graph_task_id  # type: ignore[no-any-return]


def gradient_dtypes(node: Any) -> list[str] | None:
    """The types of the tensors that an autograd node was made for. None in an early torch."""
    metadata = getattr(node, "_input_metadata", None)
    return None if metadata is None else [str(one.dtype) for one in metadata]


def is_recomputed(node: Any) -> bool | None:
    """Whether an autograd node is under activation checkpointing. None if it saved nothing, or torch does not say."""
    if type(node).__name__.endswith("CheckpointFunctionBackward"):
        return True
    verdict = None
    for name in _saved_names(node.__class__):
        saved = getattr(node, name)
        for one in saved if isinstance(saved, tuple) else (saved,):
            if hasattr(one, "unpack_hook"):
                verdict = verdict or getattr(one.unpack_hook, "__module__", None) == "torch.utils.checkpoint"
    return verdict


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def optimizer_module() -> Any:
    """Its global hooks are documented, but `torch.optim` does not keep it as an attribute."""
    return sys.modules["torch.optim.optimizer"]


def loader_settings(iterator: Any) -> tuple[Any, dict[str, Any]]:
    """The dataset, and the SetUp fields of the DataLoader that made this iterator."""
    workers = int(iterator._num_workers)  # a sweep's may be NumPy's
    return iterator._dataset, {
        "loader_workers": workers,
        "pin_memory": bool(iterator._pin_memory),
        "persistent_workers": bool(iterator._persistent_workers),
        "prefetch_factor": int(iterator._prefetch_factor) if workers else None,
    }


def open_optimizer_steps() -> int:
    """By the stack, because a step that raises never calls its post-hook."""
    source, count = optimizer_module().__file__, 0
    frame: FrameType | None = sys._getframe()
    while frame:
        count += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == source
        frame = frame.f_back
    return count


def hidden_from_compiler(function: Callable[..., Any], *, recursive: bool) -> Callable[..., Any]:
    """What `torch.compiler.disable` does, without the wrapper that would more than double the cost of our hooks.

    That is the fallback, once the compiler is there: using it any sooner would import it, which takes seconds.
    """
    with contextlib.suppress(*FAULTS):
        _skip_frames(function, recursive)
        vars(function)["_torchdynamo_disable"] = True
        return function
    if COMPILER in sys.modules:
        function = sys.modules["torch"].compiler.disable(function, recursive=recursive)
    return function


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler will not start on this function, but may trace through it, so that it breaks no graph."""
    try:
        _skip_frames(function, recursive=False)
    except FAULTS:
        with contextlib.suppress(*FAULTS):
            sys.modules["torch"]._C._dynamo.eval_frame.skip_code(function.__code__)
    return function


def _skip_frames(function: Callable[..., Any], recursive: bool) -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip, as_usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if recursive else as_usual))


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    utils = sys.modules.get(f"{COMPILER}.utils")
    return bool(utils and any(utils.counters.get(kind) for kind in ("frames", "stats")))


def tf32_is_on(torch: Any) -> bool:
    """From 2.9 there are two interfaces, and reading the old one after a use of the new one raises."""
    try:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    except (AttributeError, AssertionError):  # the second is how 2.1 says that it has no such name
        return bool(torch.backends.cuda.matmul.allow_tf32)
