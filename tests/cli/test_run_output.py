"""`gpucal run` learns a command's cause from its standard error, and the command's streams stay what they were."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios

import pytest

from gpucal_flow.command.relay import Relay
from tests.support.waiting import wait_for

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
FAIL = f"echo '{OOM}' >&2; exit 1"
INTERLEAVED = r"for n in $(seq 200); do echo out $n; printf '\033[31merr\r\n\377\n' >&2; done"


@pytest.fixture
def start(no_driver, tmp_path):
    def start(*command, **options):
        run = [sys.executable, "-m", "gpucal_flow", "run", "--out", "p.json", "--"]
        return subprocess.Popen([*run, *command], cwd=tmp_path, **options)

    return start


@pytest.fixture
def root(tmp_path):
    return lambda: (json.loads((tmp_path / "p.json").read_text()).get("root_error") or {}).get("text")


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        self.screen = bytearray()
        self.resize(31, 113)
        self.options = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self.options |= {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}

    def resize(self, rows, columns):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def shows(self, text):
        while select.select([self.ours], [], [], 0)[0]:
            self.screen += os.read(self.ours, 65536)
        return text in self.screen

    def until_it_ends(self, process):
        wait_for(lambda: self.shows(b"") and process.poll() is not None, every_s=0.005)
        self.shows(b"")
        screen, self.screen = bytes(self.screen), bytearray()
        return screen


@pytest.fixture
def terminal():
    made = Terminal()
    yield made
    os.close(made.ours)
    os.close(made.theirs)


def test_a_shared_pipe_gets_every_byte_in_order_before_the_summary(start, root):
    command = ["sh", "-c", f"test -p /dev/stderr && {INTERLEAVED}; seq 200000; {FAIL}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    alone, watched = (launch(*command, **options).communicate()[0] for launch in (plainly, start))
    assert len(alone) > 10**6
    assert watched.startswith(alone)
    assert root() == OOM


def plainly(*command, **options):
    return subprocess.Popen(command, **options)


def test_a_file_is_the_commands_own_and_what_it_held_before_is_not_the_cause(start, root, tmp_path):
    log = tmp_path / "log"
    with log.open("a") as file:
        assert start("sh", "-c", f"test /dev/stderr -ef log && {FAIL}", stderr=file).wait() == 1
        assert root() == OOM
        assert start("false", stderr=file).wait() == 1
    assert root() is None


def test_a_terminal_shows_the_same_bytes_and_stays_a_terminal(start, root, terminal):
    script = f"test -t 0 -a -t 1 -a -t 2 && stty size <&2 && : >/dev/tty && echo own; {INTERLEAVED}; {FAIL}"
    alone, watched = (terminal.until_it_ends(run("sh", "-c", script, **terminal.options)) for run in (plainly, start))
    assert alone.startswith(b"31 113\r\nown\r\nout 1\r\n\x1b[31merr\r\r\n")
    assert watched.startswith(alone)
    assert root() == OOM


def test_a_terminals_size_modes_and_keys_pass_through(start, terminal):
    code = """if True:
        import os, select, signal, sys, termios, time, tty
        signal.signal(signal.SIGWINCH, lambda *_: os.write(2, b"%d wide\\n" % os.get_terminal_size(2).columns))
        modes = termios.tcgetattr(1)
        tty.setcbreak(1)  # as curses does
        print("ready", flush=True)
        while not select.select([0], [], [], 0.1)[0]:
            pass  # Python runs no handler for a signal that comes just before a call blocks, until that call returns
        print("from stdin", os.read(0, 1), flush=True)
        print("as less reads", os.read(os.open(os.ttyname(2), os.O_RDONLY), 1), flush=True)
        termios.tcsetattr(1, termios.TCSANOW, modes)
    """
    before = termios.tcgetattr(terminal.theirs)
    with start(sys.executable, "-c", code, **terminal.options) as process:
        try:
            wait_for(lambda: terminal.shows(b"ready"))
            terminal.resize(20, 77)
            wait_for(lambda: terminal.shows(b"77 wide"), 20)
            for key, answer in ((b"a", b"from stdin b'a'"), (b"q", b"as less reads b'q'")):
                os.write(terminal.ours, key)
                wait_for(lambda answer=answer: terminal.shows(answer), 20)
            terminal.until_it_ends(process)
        finally:
            process.kill()
    assert termios.tcgetattr(terminal.theirs) == before


@pytest.mark.parametrize("how", ["GPUCAL_CAPTURE=0", "an interactive shell"])
def test_the_terminal_itself_is_left_to_a_command_that_needs_it(start, terminal, monkeypatch, how):
    if how == "GPUCAL_CAPTURE=0":
        monkeypatch.setenv(*how.split("="))
    flags = ["-i"] if how == "an interactive shell" else []
    screen = terminal.until_it_ends(start("sh", *flags, "-c", "tty <&2", **terminal.options))
    assert screen.startswith(os.ttyname(terminal.theirs).encode() + b"\r\n")


def test_a_process_that_outlives_the_command_keeps_its_standard_error(start):
    script = "exec 3<&0; (read word <&3; echo $word >&2) &"
    with start("sh", "-c", script, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
        assert process.communicate(b"late\n")[1].endswith(b"\nlate\n")


def test_a_reader_that_goes_away_ends_the_command_as_it_would_without_us(start):
    with start("sh", "-c", "exec yes >&2", stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        process.stderr.close()
        assert process.wait(60) == 128 + signal.SIGPIPE


def test_a_closed_standard_error_stays_closed(start):
    assert start("sh", "-c", "test ! -e /proc/$$/fd/2", preexec_fn=lambda: os.close(2)).wait() == 0


@pytest.mark.slow
def test_a_slow_reader_loses_nothing_and_does_not_keep_the_profile_waiting(start, root, tmp_path):
    reading, writing = os.pipe()
    room = fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)
    os.write(writing, bytes(room))
    with start("sh", "-c", FAIL, stderr=writing) as process, open(reading, "rb") as pipe:  # noqa: PTH123
        os.close(writing)
        wait_for(lambda: (tmp_path / "p.json").exists() and root())
        assert pipe.read()[room:].startswith(OOM.encode())
    assert process.returncode == 1


def test_only_the_end_is_kept(capfd):
    with subprocess.Popen(["seq", "100000"], stdout=subprocess.PIPE) as process:
        relay = Relay(os.dup(process.stdout.fileno()), tail_bytes=13)
        relay.run()
    assert (relay.tail, len(capfd.readouterr().err.splitlines())) == (b"99999\n100000\n", 100000)


def test_calibrate_learns_the_cause_too(no_driver, gpucal, root):
    done = gpucal("calibrate", "--json", "--out", "p.json", "--", "sh", "-c", f"echo said; {FAIL}")
    assert (root(), done.stderr, json.loads(done.stdout)["calibrated"]) == (OOM, f"said\n{OOM}\n", False)
