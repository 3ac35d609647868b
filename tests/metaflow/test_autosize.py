"""autosize=True in real flows. runs/test_autosize.py has the decision's cases."""

import re

import pytest

from tests.support.driver import FIRST_READING, H100
from tests.support.flows import AS_A_POD, Flow, on_s3, one_step

pytestmark = pytest.mark.compat

CONTEXTS = "[t.data.gpu_profile_data['gpucal']['context'] for t in run['start']]"
STEP = "@gpu_profile(autosize=True,interval=0.2) @resources(gpu=1,cpu=16,memory=64000)"
SHORT_RUNS_COUNT = """from gpucal_flow import result
from gpucal_flow.sizing.advice import usage
usage._LONG_ENOUGH_S, result.too_short = 0, lambda recording: ()"""


def in_force(context):
    return context["requested_gpus"], context["requested_cpus"], context["requested_memory_mib"]


def test_an_over_asked_step_shrinks_after_three_runs(driver, tmp_path):
    driver.gpus(1, H100, utilization=99)
    driver.log_calls()
    flow = Flow(tmp_path, one_step(STEP, f"os.system({FIRST_READING!r})", SHORT_RUNS_COUNT))
    flow.environment["GPUCAL_AUTOSIZE_TIMEOUT"] = "60"
    logs = [flow.run() for _ in range(4)]
    assert [re.findall(r"gpucal: Autosize (left|cut)\b.* (?:has|last) (\d)", log) for log in logs] == [
        [("left", "0")],
        [("left", "1")],
        [("left", "2")],
        [("cut", "3")],
    ]
    assert "to 1,024 MiB" in logs[-1]
    (context,), ids = flow.ask(f"[{CONTEXTS}, [finding.id for finding in gc.load(run['start'].task).findings]]")
    assert (context["requested_gpus"], context["requested_memory_mib"], "autosize" in ids) == (1, 1024, True)
    assert context["autosize"] == {
        "outcome": "resized",
        "written_cpus": 16,
        "written_memory_mib": 64000,
        "runs": 3,
        "not_counted": None,
    }


@pytest.mark.slow
def test_a_step_whose_runs_are_short_is_told_why_nothing_changes(driver, tmp_path):
    flow = Flow(tmp_path, one_step(STEP, "wait_for_card()"))
    flow.environment["GPUCAL_AUTOSIZE_TIMEOUT"] = "60"
    flow.run()
    assert "has 0. The last run does not count: it was too short to show its peak, which takes 60 s" in flow.run()


@pytest.mark.slow
def test_a_history_that_is_not_read_in_time_leaves_the_request(driver, tmp_path):
    flow = Flow(tmp_path, one_step(STEP, "pass"))
    flow.environment["GPUCAL_AUTOSIZE_TIMEOUT"] = "0"
    assert "The earlier runs could not be read" in flow.run()
    assert in_force(flow.ask(CONTEXTS)[0]) == (1, 16, 64000)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_pod_shrinks_and_recovers_from_a_run_that_outgrows_it(driver, tmp_path, s3):
    """Each run is long enough by the product's own rule. The kill is the kernel's, for a pod over its limit."""
    body = """
        if float(os.environ.get("NEEDS_MIB", 0)) > float(os.environ["POD_MEMORY"]):
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(110):
            time.sleep(0.1)
            gc.step()
    """
    driver.gpus(1, H100, utilization=99)
    decorators = f"@retry(times=1) {STEP.replace('True', 'True,retry_by_cause=True')} @kubernetes"
    flow = Flow(tmp_path, one_step(decorators, body, AS_A_POD))
    on_s3(flow, s3)
    flow.environment["GPUCAL_AUTOSIZE_TIMEOUT"] = "60"
    for _ in range(4):
        flow.run()
    flow.environment["NEEDS_MIB"] = "5000"
    assert "A retry always gets it" in flow.run()
    assert "A run outgrew its memory" in flow.run()
    pods = [tuple(map(float, line.split())) for line in (tmp_path / "pods").read_text().splitlines()]
    written, small = (1, 16, 64000), pods[3]
    assert pods == [written] * 3 + [small, small, written, written]
    assert (small[0], small[1] <= 2, small[2]) == (1, True, 1024)
