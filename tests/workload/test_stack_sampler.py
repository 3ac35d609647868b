"""Reading a stack, a line's text, and the interpreter's settings."""

import asyncio
import json
import linecache
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from time import sleep as nap
from types import SimpleNamespace

import pytest

from gpucal_flow.workload import frames, interpreter, stack_sampler
from gpucal_flow.workload.activities import MAX_CACHED, StackReader
from gpucal_flow.workload.source_text import MAX_FILE_BYTES, source_text, without_literals
from gpucal_flow.workload.stack_sampler import StackSampler
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("source", "blanked"),
    [
        ("get(\"s3://SECRET\", b'SECRET', n=3)  # SECRET", 'get("...", "...", n=3)  '),
        ('f"{a} SECRET {b!r:>{w}} {{SECRET" + c', '"..." + c'),
        ('rf"{d["SECRET"]} SECRET" + c', '"..." + c'),
        ("a = '''SECRET\n'SECRET' # \nSECRET''', b", 'a = "..."\n"..."\n"...", b'),
        (r"a('\'SECRET\\', r'\'SECRET')", 'a("...", "...")'),
        ('a("SECRET\\\nSECRET", b)', 'a("..."\n"...", b)'),
        ('a("SECRET)\nb()', 'a("..."\nb()'),
        ('a("""SECRET)\nSECRET', 'a("..."\n"..."'),
        ('a(f"{SECRET)\nSECRET', 'a("..."\n"..."'),
        ('1 if"SECRET"else 2 # it\'s\nb("SECRET")', '1 if"..."else 2 \nb("...")'),
    ],
)
def test_literals_and_comments_are_blanked(source, blanked):
    assert without_literals(source) == blanked


def test_a_line_is_read_in_its_files_encoding_or_from_a_notebooks_cell(tmp_path, monkeypatch):
    (tmp_path / "A.PY").write_bytes(b'# coding: latin-1\r\nx = """\r\n\xe9 SECRET""" + caf\xe9\r\n')
    assert source_text(str(tmp_path / "A.PY"), 3) == '"..." + café'
    monkeypatch.setitem(linecache.cache, "<cell 1>", (9, None, ["a()\n", "b('SECRET')\n"], "<cell 1>"))
    assert source_text("<cell 1>", 2) == 'b("...")'


def test_a_source_that_cannot_be_read_costs_only_the_text(tmp_path):
    files = {"short.py": b"a\n", "bad.py": b"a\nb\n\xff", "t.jinja": b"a\nb\nc", "deep.py": b"\n\n" + b'f"{' * 9999}
    files |= {"huge.py": b"a\n" * MAX_FILE_BYTES, "codec.py": b"# coding: rot13\nb\nc", "nul\0.py": None}
    for name, data in files.items():
        data and (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe.py")
    assert {source_text(str(tmp_path / name), 3) for name in (*files, "pipe.py", "gone.py", ".")} == {None}


def test_whose_a_file_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "metaflow", type("", (), {"__file__": "/metaflow/metaflow/__init__.py"}))
    users = ["/metaflow/flow.py", "/usr/src/app/bin/train.py", "/opt/airflow/dags/etl.py", "<ipython-input-3>"]
    others = [json.__file__, pytest.__file__, frames.__file__, "/metaflow/metaflow/task.py", "/env/bin/torchrun"]
    others += ["<frozen runpy>", "/tmp/torchinductor_me/ab/kernel.py"]
    assert list(filter(frames.is_user_file, [*users, *others])) == users


def activity_in(code, library=""):
    """Of code whose `seen()` stands for a compiled call, as do the methods of `x`. `library` is a module's source."""
    reader, found = StackReader(), []

    def seen(*_, **__):
        found.append(reader.activity(interpreter.stack_of(threading.get_ident())[3:]))  # from the caller

    names = {"seen": seen, "x": type("X", (), {"__getattr__": lambda *_: seen})()}
    for name, source in dict(library).items():
        exec(compile(source, f"/env/site-packages/{name}.py", "exec"), module := {**names, "__name__": name})
        names |= module
    exec(compile(code, "/home/me/flow.py", "exec"), names | {"__name__": "__main__"})
    return found[0]


LOADER = {"torch.utils.data.dataloader": "def fetch(work): work()"}
MODULE = {"torch.nn.modules.module": "def call(work): work()"}


