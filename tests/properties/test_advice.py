"""Whatever the run, its card's advice could not hurt and does not contradict itself."""

import functools
import os
import random
import re
from dataclasses import replace

import pytest

from gpucal_flow.model.recording import Context, Request
from gpucal_flow.model.series import Summary
from gpucal_flow.model.training import Region
from gpucal_flow.result import judge, recording_of, report_of, with_failure_cause
from gpucal_flow.sizing.advice.recommendation import advise
from gpucal_flow.sources.simulated import SCENARIOS
from tests.support import loops, simulation
from tests.support.jobs import job

# What a sentence tells its reader to do, as a reader would take it.
SAYS = {
    "more GPU memory used": r"(Raise the batch|larger batch|Try a batch of|without activation checkpointing)",
    "less GPU memory used": r"Lower the batch",
    "larger GPU": r"(larger GPU|a card with more than)",
    "smaller GPU": r"(smaller GPU|would fit on the)",
    "defragment": r"^(A retry will not help\. )?(First s|S)et PYTORCH_CUDA_ALLOC_CONF",
    "more workers": r"(Set (dataloader_)?num_workers=|dd workers)",
    "fewer workers": r"fewer loader workers",
    "no GPU": r"(Or run this \w+|run it) without one",
    "all is well": r"The request matches",
}
OPPOSITES = [
    ("more GPU memory used", "less GPU memory used"),
    ("more GPU memory used", "larger GPU"),
    ("more GPU memory used", "defragment"),
    ("smaller GPU", "larger GPU"),
    ("smaller GPU", "defragment"),
    ("more workers", "fewer workers"),
    ("no GPU", "smaller GPU"),
    ("no GPU", "all is well"),
    ("larger GPU", "all is well"),
    ("more workers", "all is well"),
]
FOREIGN = {"metaflow": r"@(resources|kubernetes|batch)", "airflow": r"pod's resources|k8s\.", "slurm": r"--gres|--cpus"}
FRAGMENTED = (
    "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. Of the allocated memory 48.00 GiB is "
    "allocated by PyTorch, and 29.00 GiB is reserved by PyTorch but unallocated."
)
ERRORS = [
    "KeyError: 'label'",
    "OutOfMemoryError: CUDA out of memory.",
    FRAGMENTED,
    "MemoryError",
    "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.",
    "exit code 137",
]
GPU_GIB = {
    "unused": 0,
    "small": 8,
    "half": 36,
    "uneven": lambda t_s: 60 + t_s % 7,
    "full": lambda t_s: 72 + t_s % 7,
    "flat": 78,
    "leaking": lambda t_s: 10 + t_s / 30,
}
LOOPS = {"fed": {}, "starved": {"data": 0.3}, "peckish": {"data": 0.012}, "slow optimizer": {"optimizer": 0.1}}


@functools.cache
def readings(gpus, seconds, busy_pct):
    return recording_of(job([GPU_GIB[name] for name in gpus], seconds, busy_pct, context=Context()))


@functools.cache
def rank(loop):
    return loops.rank(**LOOPS[loop])


def level(value):
    return Summary(99, value, value, value, value, value, value)


def context_of(platform, gpus, cpus, ram_gib):
    asked = {"requested_gpus": gpus, "requested_cpus": cpus, "requested_memory_mib": ram_gib * 1024}
    arguments = {"gpu": f"{gpus}", "cpu": f"{cpus}", "memory": f"{ram_gib * 1024}", "disk": "99999"}
    limits = {"nvidia.com/gpu": f"{gpus}", "cpu": f"{cpus}", "memory": f"{ram_gib}Gi", "ephemeral-storage": "99999"}
    return {
        "metaflow": Context("metaflow", requests=[Request("kubernetes", arguments)], **asked),
        "airflow": Context("airflow", pod_resources={"limits": limits}, **asked),
        "slurm": Context(scheduler="slurm", **asked),
        None: Context(),
    }[platform]


