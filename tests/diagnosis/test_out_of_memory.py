"""A GPU that ran out of memory: where it was, what held the memory, and the one likeliest fix."""

import contextlib
import json
import sys
from dataclasses import replace

import pytest

from gpucal_flow.diagnosis.failure.root_error import failure_of_command
from gpucal_flow.diagnosis.failure.torch_message import figures_in
from gpucal_flow.model.batch_shapes import BatchShapes
from gpucal_flow.model.training import Rank, Training
from gpucal_flow.result import redacted
from tests.support.failures import HEALTHY, error, failed, of_exception, of_output, torch_oom

GIB = 1024
START = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free."
)
END = (
    "Of the allocated memory 30.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated."
)
FIGURES = {"requested": 2 * GIB, "free": GIB, "total": 80 * GIB, "allocated": 30 * GIB, "unallocated": 512}
OTHER, OURS = "Process 7 has 48.00 GiB memory in use.", "has 31.00 GiB memory in use."
CROWDED = f"{START} {OTHER} Including non-PyTorch memory, this process {OURS} {END}"
HIDDEN = f"{START} Including non-PyTorch memory, this process {OURS} {END}"
CAPPED = CROWDED.replace("1.00 GiB is free", "9.00 GiB is free").replace("Of the", "31.00 GiB allowed; Of the")
LIBRARY = "/opt/env/lib/python3.11/site-packages"
FORWARD, BACKWARD = "torch/nn/modules/module.py:_call_impl", "torch/autograd/graph.py:_engine_run_backward"
OPTIMIZER = "torch/optim/adam.py:_init_group"


def printed(*calls, message=None, prefix="", script="/code/train.py"):
    """A child's standard error, with the user's line and then these calls of libraries."""
    frames = [(script, "main"), *(f"{LIBRARY}/{call}".split(":") for call in calls)]
    lines = [line for file, name in frames for line in (f'  File "{file}", line 2, in {name}', "    source()")]
    lines = ["Traceback (most recent call last):", *lines, f"torch.OutOfMemoryError: {message or torch_oom()}"]
    return "".join(f"{prefix}{line}\n" for line in lines)


def training(*ranks):
    return replace(HEALTHY, training=Training(count=ranks[0].count, ranks=list(ranks)))


def rank(count, last=(16, 512), before=(), since_largest=None, **more):
    shapes = BatchShapes(count + 1, [*last], [*last], count if since_largest is None else since_largest, [*before])
    return Rank(count=count, batch_shapes=shapes, **more)


@pytest.mark.parametrize(
    ("message", "others_gib"),
    [
        (CROWDED, 48),
        (f"{START} {OTHER} Process 8 {OURS} {END}".replace("capacity", "capacty"), 48),
        (f"{START} Process 8 {OURS} {END}", 0),
        (f"{START} {END}".replace("PyTorch, and", "PyTorch, with 2.00 MiB allocated in private pools, and"), None),
        (
            "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 80.00 GiB total capacity; 30.00 GiB already "
            "allocated; 1.00 GiB free; 30.50 GiB reserved in total by PyTorch)",
            None,
        ),
    ],
    ids=["a neighbour", "2.1, in a container", "alone in a container", "with CUDA graphs", "before 2.1"],
)
def test_each_wording_of_torchs_message_gives_the_same_figures(message, others_gib):
    assert figures_in(message) == FIGURES | ({} if others_gib is None else {"other_processes": others_gib * GIB})


@pytest.mark.parametrize(
    ("calls", "phase"),
    [
        ([FORWARD, "torch/nn/modules/linear.py:forward"], "forward"),
        ([BACKWARD, FORWARD], "backward"),
        (["torch/optim/optimizer.py:wrapper", OPTIMIZER], "optimizer"),
        (["torch/optim/adam.py:step", "lightning/pytorch/loops/closure.py:closure", FORWARD], "forward"),
        (["transformers/trainer.py:evaluate", FORWARD], "evaluation"),
        (["transformers/generation/utils.py:generate", FORWARD], "generation"),
        (["torch/nn/modules/module.py:to", "torch/nn/modules/module.py:_apply"], "loading"),
        (["torch/nn/functional.py:softmax"], None),
    ],
)
def test_a_childs_traceback_alone_gives_the_phase_and_the_users_line(calls, phase):
    evidence = of_output(printed(*calls)).evidence
    assert (evidence.get("phase"), evidence["file"], evidence["line"]) == (phase, "train.py", 2)