@pytest.mark.parametrize(
    ("code", "library", "kind", "call"),
    [
        ("a = [x.item(), 2]", {}, "gpu-wait", "x.item"),
        ("a = x; len(\n  [a]) and a.cpu(len([1]), k=2)", {}, "read-back", "a.cpu"),
        ("x.to(*[1], **{})", {}, "copy", "x.to"),
        ("x.recv(1 if x else 2)", {}, "cpu", None),
        ("def synchronize(): seen()\nsynchronize()", {}, "gpu-wait", "seen"),
        ("def item(): seen()\nitem()", {}, "cpu", "seen"),
        ("encode()", {"sentence_transformers": "def encode(): x.cpu()"}, "read-back", "sentence_transformers.encode"),
        ("save()", {"torch.serialization": "def save(): x.cpu()"}, "save", "torch.serialization.save"),
        ("from_pretrained()", {"hub": "def from_pretrained(): x.read()"}, "load-model", "hub.from_pretrained"),
        (
            "f()",
            {"transformers.tokenization_utils": "def f(): seen()"},
            "tokenize",
            "transformers.tokenization_utils.f",
        ),
        ("f()", {"PIL.Image": "def f(): x.read()"}, "decode", "PIL.Image.f"),
        ("f()", {"pyarrow.parquet": "def f(): seen()"}, "disk", "pyarrow.parquet.f"),
        ("f()", {"pyarrow.acero": "def f(): seen()"}, "cpu", "pyarrow.acero.f"),
        ("tolist()", {"pandas.core": "def tolist(): x.tolist()"}, "cpu", "pandas.core.tolist"),
        ("f()", {"sklearn.utils": "def f(): x.item()"}, "cpu", "sklearn.utils.f"),
        ("x.tolist()", {}, "read-back", "x.tolist"),
        ("x.cpu and x.tolist()", {}, "cpu", "x.tolist"),
        ("call(lambda: f())", MODULE | {"pandas.core": "def f(): seen()"}, "cpu", "pandas.core.f"),
        ("def training_step(): seen()\ncall(training_step)", MODULE, "cpu", "seen"),
        ("def training_step(): call(lambda: seen())\ncall(training_step)", MODULE, "launch", "seen"),
        ("f()", {"torch._dynamo.convert_frame": "def f(): seen()"}, "compile", "torch._dynamo.convert_frame.f"),
        ("hook()", {"PIL": "def f(): seen()", "gpucal_flow.workload.hooks": "def hook(): f()"}, "decode", "PIL.f"),
        ("fetch(seen)", LOADER, "loader", "torch.utils.data.dataloader.fetch"),
        ("call(lambda: seen())", MODULE, "launch", "seen"),
        ("load()", {"importlib._bootstrap": "def load(): seen()"}, "import", None),
        ("x.stdout_ and x.readline(x.stdout)", {}, "subprocess", "x.readline"),
    ],
)
def test_the_kind_of_wait_and_the_call_beneath(code, library, kind, call):
    activity = activity_in(code, library)
    assert (activity.kind, activity.line.file, activity.line.call) == (kind, "flow.py", call)


def test_the_calls_of_one_line_are_in_the_order_in_which_they_run():
    reader, found = StackReader(), []

    def call(*_):
        found.append(reader.activity(interpreter.stack_of(threading.get_ident())[3:]))  # from the caller
        return SimpleNamespace(cpu=call, tolist=call)

    def predict():
        return call()

    call(call(), predict().cpu().tolist())
    assert [one.kind for one in found] == ["cpu", "cpu", "read-back", "cpu", "cpu"]
    assert [one.position for one in found] == sorted({one.position for one in found})


def test_a_dataset_under_a_loader_is_named_with_the_loop_that_waits_for_it():
    activity = activity_in("def get():\n  call(lambda: [x.item() for _ in [1]])\nfetch(get)", LOADER | MODULE)
    assert (activity.kind, activity.line.line, activity.line.function) == ("cpu", 2, "<lambda>")
    assert (activity.waited_at, activity.waited_for) == ("flow.py:3", "loader")


def test_what_metaflow_does_around_a_step_is_not_the_flows_last_line():
    metaflow = {"metaflow.task": "def run_step(step): step()"}
    assert activity_in("run_step(seen)", metaflow).line is None
    assert activity_in("def start(): seen()\nrun_step(start)", metaflow).order == (1,)
    assert activity_in("main(seen)", {"metaflow.cli": "def main(work): work()"}).line is None


