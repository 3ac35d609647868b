"""retry_by_cause=True in real flows: how often the body runs, and which error the task keeps."""

import textwrap

import pytest

from tests.support.flows import AS_A_POD, Flow, on_s3, one_step

pytestmark = pytest.mark.compat

FAILURES = """
    OutOfMemoryError = type("OutOfMemoryError", (RuntimeError,), {"__module__": "torch"})
    def work(error=None):
        print(current.step_name, file=open("bodies", "a"), flush=True)
        if error:
            raise error
    OOM = OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
"""
ORIGINAL = ["torch.OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB."]
BY_CAUSE = "@retry(times=2,minutes_between_retries=0) @gpu_profile(retry_by_cause=True)"


def bodies(flow):
    return (flow.folder / "bodies").read_text().split()


def test_what_would_repeat_runs_once_and_the_rest_keeps_its_retries(driver, tmp_path):
    source = """
    def alert(finding, profile):
        if finding.id == "failure-cause":
            print(current.step_name, file=open("alerts", "a"), flush=True)
    @gpu_profile_all(retry_by_cause=True, on_finding=alert)
    class F(FlowSpec):
        @retry(times=2)
        @resources(gpu=1)
        @step
        def start(self):
            work([RuntimeError("NCCL error: ncclRemoteError"), TimeoutError("a download"), None][current.retry_count])
            self.next(self.caught)
        @catch(var="error")
        @retry(times=2)
        @resources(gpu=1)
        @step
        def caught(self):
            work(OOM)
            self.next(self.end)
        @retry(times=2)
        @resources(gpu=1)
        @step
        def end(self):
            work(OOM)
    """
    flow = Flow(tmp_path, FAILURES + source)
    output = flow.run(succeeds=False)
    assert bodies(flow) == ["start"] * 3 + ["caught", "end"]
    assert (tmp_path / "alerts").read_text().split() == ["start"] * 2 + ["caught", "end"]
    assert "the GPU ran out of memory. That would repeat, so it is not run again" in output.split("Step failure")[1]
    assert "A retry can help" in output
    assert "your own retry policy holds" in output
    errors, attempts, causes = flow.ask(
        """[[(e.type, e.exception, "work(OOM)" in e.stacktrace)
             for e in (run["caught"].task.data.error, run["end"].task.exception)],
        [run[name].task.current_attempt for name in ("caught", "end")],
        [gc.load(run[name].task).findings[0].evidence["cause"] for name in ("caught", "end")]]"""
    )
    assert errors == [[*ORIGINAL, True]] * 2
    assert (attempts, causes) == ([1, 0], ["gpu-out-of-memory"] * 2)


@pytest.mark.slow
def test_under_a_scheduler_the_retries_raise_the_first_error_without_the_body(driver, tmp_path):
    """Argo Workflows launches each retry itself, which is what `run` does once our hook finds nothing that it knows."""
    before = (
        FAILURES
        + "    from gpucal_flow.metaflow import launch_hooks\n    launch_hooks.PendingAttempt.of = lambda args: None"
    )
    flow = Flow(tmp_path, one_step(BY_CAUSE, "work(OOM)", before))
    flow.run(succeeds=False)
    assert bodies(flow) == ["start"]
    task = "run['start'].task"
    found = flow.ask(
        f"[{task}.current_attempt, {task}.exception.type, {task}.exception.exception,"
        f" 'work(OOM)' in {task}.exception.stacktrace, gc.load({task}).to_dict()['context']['attempt']]"
    )
    assert found == [2, *ORIGINAL, True, 0]


@pytest.mark.slow
@pytest.mark.parametrize("catch", ["", "@catch"])
def test_no_pod_is_started_for_a_pointless_retry(driver, tmp_path, s3, catch):
    before = AS_A_POD + textwrap.dedent(FAILURES)
    flow = Flow(tmp_path, one_step(f"{catch} {BY_CAUSE} @kubernetes(gpu=1)", "work(OOM)", before))
    on_s3(flow, s3)
    flow.run(succeeds=bool(catch))
    assert (bodies(flow), len((tmp_path / "pods").read_text().splitlines())) == (["start"], 1)


@pytest.mark.slow
def test_a_kill_without_a_cause_keeps_its_retries(driver, tmp_path):
    body = "work()\nif current.retry_count < 2: os.kill(os.getpid(), signal.SIGKILL)"
    flow = Flow(tmp_path, one_step(BY_CAUSE, body, FAILURES))
    flow.run()
    assert bodies(flow) == ["start"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "attempts"),
    [
        ("OOM, OOM", 1),
        ("RuntimeError('NCCL error: ncclRemoteError'), OOM", 1),
        ("RuntimeError('uncorrectable ECC error encountered'), RuntimeError('device-side assert triggered')", 2),
    ],
    ids=["both ran out", "the first lost its peer", "bad hardware"],
)
def test_the_nodes_of_a_parallel_step_run_again_together_or_not_at_all(driver, tmp_path, errors, attempts):
    source = f"""
    class F(FlowSpec):
        @step
        def start(self): self.next(self.train, num_parallel=2)
        @retry(times=1)
        @gpu_profile(retry_by_cause=True, autosize=True)
        @parallel
        @step
        def train(self):
            work()
            done = f".metaflow/F/*/train/*_node_1/{{current.retry_count}}.DONE.lock"
            while not (current.parallel.node_index or [*Path().glob(done)]):
                time.sleep(0.1)
            raise [{errors}][current.parallel.node_index]
            self.next(self.join)
        @step
        def join(self, inputs): self.next(self.end)
        @step
        def end(self): pass
    """
    flow = Flow(tmp_path, FAILURES + source)
    output = flow.run(succeeds=False)
    assert output.count("gpucal: Autosize left the request as it was written. It names no CPUs") == 2 * attempts
    assert bodies(flow) == ["train"] * 2 * attempts