@pytest.mark.parametrize(
    ("calls", "message", "reason"),
    [
        ([FORWARD], CROWDED, "other-processes"),
        ([FORWARD], CAPPED, "capped"),
        ([FORWARD], CROWDED.replace("Of the", "70.00 GiB allowed; Of the"), "other-processes"),
        ([FORWARD], HIDDEN, "outside-pytorch"),
        (["transformers/modeling_utils.py:from_pretrained"], f"{START} {END}", "outside-pytorch"),
        ([FORWARD], HIDDEN.replace("allocate 2.00", "allocate 60.00"), None),
        ([FORWARD], torch_oom("2.00 GiB", "48.00 GiB", "29.00 GiB"), "fragmentation"),
        ([FORWARD], torch_oom("120.00 GiB", "48.00 GiB", "29.00 GiB"), "too-large"),
        (["transformers/modeling_utils.py:from_pretrained"], None, "too-large"),
        ([FORWARD], None, None),
        ([OPTIMIZER], None, None),
    ],
)
def test_the_text_alone_names_a_fix_only_where_it_shows_one(calls, message, reason):
    evidence = of_output(printed(*calls, message=message)).evidence
    assert (evidence["cause"], evidence.get("likely_reason")) == ("gpu-out-of-memory", reason)
    assert evidence["retry_helps"] == ("unknown" if reason in ("other-processes", "outside-pytorch") else "no")


@pytest.mark.parametrize(
    ("process", "reason"),
    [
        (rank(40, allocated_mib=[GIB * (10 + n) for n in range(32)]), "leak"),
        (rank(40, allocated_mib=[GIB * min(10 + 4 * n, 42) for n in range(32)]), None),
        (rank(40, allocated_mib=[GIB * 10 + n for n in range(32)]), None),
        (rank(40, (16, 4096), (16, 512), 0), "long-batch"),
        (rank(40, (16, 4096), (16, 512), 1), None),
        (rank(4, (16, 520), (16, 512), 0), None),
        (rank(40), None),
        (rank(0), "too-large"),
    ],
    ids=["leak", "a cache that filled", "a drip", "long", "long, and done", "barely longer", "nothing new", "at once"],
)
def test_the_steps_before_it_tell_a_leak_from_a_long_batch_from_one_that_never_fits(process, reason):
    evidence = of_output(printed(FORWARD), recording=training(process)).evidence
    assert (evidence.get("likely_reason"), evidence["step"]) == (reason, process.count + 1)
    assert "fitting_batch_size" not in evidence


def test_a_leak_is_not_blamed_for_a_request_that_would_not_have_fitted_without_it():
    leaking = training(rank(40, (16, 4096), (16, 512), 0, allocated_mib=[GIB * (10 + n / 3) for n in range(32)]))
    outputs = (printed(FORWARD, message=torch_oom(size)) for size in ("2.00 GiB", "40.00 GiB"))
    assert [of_output(text, recording=leaking).evidence["likely_reason"] for text in outputs] == ["leak", "long-batch"]


def test_an_evaluation_that_runs_out_is_not_told_to_lower_the_trainings_batch_size():
    finding = of_output(printed("transformers/trainer.py:evaluate", FORWARD), recording=training(rank(40)))
    assert "the evaluation's batch size" in finding.action


def test_a_loop_whose_steps_are_not_seen_is_not_taken_to_be_in_its_first():
    process = Rank(batch_shapes=BatchShapes(500, [16], [16], 499))
    assert not {"step", "likely_reason"} & of_output(printed(BACKWARD), recording=training(process)).evidence.keys()


@pytest.mark.parametrize("shape", [(64, 512), (256, 200)], ids=["as long", "shorter"])
def test_a_batch_size_that_has_fitted_is_named(shape):
    finding = of_output(printed(FORWARD), recording=training(rank(40, shape, (32, 512), 0)))
    assert (finding.evidence["fitting_batch_size"], "batch size to 32" in finding.action) == (32, True)


@pytest.mark.parametrize(("fetched", "expected"), [(22, (None, None)), (23, (23, "16x512"))])
def test_a_failure_outside_the_model_is_in_a_batch_only_if_one_is_unfinished(fetched, expected):
    process = Rank(count=22, batch_shapes=BatchShapes(fetched, [16, 512], [16, 512], fetched - 1))
    recording = replace(HEALTHY, training=Training(count=22, kind="inference", ranks=[process]))
    evidence = of_output(printed(), recording=recording).evidence
    assert (evidence.get("step"), evidence.get("batch_shape")) == expected


@pytest.mark.parametrize("file", ["cupy/cuda/memory.pyx", "/opt/conda/lib/python3.9/contextlib.py"])
def test_a_compiled_librarys_frame_or_another_pythons_is_not_the_users_line(file):
    output = printed("elsewhere:call").replace(f"{LIBRARY}/elsewhere", file)
    assert of_output(output).evidence["file"] == "train.py"


def test_only_the_rank_that_failed_gives_the_step_and_the_shape():
    ranks = training(rank(40, rank=0), rank(40, (16, 4096), (16, 512), 0, rank=1))
    assert of_output(printed(FORWARD, prefix="[rank1]: "), recording=ranks).evidence["batch_shape"] == "16x4096"
    assert not {"step", "batch_shape", "likely_reason"} & of_output(printed(FORWARD), recording=ranks).evidence.keys()


def test_the_error_that_data_parallel_quotes_gives_the_figures_and_the_line():
    text = f"Caught OutOfMemoryError in replica 1 on device 1.\nOriginal {printed(FORWARD, message=CROWDED)}"
    evidence = of_exception(error("torch.OutOfMemoryError", text)).evidence
    assert (evidence["other_processes_mib"], evidence["file"]) == (48 * GIB, "train.py")


