"""Tells its listeners of each outermost call of a module, and of transformers' `generate`.

torch's own hooks will not do: they show in whatever is traced, exported, compiled or pickled. But each call first asks
its module for what `Module.compile()` made, so a descriptor in that place can answer with our wrapper. It answers as
torch would to anyone else, and within another module's call.

It sits on Module itself only while someone looks for new models. Otherwise it sits on the classes found so far, which
costs their layers nothing, and keeps it out of the compiler's guards.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, Protocol

from gpucal_flow.workload import internals
from gpucal_flow.workload.boot.gpucal_import_watch import ImportWatch
from gpucal_flow.workload.internals import CALL_SLOT
from gpucal_flow.workload.patching import Function, patch

MAX_CLASSES = 64
# How often to look for new models again after a compiled one has run. Each time empties Python's method caches.
MAX_SEARCHES = 4


class ModelCall:
    """One outermost call, while it lasts."""

    output: Any = None
    has_returned = False
    is_inspected = False
    """A listener sets it, to have `autocast` looked for within the call too."""
    autocast: Any = None
    """The dtype, if a layer ran under an autocast."""
    is_compiled = False
    is_opaque = False
    """Its layers' calls were not all seen."""
    is_prefilled = False

    def __init__(self, module: Any, arguments: Any, options: Any, caller: FrameType, is_generation: bool) -> None:
        self.module, self.arguments, self.options, self.is_generation = module, arguments, options, is_generation
        self.site = (id(caller.f_code), caller.f_lasti)
        self.followers: list[tuple[CallListener, Any]] = []


class CallListener(Protocol):
    """None of its methods may raise."""

    seeks_models: bool

    def call_began(self, call: ModelCall) -> Any:
        """Returns what `call_ended` is to be given, or None if the module is no model."""

    def call_prefilled(self) -> None: ...

    def wants_call(self, module: Any, caller: FrameType) -> bool:
        """Asked once it seeks no models, so that a training's own calls need no wrapper."""

    def call_ended(self, call: ModelCall, token: Any) -> None: ...


class _ThreadState(threading.local):
    is_quiet = False
    call: ModelCall | None = None
    promised_at = 0
    """torch asks twice: whether there is a wrapper, and then for it. This is the first question's place in its code."""


class _CallSlot:
    """The descriptor, on one class."""

    def __init__(self, owner: type, hook: "CallHook") -> None:
        self._table, self._hook, self._thread, self._is_traced = vars(owner), hook, hook.thread, hook.is_traced

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return None
        if self._is_traced() or (thread := self._thread).is_quiet:
            return module.__dict__.get(CALL_SLOT)
        hook = self._hook
        if promised_at := thread.promised_at:
            thread.promised_at = 0
            if hook.is_second_question(sys._getframe(1), promised_at):
                return MethodType(hook.call_module, module)
        is_wanted = not hook.is_under_compiler() and hook.wants(module, sys._getframe(1))
        # Another thread may take us off the class, but cannot run between this last test and torch's second question.
        if is_wanted and CALL_SLOT in self._table and self._table[CALL_SLOT] is self:
            thread.promised_at = sys._getframe(1).f_lasti
            return True
        return module.__dict__.get(CALL_SLOT)

    def __set__(self, module: Any, compiled: Any) -> None:
        module.__dict__[CALL_SLOT] = compiled

    def __delete__(self, module: Any) -> None:
        del module.__dict__[CALL_SLOT]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle sends a script's classes by value."""
        return type(None), ()


