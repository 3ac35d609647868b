"""Programs that keep a queued, scripted GPU idle at one known line, which is marked `# planted`.

Each has a healthy twin: the same lines for the same times, while the GPU has work to get through.
`python -m tests.support.idle_causes NAME SECONDS IS_TWIN READINGS EPOCH` runs one, and prints the outcome as JSON.
"""

import gzip
import hashlib
import inspect
import json
import multiprocessing
import pickle
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gpucal_flow as gc
from tests.support.scripted_gpu.device import ScriptedGpu
from tests.support.scripted_gpu.readings import Load, Readings

# Even a GPU that always has work idles a little between kernels.
KERNELS = Load(97, 45, 500)
TEXT = json.dumps([{"id": n, "text": f"row {n} " * 20} for n in range(1000)])
PACKED = gzip.compress(TEXT.encode() * 4)
CAUSES = {}


def cause(kind):
    return lambda program: CAUSES.setdefault(program.__name__, (program, kind))[0]


class Job:
    def __init__(self, gpu, seconds, is_twin):
        self.gpu, self.seconds, self.is_twin = gpu, seconds, is_twin
        self.idle_s = 0.0
        """For how long the GPU had no work while the planted line ran."""

    def batches(self, share=1.0):
        return lasting(share * self.seconds)

    def launch(self, seconds):
        self.gpu.launch(seconds, KERNELS)

    def run(self, seconds):
        self.launch(seconds)
        self.gpu.synchronize()

    def keep_busy(self, share):
        for _ in self.batches(share):
            self.run(0.1)

    def planted(self, seconds):
        """Repeats the planted line for that long."""
        if self.is_twin:
            self.launch(1.1 * seconds + 0.002)
        began_s = time.monotonic()
        yield from lasting(seconds)
        self.idle_s += max(time.monotonic() - max(began_s, self.gpu.stream.free_at_s), 0)


def lasting(seconds):
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        yield


def overlapped(seconds):
    for _ in lasting(seconds):
        sum(n * n for n in range(3000))


def python_bursts(job, python_s, gpu_s):
    for _ in job.batches():
        for _ in job.planted(python_s):
            sum(n * n for n in range(3000))  # planted
        job.run(gpu_s)


@cause("cpu")
def python_4_ms(job):
    python_bursts(job, 0.004, 0.004)


@cause("cpu")
def python_4_ms_in_16(job):
    python_bursts(job, 0.004, 0.012)


@cause("cpu")
def python_20_ms(job):
    python_bursts(job, 0.02, 0.04)


@cause("cpu")
def python_300_ms(job):
    python_bursts(job, 0.3, 0.4)


@cause("sleep")
def sleep_4_ms(job):
    for _ in job.batches():
        for _ in job.planted(0.004):
            time.sleep(0.004)  # planted
        job.run(0.008)


@cause("sleep")
def after_longer_overlapped_work(job):
    for _ in job.batches():
        job.launch(0.07)
        overlapped(0.05)
        job.gpu.synchronize()
        for _ in job.planted(0.03):
            time.sleep(0.03)  # planted


@cause("cpu")
def before_longer_overlapped_work(job):
    for _ in job.batches():
        for _ in job.planted(0.025):
            re.findall(r"\d+ r", TEXT[:20_000]) and max(n for n in range(30_000))  # planted
        job.launch(0.07)
        time.sleep(0.05)
        job.gpu.synchronize()


@cause("decode")
def beside_a_wait_with_no_name(job):
    for _ in job.batches():
        for _ in job.planted(0.03):
            json.loads(TEXT)  # planted
        job.launch(0.07)
        time.sleep(max(job.gpu.stream.free_at_s - time.monotonic(), 0))


@cause("decode")
def partly_overlapped(job):
    for _ in job.batches():
        job.launch(0.03)
        for _ in job.planted(0.08):
            gzip.decompress(PACKED)  # planted
    job.gpu.synchronize()


@cause("cpu")
def the_larger_of_two(job):
    for _ in job.batches():
        job.launch(0.012 * job.is_twin)
        time.sleep(0.01)
        for _ in job.planted(0.04):
            hashlib.sha256(PACKED * 20).digest()  # planted
        job.run(0.05)


@cause("sleep")
def while_the_host_runs_ahead(job):
    for _ in job.batches():
        for _ in range(10):
            job.launch(0.03)
            time.sleep(0.003)
        job.gpu.synchronize()
        for _ in job.planted(0.15):
            time.sleep(0.15)  # planted