@pytest.mark.parametrize("is_bare", [False, True], ids=["with figures", "with nothing else to say"])
def test_the_line_is_stored_without_its_literals_and_redacting_removes_it(tmp_path, is_bare):
    (script := tmp_path / "private_name.py").write_text("import torch\nscores = scorer(batch, key='hunter2')\n")
    output = printed(message="CUDA out of memory.", script=script) if is_bare else printed(FORWARD, script=script)
    profile = failed(failure_of_command(1, output), replace(HEALTHY, devices=[]) if is_bare else HEALTHY)
    assert profile.findings[0].message.endswith('private_name.py:2: scores = scorer(batch, key="...")')
    assert not any(word in json.dumps(profile.to_dict()) for word in ("hunter2", str(tmp_path)))
    assert not any(word in json.dumps(redacted(profile).to_dict()) for word in ("private_name", "scorer"))


def test_output_cannot_have_a_file_read_that_is_not_python(tmp_path):
    (other := tmp_path / "credentials").write_text("\nhunter2\n")
    assert failure_of_command(1, printed(FORWARD, script=other)).root.frame.text is None


def run_out(lengths, *, batch=16, width=256, total_mib=128, leaks=False, **options):
    """Trains a real model until the scripted GPU's allocator refuses. A row of its activations takes 1 KiB."""
    import torch

    import gpucal_flow as gc
    from tests.support.scripted_gpu.beneath_torch import Dispatched, beneath_torch
    from tests.support.scripted_gpu.device import ScriptedGpu

    gpu, kept, line = ScriptedGpu(total_mib=total_mib), [], None
    loader = torch.utils.data.DataLoader(lengths, batch_size=None, collate_fn=lambda n: torch.zeros(batch, n, 8))
    try:
        with beneath_torch(gpu), gc.profile(**options) as watch, Dispatched(gpu, 1e15):
            model = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))
            model.table = torch.nn.Parameter(torch.zeros(total_mib * 2**14))  # a sixteenth of the GPU
            optimizer = torch.optim.Adam(model.parameters(), fused=True)
            for inputs in loader:
                line = sys._getframe().f_lineno + 1
                (model(inputs).mean() + model.table[0]).backward()
                optimizer.step()
                optimizer.zero_grad()
                kept += [torch.zeros(2**20)] if leaks else []
    except RuntimeError:
        return watch.result.findings[0], line
    return None, line


def test_a_real_loop_that_meets_one_long_batch():
    finding, line = run_out([*range(100, 106), 8000])
    keys = ("likely_reason", "step", "phase", "batch_shape", "file", "line")
    assert [finding.evidence[key] for key in keys] == [
        "long-batch",
        7,
        "forward",
        "16x8000x8",
        __file__.split("/")[-1],
        line,
    ]
    assert finding.evidence["tensors_mib"] <= finding.evidence["reserved_mib"] <= 128
    assert "16 x 105 x 8" in finding.message


@pytest.mark.parametrize(
    ("validation", "has_grad", "then", "phase"),
    [([128] * 99, True, [], "evaluation"), ([9000], False, [], "evaluation"), ([128] * 9, False, [9000], "forward")],
    ids=["keeps its graphs", "a long batch", "is over"],
)
def test_a_validation_loop_of_the_users_own_is_an_evaluation_while_it_lasts(validation, has_grad, then, phase):
    import torch

    import gpucal_flow as gc
    from tests.support.scripted_gpu.beneath_torch import Dispatched, beneath_torch
    from tests.support.scripted_gpu.device import ScriptedGpu

    def batches(lengths):
        return torch.utils.data.DataLoader(lengths, batch_size=None, collate_fn=lambda n: torch.zeros(16, n, 8))

    def train(lengths):
        for inputs in batches(lengths):
            model(inputs).mean().backward()
            optimizer.step()

    gpu = ScriptedGpu(total_mib=32)
    model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters())
    with contextlib.suppress(RuntimeError), beneath_torch(gpu), gc.profile() as watch, Dispatched(gpu, 1e15):
        train([128] * 6)
        with torch.set_grad_enabled(has_grad):
            sum(model(inputs).mean() for inputs in batches(validation))
        train(then)
    finding = watch.result.findings[0]
    assert (finding.evidence["phase"], "no_grad" in finding.action) == (phase, has_grad)


def test_a_real_loop_that_leaks():
    assert run_out([128] * 60, leaks=True)[0].evidence["likely_reason"] == "leak"


@pytest.mark.parametrize("batch", [56, 60])
def test_a_real_loop_that_fits_only_once_is_told_a_batch_size_that_does_fit(batch):
    evidence = run_out([512] * 4, batch=batch)[0].evidence
    assert (evidence["likely_reason"], evidence["step"]) == ("too-large", 2)
    assert evidence["fitting_batch_size"] >= batch // 2
    assert run_out([512] * 4, batch=evidence["fitting_batch_size"])[0] is None


def test_without_stacks_no_line_is_stored():
    finding, _ = run_out([8000], stacks=False)
    assert (finding.evidence["likely_reason"], finding.evidence["step"]) == ("too-large", 1)
    assert "file" not in finding.evidence
    assert ".py" not in finding.message
