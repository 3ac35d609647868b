"""Carries one plan out, with gpucal or without, and gathers what came of it."""

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import pty
import re
import shlex
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos.plan import RESET
from tests.chaos.work import STDERR_MARK
from tests.support import driver

ROOT = Path(__file__).parents[2]
# Three files may each wait 15 s for storage that is stuck.
DEADLINE_S = 60
ORPHAN_S = 5
FLOW = """
import os
from metaflow import FlowSpec, step
from gpucal_flow import gpu_profile
from tests.chaos.work import work

class F(FlowSpec):
    {decorator}
    @step
    def start(self):
        self.result = work()
        self.next(self.end)

    @step
    def end(self):
        with open("journal", "a") as journal:
            print(self.result, file=journal)

F()
"""


class Machine(ctypes.Structure):
    _fields_ = [(name, ctypes.c_longlong) for name in "jump_s error delay_ms jumped failed slowed stuck".split()]  # noqa: SIM905


@dataclass
class Outcome:
    result: str = ""
    exit_code: int | None = None
    hung: str | None = None
    left: list[str] = field(default_factory=list)
    profile: str | None = None
    owes_a_profile: bool = False
    """Nothing kept gpucal from storing the final one."""
    live: list[dict] = field(default_factory=list)
    origin_s: float | None = None
    ledger: list[list[str]] = field(default_factory=list)
    hits: Counter = field(default_factory=Counter)


def build(folder):
    driver.build(folder)
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-o", folder / "machine.so", Path(__file__).with_name("machine.c")]
    subprocess.run([os.environ.get("CC", "cc"), *flags, "-ldl"], check=True)
    return folder