def test_the_reader_forgets_rather_than_grows():
    reader = StackReader()
    for number in range(MAX_CACHED):
        exec(f"{number}; reader.activity(interpreter.stack_of(threading.get_ident())[2:3])")
    assert len(reader._functions) + len(reader._instructions) <= MAX_CACHED + 2


def look_until(work, condition):
    """Run `work(stop)` on a thread that stands for the main one, until its activities meet the condition."""
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,))
    thread.start()
    sampler = StackSampler(None, thread.ident)
    try:
        return wait_for(lambda: next(filter(condition, sampler._look()), None), 10, 0.005)
    finally:
        stop.set()
        thread.join()


def read_until(stop):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        threading.Thread(target=lambda: stop.wait() and theirs.send(b"x")).start()
        ours.recv(1)


def doze(stop):
    while not stop.is_set():
        nap(0.02)


def in_a_pool(stop):
    with ThreadPoolExecutor(3) as pool:
        pool.submit(doze, stop)  # a heartbeat
        pool.submit(read_until, stop).result()


def polling(stop):
    (thread := threading.Thread(target=read_until, args=(stop,))).start()
    while thread.is_alive():
        time.sleep(0.02)


@pytest.mark.parametrize("work", [in_a_pool, polling])
def test_a_thread_that_waits_for_others_is_looked_past(work):
    activity = look_until(work, lambda one: one.kind == "download" and one.line.call != "socket.socketpair")
    assert (activity.line.function, activity.line.call, activity.waited_for) == ("read_until", "ours.recv", "workers")
    assert activity.waited_at.startswith("test_stack_sampler.py:")


async def fetch(sock):
    reader, writer = await asyncio.open_connection(sock=sock)
    await reader.read(1)
    writer.close()


async def beat(stop):
    while not stop.is_set():
        await asyncio.sleep(0.02)


async def fetching(stop):
    ours, theirs = socket.socketpair()
    threading.Thread(target=lambda: stop.wait() and theirs.close()).start()
    await asyncio.gather(beat(stop), asyncio.wait_for(fetch(ours), 60))


async def on_a_thread(stop):
    await asyncio.gather(beat(stop), asyncio.to_thread(read_until, stop))


@pytest.mark.parametrize(
    ("main", "function", "kind"),
    [(fetching, "fetch", "download"), (beat, "beat", "sleep"), (on_a_thread, "read_until", "download")],
)
def test_an_event_loop_is_looked_past_to_what_its_tasks_await(main, function, kind):
    def is_found(one):
        return one.line and one.line.function == function and one.waited_at

    assert look_until(lambda stop: asyncio.run(main(stop)), is_found).kind == kind


def test_a_thread_that_sleeps_is_not_excused_by_another_that_works():
    def work(stop):
        threading.Thread(target=read_until, args=(stop,)).start()
        doze(stop)

    activity = look_until(work, lambda one: one.kind == "sleep")
    assert (activity.line.function, activity.line.call, activity.waited_at) == ("doze", "time.sleep", None)


def beside_a_heartbeat(stop):
    threading.Thread(target=doze, args=(stop,)).start()
    stop.wait()


def joining(stop):
    (thread := threading.Thread(target=doze, args=(stop,))).start()
    thread.join()


def dozing_in_a_pool(stop):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(doze, stop).result()


@pytest.mark.parametrize("work", [beside_a_heartbeat, joining, dozing_in_a_pool])
def test_a_thread_that_sleeps_is_blamed_only_if_it_may_be_the_one_that_is_waited_for(work):
    seen = []
    look_until(work, lambda one: seen.append(one.line and one.line.function) or len(seen) > 20)
    assert ("doze" in seen) == (work is not beside_a_heartbeat)


def test_the_stack_that_another_thread_kept_after_a_stall_stands_for_that_time():
    sampler = StackSampler(None, threading.get_ident())

    def held_the_gil(late_s):
        sampler._due_s = time.monotonic() - late_s
        (other := threading.Thread(target=sampler.notice_a_stall)).start()
        other.join()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(sampler._look).result()[0].line.call

    assert held_the_gil(30).startswith("threading.")
    assert held_the_gil(-30).startswith("concurrent.")


