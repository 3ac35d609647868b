"""Reads a stack: which frame is the user's own, and which library call it is in.

A task's children import this while their work runs, so it imports little.
"""

import dis
import functools
import os
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

MAX_FRAMES = 256
# Installed packages, and code that they write or fetch: Inductor's and Triton's caches, and a Hub model's own.
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "metaflow_extensions", ".triton", "transformers_modules")
_GENERATED = ("<frozen", "<eval_with_key>", "<__array_function__", "<attrs ")
# Ours and Metaflow's travel in a code package, beside the user's files.
_LIBRARIES = ("os", "gpucal_flow", "metaflow")
# In a call, the stack entries that are not arguments, less its result.
_CALLS = {"PRECALL": 0, "CALL_FUNCTION": 0, "CALL_FUNCTION_KW": 0, "CALL_METHOD": 1, "CALL": 1, "CALL_KW": 1}
_CALLS["CALL_FUNCTION_EX"] = int(sys.version_info >= (3, 11))
# Disassembling takes about a millisecond for each KiB.
_MAX_CODE_BYTES = 32 * 1024


class FrameCopy(NamedTuple):
    """A frame without its variables. The frame itself would keep their tensors and files after its call returned."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_lasti: int


Stack = list[FrameCopy]
"""The innermost frame first."""


class UserLine(NamedTuple):
    """The deepest frame of the user's own code in a stack."""

    path: str
    line: int
    function: str
    call: str | None
    """The library call beneath it, such as "time.sleep" or "torch.serialization.load"."""

    @property
    def file(self) -> str:
        return file_name(self.path)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """That frame and its callers, up to MAX_FRAMES."""
    for _ in range(MAX_FRAMES):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def is_user_code(frame: FrameType | FrameCopy) -> bool:
    if frame.f_code.co_filename == "<string>":  # `python -c` is the user's, but not what multiprocessing starts
        names = frame.f_code.co_names
        return module_of(frame) == "__main__" and not any(name.startswith("multiprocessing.") for name in names)
    return is_user_file(frame.f_code.co_filename)


def is_user_file(path: str) -> bool:
    """Whether it is neither Python's own, nor an installed package's, nor written by one."""
    *folders, name = path.split(os.sep)  # noqa: PTH206
    if folders[-1:] == ["bin"] and "." not in name:  # a command, such as torchrun
        return False
    if name.endswith((".pyx", ".pxi")):  # a compiled library's frame in a traceback, whose path is its builder's
        return False
    if any(lib in ("lib", "lib64") and one.startswith("python3.") for lib, one in pairwise(folders)):  # any Python's
        return False
    if any(folder in _LIBRARY_FOLDERS or folder.startswith("torchinductor_") for folder in folders):
        return False
    files = (getattr(sys.modules.get(library), "__file__", None) for library in _LIBRARIES)
    return not path.startswith((*_GENERATED, *(file.rpartition(os.sep)[0] + os.sep for file in files if file)))


def file_name(path: str) -> str:
    """What is stored of a path: the file's name alone, since its folder may name a person."""
    return path.rpartition(os.sep)[2]


def module_of(frame: FrameType | FrameCopy) -> str:
    name = dict.get(frame.f_globals, "__name__")
    return name if type(name) is str else ""


def name_of(frame: FrameCopy) -> str:
    """Its module and function, such as "socket.SocketIO.readinto". Python 3.10 does not give the class."""
    code = frame.f_code
    return f"{module_of(frame)}.{getattr(code, 'co_qualname', code.co_name)}"


def line_at(frame: FrameCopy) -> int:
    """The line of its instruction, or of the last before it that has one: a loop's jump may have none."""
    line = frame.f_code.co_firstlineno
    for start, _, number in frame.f_code.co_lines():
        if start > frame.f_lasti:
            break
        line = number or line
    return line


def callee_at(frame: FrameCopy) -> str | None:
    """The name of what its instruction calls, such as "time.sleep" or "loss.item". None if it is no plain call.

    Compiled functions have no frames, so this is read from the caller's bytecode. No code of the work's is run.
    """
    before = [one for one in _instructions(frame.f_code) if one.offset <= frame.f_lasti]
    before = [one for one in before if one.opname not in ("EXTENDED_ARG", "KW_NAMES")]
    if before[-2:-1] and before[-2].opname == "PRECALL":
        before.pop()
    if not before or (call := before.pop()).opname not in _CALLS:
        return None
    arguments = -dis.stack_effect(call.opcode, call.arg) - _CALLS[call.opname]
    while before and (arguments > 0 or before[-1].opname == "PUSH_NULL"):
        if (one := before.pop()).is_jump_target:  # a conditional argument
            return None
        arguments -= dis.stack_effect(one.opcode, one.arg)
    names: list[str] = []
    while before and before[-1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        names.insert(0, before.pop().argval)
    if before and before[-1].opname.startswith("LOAD_") and before[-1].opname != "LOAD_CONST":
        root = before[-1].argval
        names[:0] = [_imported_as(frame, root)] if type(root) is str else []
    return ".".join(names) or None


def names_on(frame: FrameCopy, first_line: int, last_line: int) -> set[str]:
    """The variables and attributes that those lines of its function read."""
    code = frame.f_code
    ranges = [range(start, end) for start, end, line in code.co_lines() if line and first_line <= line <= last_line]
    loads = (one for one in _instructions(code) if one.opname.startswith("LOAD_") and one.opname != "LOAD_CONST")
    return {one.argval for one in loads if any(one.offset in offsets for offsets in ranges)}


@functools.lru_cache(maxsize=8)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code)) if len(code.co_code) <= _MAX_CODE_BYTES else []


def _imported_as(frame: FrameCopy, name: str) -> str:
    """The full name of a module or a compiled function, such as "numpy" for `np`."""
    value = dict.get(frame.f_globals, name)
    if type(value) is ModuleType:
        return str(vars(value).get("__name__", name))
    if type(value) is BuiltinFunctionType and value.__module__:
        return f"{value.__module__}.{value.__name__}"
    return name
