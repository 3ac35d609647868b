"""Every private torch name that we use. If one has moved, phases become a gap and the training goes on."""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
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


def loader_iterator_class() -> Any:
    return sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter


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
    torch = sys.modules["torch"]
    with contextlib.suppress(*FAULTS):
        frames = torch._C._dynamo.eval_frame
        skip, as_usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(skip, skip if recursive else as_usual)
        )
        vars(function)["_torchdynamo_disable"] = True
        return function
    if COMPILER in sys.modules:
        function = torch.compiler.disable(function, recursive=recursive)
    return function


def is_compiling(torch: Any) -> bool:
    """Before 2.3 only the compiler itself says so."""
    ask = getattr(torch.compiler, "is_compiling", None) or getattr(sys.modules.get(COMPILER), "is_compiling", bool)
    return bool(ask())


def autocast_dtype(torch: Any, device_type: str | None) -> Any:
    """None outside an autocast. Before 2.4 each kind of device has functions of its own."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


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