def generated(seed):
    """Not drawn by Hypothesis, which repeats its choices too often to reach the rarer pairs."""
    chance = random.Random(seed)

    def one_of(*values):
        return chance.choice(values)

    first = one_of(*GPU_GIB)
    gpus = (first, *one_of((), ("unused",), (first,)))
    run = readings(gpus, 320 if first == "leaking" else one_of(70, 70, 20), one_of(95, 95, 30, 4))
    if sms_pct := one_of(None, 10):
        run = replace(
            run, devices=[replace(d, summary=d.summary | {"sm_activity_pct": level(sms_pct)}) for d in run.devices]
        )
    cpus, ram_gib = one_of(16, 2, 2), one_of(128, 12, 10)
    summary = {"cpu_cores": level(one_of(0.8, 1.5, 1.9)), "cpu_throttled_pct": level(one_of(0, 0, 60))}
    host = replace(run.host, cpu_limit_cores=one_of(cpus, 16), summary=run.host.summary | summary)
    training = None
    if loop := one_of(None, None, *LOOPS):
        reserved_mib = max(run.devices[0].summary["memory_used_mib"].max - 1024, 0) if one_of(True, False) else None
        peaks = {
            "peak_reserved_mib": reserved_mib,
            "peak_allocated_mib": reserved_mib and reserved_mib * one_of(0.4, 0.99),
        }
        timed = replace(rank(loop), allocation_retries=one_of(0, 0, 2) if reserved_mib else None, **peaks)
        training = loops.job(timed, batch_size=32, loader_workers=one_of(0, 2, 16), precision="bf16")
    platform, end_s = one_of(*FOREIGN, None), run.duration_s
    run = replace(
        run,
        host=host,
        training=training,
        context=context_of(platform, len(gpus), cpus, ram_gib),
        software=one_of({}, {}, {}, {"jax": "0.6"}),
        saving=one_of(Region("saving", 1, 1, [[end_s - 1, end_s]]), None) if platform == "metaflow" else None,
    )
    ending = one_of("finished", "finished", "finished", "running", "killed", "failed")
    if ending == "killed":  # as when a live card is loaded later
        return with_failure_cause(replace(run, state="interrupted"), judge(replace(run, state="running")).findings)
    return judge(replace(run, state=ending, error=one_of(*ERRORS) if ending == "failed" else None))


def check(profile):
    run, report = recording_of(profile), report_of(profile)
    assert not [finding for finding in profile.findings if "could not run" in finding.title]
    if report.next_time is None:  # a running task's first minute, in which nothing is advised
        assert (run.state, profile.totals.too_short) == ("running", True)
        return set()
    advice, code = advise(run, profile.findings), report.next_time.details.code or ""
    texts = [*filter(None, (note.action for note in report.notes)), report.next_time.sentence]
    said = {name for name, pattern in SAYS.items() if any(re.search(pattern, text) for text in texts)}
    assert not [pair for pair in OPPOSITES if set(pair) <= said], texts

    platform = run.context.orchestrator or run.context.scheduler
    assert not [name for name, words in FOREIGN.items() if name != platform and re.search(words, f"{texts}{code}")]
    assert "99999" in code or platform not in ("metaflow", "airflow")

    amounts = {"gpu": advice.gpus, "cpu": advice.cpus, "ram": advice.ram_gib, "card": advice.gpu_memory_gib}
    cut = {
        name
        for name, one in amounts.items()
        if None not in (one.requested, one.suggested) and one.suggested < one.requested
    }
    for name in cut:
        assert amounts[name].suggested >= amounts[name].used
    if run.state != "finished" or (run.duration_s < 60 and not run.training):
        assert (cut, said & {"smaller GPU", "no GPU", "all is well"}) == (set(), set()), texts
    if run.state in ("failed", "interrupted"):
        assert "more GPU memory used" not in said, texts
    if run.misses_saving or "more workers" in said:
        assert "ram" not in cut
    if "more workers" in said or any(0 < d.summary.get("utilization_pct", level(1)).mean < 50 for d in run.devices):
        assert "cpu" not in cut
    if said & {"larger GPU", "less GPU memory used", "defragment"}:
        assert "card" not in cut
    if "a card with more than" in report.next_time.sentence:
        assert "defragment" not in said, texts

    # A figure that a finding asks for outright is the one in "Next time".
    for text in texts[:-1]:
        if gpus := re.match(r"Ask for (?:\S*gpu[=:] ?(\d+)|(\d+) GPU)", text):
            assert int(gpus[1] or gpus[2]) == advice.gpus.suggested < advice.gpus.requested
        if cpus := re.search(r"[Aa]sk for (?:\S*cpu\S*[=:] ?(\d+)|(\d+) CPU)", text):
            assert int(cpus[1] or cpus[2]) == advice.cpus.suggested
        if "wait for I/O" in text and advice.cpus.suggested:  # such workers need no CPU each
            assert advice.cpus.suggested >= 2 * run.host.series["cpu_cores"].mean[-1]
        elif (workers := re.search(r"Set num_workers=(\d+)", text)) and advice.cpus.suggested:
            assert int(workers[1]) < advice.cpus.suggested
    return said


def test_generated_runs():
    seen = set()
    for seed in range(500 * int(os.environ.get("PROPERTY_SCALE", "1"))):
        try:
            seen |= check(generated(seed))
        except AssertionError as error:
            raise AssertionError(f"generated({seed})") from error
    assert seen == SAYS.keys(), "a phrase that no card has cannot contradict anything"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_simulated_scenarios(scenario):
    run = simulation.recording(scenario, 64, interval_s=2.0)
    for platform in (*FOREIGN, None):
        context = context_of(platform, len(run.devices), 16, 128)
        check(judge(replace(run, context=context)))
        check(judge(replace(run, context=context, state="failed", error=FRAGMENTED)))