class Trial:
    def __init__(self, plan, folder, library, *, watched):
        self.plan, self.folder, self.watched, self.outcome = plan, folder, watched, Outcome()
        (folder / "flaky/tmp").mkdir(parents=True)
        for name in ("journal", "ledger", "lingering", "children"):
            (folder / name).touch()
        os.mkfifo(folder / "orders")
        with (folder / "machine").open("w+b") as file:
            file.truncate(ctypes.sizeof(Machine))
            self.machine = Machine.from_buffer(mmap.mmap(file.fileno(), 0))
        self.driver = driver.Script(folder / "script", library).set("sys", ledger=folder / "ledger")
        self.truth = [dict(gpu) for gpu in plan.gpus]
        self.driver.gpus(len(plan.gpus))
        for index, gpu in enumerate(plan.gpus):
            self.driver.set(index, **gpu)
        inherited = {k: v for k, v in os.environ.items() if k in ("PATH", "HOME", "LANG")}
        self.environment = inherited | self.driver.environment
        self.environment |= {
            "TMPDIR": str(folder / "flaky/tmp") if plan.host != "metaflow" else str(folder),
            "LD_PRELOAD": str(library / "machine.so"),
            "CHAOS_MACHINE": str(folder / "machine"),
            "GPUCAL_INTERVAL": str(plan.interval_s),
            "GPUCAL_CALL_TIMEOUT": "0.5",
            "USER": "tester",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "METAFLOW_HOME": str(folder / "no-config"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        if plan.host == "metaflow" or plan.seed % 4 == 0:
            self.environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(folder / "more")])
        else:
            (folder / "tests").symlink_to(ROOT / "tests")
        if plan.launch == "as a subreaper":
            self.environment["CHAOS_SUBREAPER"] = "1"
        if plan.has_hangs:
            self.environment["GPUCAL_HANG_AFTER_S"] = "0.2"
        self.stderr_reader = None
        if plan.has_samples:
            self.environment["CHAOS_SAMPLES"] = str(folder / "flaky/samples.csv")

    def run(self):
        """Without gpucal there is nobody for the faults to hit, so only the work's own steps are taken."""
        self.orders = os.open(self.folder / "orders", os.O_RDWR)
        try:
            self._take(self.plan.before)
            self._launch()
            self._wait("the start", lambda: self._read("journal"))
            self._take([*self.plan.during, self.plan.ending])
            self._wait("the end", lambda: False)
            self._look_for_leftovers()
        except TimeoutError as error:
            self.outcome.hung = str(error)
        finally:
            os.close(self.orders)
            self._signal(self._processes(), signal.SIGKILL)
        return self._gather()

    # The steps of a plan.

    def pause(self, seconds):
        time.sleep(seconds)

    def await_readings(self, patience_s=2):
        with contextlib.suppress(TimeoutError):  # a fault may have come first
            self._wait("readings", lambda: "GetPowerUsage" in self._read("ledger"), patience_s)

    def await_a_stuck_write(self):
        self._wait("a stuck write", lambda: self.machine.stuck)

    def script(self, subject, values):
        self.driver.set(subject, **values)

    def mend(self, subject, key):
        self.driver.set(subject, **{key: None if subject == "sys" else self.truth[subject].get(key)})

    def reset(self, gpu):
        self.truth[gpu] |= RESET
        self.driver.set(gpu, **RESET)

    def jump(self, seconds):
        self.machine.jump_s += seconds

    def storage(self, error, delay_ms):
        self.machine.error, self.machine.delay_ms = error, delay_ms

    def freeze(self, whom, seconds):
        """As a suspended job or a paused machine: to those frozen, every clock jumps."""
        is_sampler = {"all": (True, False), "host": (False,), "sampler": (True,)}[whom]
        pids = [pid for pid, name in self._processes().items() if ("monitor.sampler" in name) in is_sampler]
        self.outcome.hits[f"freeze of {whom}"] += self._signal(pids, signal.SIGSTOP)
        time.sleep(seconds)
        self._signal(pids, signal.SIGCONT)

    def kill_sampler(self, name):
        pids = [pid for pid, command in self._processes().items() if "monitor.sampler" in command]
        self.outcome.hits["sampler killed"] += self._signal(pids, signal.Signals[name])

    def kill_keeper(self):
        pids = [pid for pid, command in self._processes().items() if "processes/keeper.py" in command]
        self.outcome.hits["keeper killed"] += self._signal(pids, signal.SIGKILL)

    def act(self, name):
        done = self._read("journal").count(f'["{name}"')
        os.write(self.orders, f"{name}\n".encode())
        self.outcome.hits[f"work: {name}"] += self._wait(name, lambda: self._read("journal").count(f'["{name}"') > done)

    def end(self, how):
        os.write(self.orders, f"{how}\n".encode())
        self.outcome.hits[f"end: {how}"] += 1

    def kill(self, name, whom):
        """The two differ under `gpucal run`, which must pass the signal on, or take the work with it."""
        pid = json.loads(self._read("began"))["pid"] if whom == "work" else self.process.pid
        self.outcome.hits[f"end: {name}"] += self._signal([pid], signal.Signals[name])

    # Running and gathering.

    def _take(self, steps):
        for kind, arguments in steps:
            if self.watched or kind in ("act", "end", "kill"):
                getattr(self, kind)(*arguments)

    def _command(self):
        work, samples = [sys.executable, "-m", "tests.chaos.work"], self.environment.get("CHAOS_SAMPLES")
        if self.plan.host == "metaflow":
            decorator = f"@gpu_profile(samples_path={samples!r})" if self.watched else ""
            (self.folder / "flow.py").write_text(FLOW.format(decorator=decorator))
            return [sys.executable, "flow.py", "--no-pylint", "run", "--run-id-file", "run-id"]
        if self.plan.host == "profile" and self.watched:
            work += ["--watched", *["--live"] * self.plan.is_live]
        if self.plan.launch == "from a script with no #!":
            # Written by another process: a file that one of our threads' forks has open cannot be run.
            write = 'echo "$0" >work; chmod +x work'
            subprocess.run(["sh", "-c", write, f"exec {shlex.join(work)}"], cwd=self.folder, check=True)
            work = ["./work"]
        if self.plan.host == "profile" or not self.watched:
            return work
        self.environment["CHAOS_SIGNAL_PARENT"] = "1"
        files = ["--out", "flaky/profile.json", *(["--samples", samples, "--html", "flaky/p.html"] if samples else [])]
        return [sys.executable, "-m", "gpucal_flow", "run", *files, "--", *work]

    def _launch(self):
        launch = self.plan.launch
        stdin = "<&-" if launch == "without stdin" else "</dev/null"
        signals = "--ignore-signal=CHLD" if launch == "ignoring SIGCHLD" else ""
        command = ["sh", "-c", f'exec env --default-signal {signals} "$@" {stdin} >stdout', "sh", *self._command()]
        with open(self._stderr(), "wb") as stderr:  # noqa: PTH123
            options = {"cwd": self.folder, "env": self.environment, "stderr": stderr, "start_new_session": True}
            self.process = subprocess.Popen(command, **options)
        self.outcome.hits.update([f"host: {self.plan.host}", f"launched {launch}"])

    def _stderr(self):
        """A path or a descriptor. What is written to it ends up in the file "stderr"."""
        if not self.plan.launch.startswith("with stderr"):
            return "/dev/full" if self.plan.launch == "with a full stderr" else self.folder / "stderr"
        ours, theirs = os.pipe() if self.plan.launch == "with stderr a pipe" else pty.openpty()
        if os.isatty(theirs):
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 31, 113, 0, 0))

        def read():
            with (self.folder / "stderr").open("wb") as file, contextlib.suppress(OSError):  # a terminal ends so
                while data := os.read(ours, 65536):
                    file.write(data)
            os.close(ours)

        self.stderr_reader = threading.Thread(target=read, daemon=True)
        self.stderr_reader.start()
        return theirs

    def _works_own_stderr(self):
        if self.stderr_reader:
            self.stderr_reader.join(ORPHAN_S)
        path = self.folder / "stderr"
        # A full terminal cuts a write short, and a line of our own may land in the gap.
        lines = re.sub(rb"gpucal: .*\n", b"", path.read_bytes()).split(b"\n") if path.exists() else []
        return repr([line for line in lines if line.startswith(STDERR_MARK.encode())])

    def _wait(self, what, condition, deadline_s=None):
        """Returns False if the host ends first."""
        began_s, deadline_s = time.monotonic(), deadline_s or DEADLINE_S
        while not condition():
            if self.process.poll() is not None:
                return False
            if time.monotonic() - began_s > deadline_s:
                raise TimeoutError(f"{what} took over {deadline_s} s")
            time.sleep(0.02)
        return True

    def _processes(self):
        """This run's, known by a path of its own in their environment."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"={self.driver.path}\0".encode() in (process / "environ").read_bytes():
                    found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
        return found

    def _signal(self, pids, number):
        reached = 0
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
                reached = 1
        return reached

    def _look_for_leftovers(self):
        own, began_s = self._read("lingering").split(), time.monotonic()
        while left := [name for pid, name in self._processes().items() if str(pid) not in own]:
            if time.monotonic() - began_s > ORPHAN_S:
                break
            time.sleep(0.1)
        after_the_block = [f"child {pid}, after the block" for pid in self._read("children").split() if pid not in own]
        self.outcome.left = left + after_the_block

    def _read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def _gather(self):
        outcome, machine, host, status = self.outcome, self.machine, self.plan.host, self.process.wait()
        outcome.exit_code = status if status >= 0 else 128 - status
        outcome.result = self._read("journal")
        if host != "metaflow":
            outcome.result = self._works_own_stderr() + outcome.result + self._read("stdout")
        outcome.origin_s = json.loads(self._read("began") or "{}").get("origin_s")
        outcome.ledger = [line.split() for line in self._read("ledger").splitlines()]
        outcome.live = json.loads(self._read("live.json") or "[]")
        outcome.hits["live snapshot"] = len(outcome.live)
        counts = {"wall clock jump": machine.jumped, "storage fails": machine.failed}
        outcome.hits.update(counts | {"storage is slow": machine.slowed, "storage is stuck": machine.stuck})
        unwinds = self.plan.ending.arguments[0] in ("return", "exit", "raise", "raise-unprintable", "SIGINT")
        can_store = not (machine.error or machine.delay_ms < 0 or self.plan.ending.arguments == ("SIGKILL", "host"))
        outcome.owes_a_profile = can_store if host == "run" else unwinds
        if self.watched:
            outcome.profile = self._stored_profile() or None
        return outcome

    def _stored_profile(self):
        if self.plan.host != "metaflow":
            return self._read("flaky/profile.json" if self.plan.host == "run" else "profile.json")
        command = [sys.executable, "-m", "gpucal_flow", "report", f"F/{self._read('run-id')}/start/1", "--json"]
        environment = self.environment | {"LD_PRELOAD": ""}
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True).stdout