def trickle(seconds):
    """A socket on which another process sends a byte every so often."""
    ours, theirs = socket.socketpair()
    code = f"while printf x; do sleep {seconds}; done"
    with theirs:
        subprocess.Popen(["sh", "-c", code], stdout=theirs, stderr=subprocess.DEVNULL)
    return ours


@cause("download")
def one_long_download(job):
    with trickle(0.1) as connection, connection.makefile("rb") as response:
        for _ in job.planted(0.5 * job.seconds):
            response.read(1)  # planted
    job.keep_busy(0.5)


@cause("download")
def a_download_amid_busy_work(job):
    job.keep_busy(0.35)
    with trickle(0.1) as connection:
        for _ in job.planted(0.45 * job.seconds):
            connection.recv(1)  # planted
    job.keep_busy(0.2)


@cause("save")
def a_save_at_the_end(job):
    job.keep_busy(0.55)
    rows = json.loads(TEXT)
    for _ in job.planted(0.45 * job.seconds):
        with tempfile.TemporaryFile() as file:
            pickle.dump([rows, *map(dict, rows * 20)], file)  # planted


@cause("sleep")
def a_pause_every_few_seconds(job):
    for _ in job.batches():
        job.launch(1.6)
        time.sleep(1.5)
        job.gpu.synchronize()
        for _ in job.planted(0.9):
            time.sleep(0.9)  # planted


@cause("cpu")
def one_call_that_holds_the_gil(job):
    import ctypes

    holding = ctypes.PyDLL(None)
    job.keep_busy(0.4)
    for _ in job.planted(0.4 * job.seconds):
        holding.usleep(int(0.4e6 * job.seconds))  # planted
    job.keep_busy(0.2)


@cause("disk")
def reading_from_disk(job):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(2**23))
        for _ in job.batches():
            for _ in job.planted(0.03):
                file.seek(0), file.read()  # planted
            job.run(0.05)


def fetch(seconds):
    time.sleep(seconds)  # planted


def compute(seconds):
    for _ in lasting(seconds):
        sum(n * n for n in range(3000))  # planted


@cause("sleep")
def in_a_thread_pool(job):
    with ThreadPoolExecutor(2) as pool:
        for _ in job.batches():
            for _ in job.planted(0.05):
                list(pool.map(fetch, [0.05, 0.05]))
            job.run(0.07)


@cause("cpu")
def in_a_process_pool(job):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for _ in job.batches():
            for _ in job.planted(0.06):
                pool.apply(compute, [0.06])
            job.run(0.06)


@cause("sleep")
def in_a_producer_thread(job):
    batches = queue.Queue(2)

    def produce():
        while True:
            time.sleep(0.1)  # planted
            batches.put(None)

    threading.Thread(target=produce, daemon=True).start()
    for _ in job.batches():
        job.launch(0.05 * job.is_twin)
        began_s = time.monotonic()
        batches.get()
        job.idle_s += max(time.monotonic() - max(began_s, job.gpu.stream.free_at_s), 0)
        job.run(0.055)


@cause("cpu")
def in_the_thread_that_drives_the_gpu(job):
    worker = threading.Thread(target=python_bursts, args=(job, 0.02, 0.04))
    worker.start()
    worker.join()


@cause("subprocess")
def a_command(job):
    for _ in job.batches():
        for _ in job.planted(0.2):
            subprocess.run(["sleep", "0.2"], check=True)  # planted
        job.run(0.3)


@cause("cpu")
def beside_a_heartbeat_thread(job):
    def beat():
        while True:
            time.sleep(0.5)

    threading.Thread(target=beat, daemon=True).start()
    python_bursts(job, 0.03, 0.05)


def planted_line(program):
    """In the program, or else in the function that it hands the work to."""
    for function in (program, *(globals().get(name) for name in program.__code__.co_names)):
        lines, first = inspect.getsourcelines(function) if inspect.isfunction(function) else ([], 0)
        if found := [first + at for at, line in enumerate(lines) if line.endswith("# planted\n")]:
            return found[0]
    raise LookupError(f"{program.__name__} has no planted line")


def main(name, seconds, is_twin, path, epoch_s):
    program, kind = CAUSES[name]
    job = Job(ScriptedGpu(readings=Readings(path, float(epoch_s))), float(seconds), is_twin == "True")
    with gc.profile() as watch:
        program(job)
    planted = {"line": planted_line(program), "kind": kind, "idle_s": job.idle_s}
    print(json.dumps({"planted": planted, "profile": watch.result.to_dict()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
