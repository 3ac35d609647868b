"""Lets a task read this process's stacks, even while the work holds the GIL. Linux only.

A thread sleeps in `sigwait`. WAKE makes it write every stack to a file with no name. If it cannot get the GIL, DUMP
makes faulthandler's C handler write them. Both signals are sent to that thread alone, so no thread of the work is
interrupted. faulthandler's one timer is left to the user. `watchdog/stack_requests.py` is the other end.

It is also loaded as a top-level module at the start of each child, so it imports only what is built in or loaded.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` would import enum
import _thread
import faulthandler
import os
import sys

TYPE_CHECKING = False  # `typing` would add milliseconds to the start of every child
if TYPE_CHECKING:
    from threading import Thread

NAME = "gpucal-stacks"
"""The file's name goes on with the ids of our thread and of the work's."""
STACKS, WITH_COLLECTIVES = b"S\n", b"C\n"
"""A request is the file's only content."""
FACTS, RECORDER, END = b"\nfacts ", b"\nrecorder ", b"\nend\n"
# Below the numbers of `processes/descriptors.py`, and as unlikely to be reached by the work.
_ROOM, _MAX_NUMBER = 80, 1024
_STOP_S = 1.0
WAKE, DUMP = 57, 58
"""Real-time signals that nothing is known to use. Go's runtime and sockets use SIGURG, and schedulers SIGUSR1."""
_start_thread = _thread.start_new_thread

_users = 0
_responder: _Responder | None = None


def start() -> bool:
    """Returns False if it could not, as where the work, or another copy of this module, has a use for DUMP."""
    global _users, _responder
    _users += 1
    is_a_thread = isinstance(_start_thread, type(len))  # gevent's would be a greenlet, and stop all the others
    if _responder is None and sys.platform == "linux" and is_a_thread and not signal.getsignal(DUMP):
        try:
            _responder = None if is_caught("self", DUMP) else _Responder()
        except (OSError, RuntimeError, ImportError):
            return False
    return _responder is not None


def stop() -> None:
    """Undo one `start`."""
    global _users, _responder
    _users -= 1
    if _responder and not _users:
        responder, _responder = _responder, None
        responder.end_thread()
        responder.close()


def is_caught(process: int | str, number: int) -> bool | None:
    """Whether the process has a handler for the signal, in Python or in C. None if a sandbox does not say."""
    with open(f"/proc/{process}/status", "rb") as status:  # noqa: PTH123
        masks = [line.split()[1] for line in status if line.startswith(b"SigCgt")]
    return bool(int(masks[0], 16) >> (number - 1) & 1) if masks else None


def _after_fork() -> None:
    global _users, _responder
    if _responder:
        _responder.close()
        _responder, caller = None, sys._getframe().f_back
        if not caller or caller.f_code.co_name != "_execute_child":  # subprocess's, which calls exec next
            _users -= 1
            start()


class _Responder:
    def __init__(self) -> None:
        self._number, self._identity, self._is_ending = -1, (0, 0), False
        self._turn = _thread.allocate_lock()  # released when the thread has begun, and when it has ended
        self._turn.acquire()
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        before = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - faults - {DUMP})
        try:
            self._thread = _start_thread(self._serve, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self._turn.acquire()
        try:
            self._number = _nameless_file(f"{NAME}-{self._tid}-{_thread.get_ident():x}")
            self._identity = _identity(self._number)
            faulthandler.register(DUMP, self._number, all_threads=True)
        except BaseException:
            self.end_thread()
            raise

    def end_thread(self) -> None:
        self._is_ending = True
        signal.pthread_kill(self._thread, WAKE)
        self._turn.acquire(timeout=_STOP_S)

    def close(self) -> None:
        if signal.getsignal(DUMP) == signal.SIG_DFL:  # or we would remove a handler that the work has set
            faulthandler.unregister(DUMP)
        if self._has_its_file():
            os.close(self._number)

    def _serve(self) -> None:
        self._tid = _thread.get_native_id()
        self._turn.release()
        while signal.sigwait([WAKE]) and not self._is_ending:
            try:  # noqa: SIM105
                self._answer()
            except OSError:
                pass
        signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP])  # its handler is about to go
        self._turn.release()

    def _answer(self) -> None:
        if not self._has_its_file():
            return
        request = os.pread(self._number, len(STACKS), 0)
        faulthandler.dump_traceback(self._number, all_threads=True)
        rest = FACTS + _facts().encode() + (_flight_records() if request == WITH_COLLECTIVES else b"") + END
        if self._has_its_file():
            os.write(self._number, rest)

    def _has_its_file(self) -> bool:
        """The work may close every descriptor, and be given the same number."""
        try:
            return _identity(self._number) == self._identity
        except OSError:
            return False


def _identity(number: int) -> tuple[int, int]:
    status = os.fstat(number)
    return status.st_dev, status.st_ino


def _nameless_file(name: str) -> int:
    """Open for appending. The task finds it by `name` among this process's descriptors."""
    import fcntl

    if hasattr(os, "memfd_create"):  # some conda builds lack it
        low = os.memfd_create(name)
    else:
        low = os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(f"/dev/shm/{name}")  # noqa: PTH108
    try:
        fcntl.fcntl(low, fcntl.F_SETFL, os.O_APPEND)
        return fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, max(min(os.sysconf("SC_OPEN_MAX"), _MAX_NUMBER) - _ROOM, 3))
    finally:
        os.close(low)


def _facts() -> str:
    """Words such as RANK=3: the launcher's variables as they are now, or better, what torch says."""
    facts: dict[str, object] = {name: os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    try:
        distributed = sys.modules["torch.distributed"]
        facts |= {"RANK": distributed.get_rank(), "WORLD_SIZE": distributed.get_world_size(), "IN_GROUP": 1}
    except Exception:  # noqa: BLE001 - not imported, half imported, or not initialised
        pass
    words = [*facts.items(), *(("OUR_THREAD", tid) for tid in our_threads())]
    words += [(f"THREAD_{thread.ident}", thread.native_id) for thread in _threads()]
    return " ".join(f"{name}={value}" for name, value in words if str(value).isdecimal())


def our_threads() -> list[int]:
    """The kernel's ids of gpucal's threads, if this process has a Session, whose own reading and writing is no work."""
    threads = _threads()
    has_session = any(thread.name == "gpucal-watchdog" for thread in threads)
    return [thread.native_id or 0 for thread in threads if has_session and thread.name.startswith("gpucal")]


def _threads() -> list[Thread]:
    return sys.modules["threading"].enumerate() if hasattr(sys.modules.get("threading"), "enumerate") else []


def _flight_records() -> bytes:
    """PyTorch's own record of this rank's collectives, as JSON: NCCL's, and gloo's."""
    c10d, found = sys.modules.get("torch._C._distributed_c10d"), b""
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        try:  # noqa: SIM105
            found += RECORDER + getattr(c10d, name)()
        except Exception:  # noqa: BLE001 - no torch, a build or a version without it, or a CUDA error
            pass
    return found


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