class CallHook:
    """One for the process, since watches may be nested."""

    def __init__(self, torch: Any) -> None:
        self.thread, self.is_traced = _ThreadState(), internals.is_traced_by_compiler(torch)
        self.is_under_compiler = internals.is_under_compiler(torch)
        self._torch, self._base = torch, torch.nn.Module
        self._asker = internals.call_slot_reader(torch)
        self._listeners: tuple[CallListener, ...] = ()
        self._classes: set[type] = set()
        self._holders: set[type] = set()
        self._has_run_compiled, self._searches = False, 0
        self._undo = contextlib.ExitStack()
        internals.never_compiled(_CallSlot.__get__)

    def add(self, listener: CallListener) -> None:
        if not self._asker:
            return
        if not self._listeners:
            self._has_run_compiled, self._searches = False, 0
            self._once_loaded(internals.COMPILED_ENTRY, self._wrap_compiled_entry)
            self._once_loaded(internals.GENERATE, self._wrap_generate)
        self._listeners += (listener,)
        self.place()

    def remove(self, listener: CallListener) -> None:
        self._listeners = tuple(one for one in self._listeners if one is not listener)
        if not self._listeners:
            self._classes = set()
            self._undo.close()
        self.place()

    def place(self) -> None:
        """Moves the descriptors to where they are needed now."""
        is_sought = any(listener.seeks_models for listener in self._listeners)
        wanted = {self._base} if is_sought and not self._has_run_compiled else {*self._classes}
        held, self._holders = self._holders, wanted
        for kind in wanted - held:
            setattr(kind, CALL_SLOT, _CallSlot(kind, self))
        for kind in held - wanted:
            if kind is self._base:
                setattr(kind, CALL_SLOT, None)
            elif CALL_SLOT in vars(kind):
                delattr(kind, CALL_SLOT)

    def is_second_question(self, asker: FrameType, first_at: int) -> bool:
        """It may never have come: a signal handler can raise between the two."""
        return asker.f_code is self._asker and asker.f_lasti != first_at

    def wants(self, module: Any, asker: FrameType) -> bool:
        if asker.f_code is not self._asker:
            return False
        if (call := self.thread.call) is None:
            is_wanted = False
            for listener in self._listeners:
                is_wanted |= listener.seeks_models or listener.wants_call(module, asker)
            return is_wanted and internals.may_be_a_model(module) and not internals.is_being_traced(self._torch)
        if call.is_inspected:
            call.autocast = call.autocast or internals.autocast_dtype(self._torch)
        return call.is_generation and not call.is_prefilled and module is call.module

    def call_module(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        function = module.__dict__.get(CALL_SLOT) or getattr(module, internals.PLAIN_CALL)
        if (call := self.thread.call) is None:
            call = self._begin(module, arguments, options, sys._getframe(2), False)
            try:
                call.output = function(*arguments, **options)
                call.has_returned = True
                return call.output
            finally:
                self._end(call)
        call.is_prefilled = True
        output = function(*arguments, **options)
        self._prefilled(call)
        return output

    def _wrap_generate(self, original: Function) -> Function:
        def wrapper(model: Any, /, *arguments: Any, **options: Any) -> Any:
            if self.is_under_compiler() or self.thread.call or not self._listeners:
                return original(model, *arguments, **options)
            call = self._begin(model, arguments, options, sys._getframe(1), True)
            try:
                call.output = original(model, *arguments, **options)
                call.has_returned = True
                return call.output
            finally:
                self._end(call)

        return wrapper

    def _wrap_compiled_entry(self, original: Function) -> Function:
        """A graph's guards would notice the descriptor on Module come and go, and have it compiled again."""

        def wrapper(callback: Any) -> Any:
            if callback is not None and self._listeners:
                if call := self.thread.call:
                    call.is_compiled = True
                else:  # a compiled function, which may still be running when a model's call within it ends
                    self._searches = MAX_SEARCHES
                if not self._has_run_compiled:
                    self._has_run_compiled, self._searches = True, self._searches + 1
                    self.place()
            return original(callback)

        return wrapper

    def _begin(self, module: Any, arguments: Any, options: Any, caller: FrameType, is_generation: bool) -> ModelCall:
        call, thread = ModelCall(module, arguments, options, caller, is_generation), self.thread
        for listener in self._listeners:
            if (token := listener.call_began(call)) is not None:
                call.followers.append((listener, token))
        if call.followers:
            if type(module) not in self._classes and len(self._classes) < MAX_CLASSES:
                self._classes = self._classes | {type(module)}
            thread.call, thread.is_quiet = call, not (call.is_inspected or is_generation)
        return call

    def _prefilled(self, call: ModelCall) -> None:
        self.thread.is_quiet = True
        for listener, _ in call.followers:
            listener.call_prefilled()

    def _end(self, call: ModelCall) -> None:
        if not call.followers:
            return
        self.thread.call, self.thread.is_quiet = None, False
        call.is_opaque = self._has_run_compiled
        for listener, token in call.followers:
            listener.call_ended(call, token)
        if self._has_run_compiled and self._searches < MAX_SEARCHES:
            self._has_run_compiled = False
            self.place()

    def _once_loaded(
        self, target: tuple[str, str | None, tuple[str, ...]], wrap: Callable[[Function], Function]
    ) -> None:
        module, kind, names = target

        def wrap_it() -> None:
            for name in names:
                if owner := internals.owner_of(module, kind, name):
                    patch(self._undo, owner, name, wrap, is_traced=True)
                    return

        watch = ImportWatch(module, wrap_it)
        self._undo.callback(watch.cancel)
        watch.start()


@functools.cache
def call_hook(torch: Any) -> CallHook:
    return CallHook(torch)