def test_while_the_gpus_are_busy_it_sleeps_until_another_thread_notices_a_stall(monkeypatch):
    monkeypatch.setattr(stack_sampler, "_REST_S", 0.001)
    monkeypatch.setattr(stack_sampler, "_STALL_S", 60)
    asked, samples, period_s = [], [], 0
    outlet = SimpleNamespace(period_s=lambda: asked.append(1) or period_s, add=samples.append)
    sampler = StackSampler(outlet, threading.get_ident(), is_woken=True)
    (thread := threading.Thread(target=sampler.run, daemon=True)).start()
    wait_for(lambda: sampler._is_resting)
    for _ in range(20):
        sampler.notice_a_stall()
        time.sleep(0.005)
    assert (len(asked), samples) == (1, [])
    sampler._due_s -= 100
    sampler.notice_a_stall()
    (sample,) = wait_for(lambda: samples)
    assert sample.end_s - sample.start_s > 99
    period_s = None
    sampler.wake()
    thread.join()


@pytest.fixture
def switch_interval():
    before = sys.getswitchinterval()
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("switch_interval")
@pytest.mark.parametrize("mine", [0.005, 0.001, 0.0123, 0.00005, 2])
def test_the_switch_interval_is_left_as_the_work_set_it_before_or_meanwhile(mine):
    sys.setswitchinterval(mine)
    exactly = sys.getswitchinterval()
    for _ in range(3):
        interpreter.shorten_switch_interval()
        assert sys.getswitchinterval() < 0.0002 if mine == 0.005 else sys.getswitchinterval() == exactly
        interpreter.restore_switch_interval()
        assert sys.getswitchinterval() == exactly
    sys.setswitchinterval(0.005)
    interpreter.shorten_switch_interval()
    sys.setswitchinterval(mine)
    interpreter.restore_switch_interval()
    assert sys.getswitchinterval() == exactly


@pytest.mark.usefixtures("switch_interval")
def test_work_that_saves_our_short_interval_and_restores_it_gets_its_own_back():
    before = sys.getswitchinterval()
    interpreter.shorten_switch_interval()
    saved = sys.getswitchinterval()
    sys.setswitchinterval(0.002)
    interpreter.shorten_switch_interval()
    interpreter.restore_switch_interval()
    sys.setswitchinterval(saved)
    interpreter.restore_switch_interval()
    assert sys.getswitchinterval() == before


@pytest.mark.usefixtures("switch_interval")
@pytest.mark.parametrize("is_a_worker", [False, True], ids=["the work's thread", "a thread that it waits for"])
def test_a_sample_keeps_no_variable_of_a_call_that_has_returned(is_a_worker):
    def call():
        tensor = set(range(100))
        return weakref.ref(tensor)

    def work(stop):
        while not stop.is_set():
            kept.append(call()() is not None)

    def wait_for_a_worker(stop):
        (worker := threading.Thread(target=work, args=(stop,))).start()
        worker.join()

    kept, looks, stop = [], 0, threading.Event()
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=wait_for_a_worker if is_a_worker else work, args=(stop,))).start()
    try:
        while looks < 100:  # a new reader is slow, and so loses the GIL within its look
            (activity,) = StackSampler(None, thread.ident)._look()[:1]
            looks += bool(activity.line and activity.line.function == "call")
    finally:
        stop.set()
        thread.join()
    assert not any(kept)


def test_a_late_wake_beside_work_that_only_waits_leaves_the_switch_interval_alone(monkeypatch):
    sampler = StackSampler(None, threading.main_thread().ident)
    monkeypatch.setattr(sampler, "_look", tuple)
    monkeypatch.setattr(stack_sampler, "monotonic", lambda: now_s[0])
    monkeypatch.setattr(stack_sampler, "process_time", lambda: running_share * now_s[0])
    monkeypatch.setattr(sampler, "_sleep_until", lambda due_s: now_s.__setitem__(0, due_s + 0.002))
    for running_share in (0, 0.5):
        now_s = [0]
        sampler._look_at(0.05)
        assert (sampler._wary_samples > 0) == (running_share > 0)


def test_the_collector_is_left_as_it_was_even_if_an_audit_hook_refuses():
    code = """if True:
        import gc, sys
        from gpucal_flow.workload.interpreter import thread_idents
        for switch in (gc.disable, gc.enable):
            switch(), thread_idents(), print(gc.isenabled())
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and 1 / 0)
        try: thread_idents()
        except ZeroDivisionError: print(gc.isenabled())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True", "True"]
