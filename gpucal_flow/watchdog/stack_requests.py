"""Asks processes for their stacks. `workload/boot/gpucal_stacks.py` is the other end."""

import contextlib
import ctypes
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpucal_flow.watchdog.evidence import Place
from gpucal_flow.watchdog.task_processes import stat_of
from gpucal_flow.workload.boot import gpucal_stacks as protocol

MAX_ANSWER_BYTES = 16 * 2**20
_POLL_S, _DUMP_S = 0.02, 0.2
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_FILE_NAME = re.compile(rf"{protocol.NAME}-([0-9]+)-([0-9a-f]+) \(deleted\)$")
# As faulthandler writes them.
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*\n((?: .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U000([0-9a-f]{5}))")


@dataclass(frozen=True)
class Answer:
    main: tuple[Place, ...]
    """The innermost frame first."""
    others: dict[int, tuple[Place, ...]]
    """The work's other threads, by id."""
    facts: dict[str, int]
    """RANK, LOCAL_RANK, WORLD_SIZE and IN_GROUP, where they are known."""
    flight_records: list[bytes]
    holds_gil: bool
    """It took faulthandler's handler to get this."""
    our_threads: tuple[int, ...] = ()
    native_ids: dict[int, int] = field(default_factory=dict)
    """By the id of each of `threading`'s threads, the kernel's."""


def ask(pids: Iterable[int], timeout_s: float, request: bytes = protocol.STACKS) -> dict[int, Answer | None]:
    """By PID, of those that can be asked. None is no answer in time: the process holds the GIL, or is stopped."""
    asked = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            if file := StackFile.of(pid):
                file.request(request)
                asked[pid] = file
    answers: dict[int, Answer | None] = dict.fromkeys(asked)
    deadline_s = time.monotonic() + timeout_s
    while asked and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        for pid, file in list(asked.items()):
            if (content := file.read()).endswith(protocol.END):
                if content.startswith((request, protocol.WITH_COLLECTIVES)):
                    answers[pid] = asked.pop(pid).parsed(content)
                else:  # the answer to another watchdog, which asked for less
                    with contextlib.suppress(OSError):
                        file.request(request)
    return answers


def force(pids: Iterable[int]) -> dict[int, Answer]:
    """The stacks of processes that have left a request unanswered.

    They are read without the GIL, which is safe only while they stand still. So this is for a hang's evidence alone.
    """
    files = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            is_stopped = stat_of(pid)[:1] in (["T"], ["t"])
            if not is_stopped and (file := StackFile.of(pid)) and protocol.is_caught(pid, protocol.DUMP) is not False:
                file.signal(protocol.DUMP)
                files[pid] = file
    contents, deadline_s = dict[int, bytes](), time.monotonic() + 10 * _DUMP_S
    while files and time.monotonic() < deadline_s:  # that dump has no end mark
        time.sleep(_DUMP_S)
        before, contents = contents, {pid: file.read() for pid, file in files.items()}
        if contents == before and all(b"File" in content for content in contents.values()):
            break
    return {pid: answer for pid, content in contents.items() if (answer := files[pid].parsed(content)).main}


@dataclass(frozen=True)
class StackFile:
    """A process's file of stacks, reached through its descriptor."""

    pid: int
    path: str
    target: str
    thread: int
    main_ident: int

    @classmethod
    def of(cls, pid: int) -> "StackFile | None":
        for name in reversed(os.listdir(f"/proc/{pid}/fd")):  # noqa: PTH208
            with contextlib.suppress(OSError):
                target = os.readlink(path := f"/proc/{pid}/fd/{name}")  # noqa: PTH115
                if (found := _FILE_NAME.search(target)) and stat_of(f"{pid}/task/{found[1]}"):
                    return cls(pid, path, target, int(found[1]), int(found[2], 16))
        return None

    def request(self, request: bytes) -> None:
        """An earlier request that is still unanswered stands for this one."""
        if not (content := self.read()) or content.endswith(protocol.END):
            with self._opened() as number:
                os.ftruncate(number, 0)
                os.write(number, request)
            self.signal(protocol.WAKE)

    def signal(self, signal_number: int) -> None:
        """Signal our thread there, and no other: any other's system call would be interrupted."""
        number = _TGKILL.get(os.uname().machine)
        if number is None or ctypes.CDLL(None).syscall(number, self.pid, self.thread, signal_number):
            raise ProcessLookupError

    def read(self) -> bytes:
        with contextlib.suppress(OSError), self._opened() as number:
            return os.pread(number, min(os.fstat(number).st_size, MAX_ANSWER_BYTES), 0)
        return b""

    def parsed(self, content: bytes) -> Answer:
        stacks, _, rest = content.partition(protocol.END)[0].partition(protocol.FACTS)
        facts, *records = rest.split(protocol.RECORDER)
        text = stacks.decode(errors="replace") + "\n"
        threads = {int(ident, 16): tuple(_places(lines)) for ident, lines in _THREAD.findall(text)}
        main = threads.pop(self.main_ident, ())
        others = {ident: places for ident, places in threads.items() if places and not _is_ours(places)}
        ours = tuple(map(int, re.findall(rb"OUR_THREAD=([0-9]{1,9})", facts)))
        ids = {int(ident): int(tid) for ident, tid in re.findall(rb"THREAD_([0-9]{1,20})=([0-9]{1,9})", facts)}
        holds_gil = protocol.FACTS not in content
        return Answer(main, others, facts_in(facts.decode(errors="replace")), records, holds_gil, ours, ids)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """The work may have closed the descriptor, and been given its number again."""
        if os.readlink(self.path) != self.target:  # noqa: PTH115
            raise FileNotFoundError
        number = os.open(self.path, os.O_RDWR)
        try:
            yield number
        finally:
            os.close(number)


def facts_in(text: str) -> dict[str, int]:
    """From an answer, or from a process's environment."""
    words = re.findall(r"(?:^|[ \0])(RANK|LOCAL_RANK|WORLD_SIZE|IN_GROUP)=([0-9]{1,5})(?![^ \0])", text)
    return {name: int(value) for name, value in words}


def _places(lines: str) -> Iterator[Place]:
    for path, line, function in _FRAME.findall(_ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), lines)):
        if function == "_bootstrap" and path.endswith("multiprocessing/process.py"):
            return  # in a fork, the frames beyond are where its parent stood
        yield Place(path, int(line) if line.isdecimal() else 0, function)


def _is_ours(places: tuple[Place, ...]) -> bool:
    first = next((place for place in reversed(places) if not place.path.endswith("/threading.py")), None)
    return first is not None and "/gpucal_flow/" in first.path
