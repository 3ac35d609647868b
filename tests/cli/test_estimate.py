import json
import subprocess
import sys

import pytest

import gpucal_flow as gc
from gpucal_flow.cli.estimate import estimate
from gpucal_flow.sizing.memory.job import OPTIONS
from tests.sizing.small_models import LLAMA_8B


@pytest.fixture(autouse=True)
def _config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))


def test_it_shows_the_sizes_the_cards_and_the_defaults(gpucal):
    done = gpucal("estimate", ".", "--method", "lora", "--method", "grpo", "--lora-rank", "8", "--seq", "256")
    found = gc.estimate(LLAMA_8B, method="lora,grpo", lora_rank=8, seq=256)
    assert (
        f"by formula: {found.allocated_gib:.1f} GiB of tensors. Provision {found.required_gib:.1f} GiB" in done.stdout
    )
    for words in ("Unvalidated", "does not fit (no bf16)", "--checkpointing full", "Defaults used: --batch 1 --prec"):
        assert words in done.stdout


def test_the_json_is_that_of_the_function_and_a_switch_may_come_before_the_model(gpucal):
    done = gpucal("estimate", "--compile", "--checkpointing", "config.json", "--batch", "2", "--json")
    expected = gc.estimate(LLAMA_8B, compile=True, checkpointing=True, batch=2).to_dict() | {"model": "config.json"}
    assert json.loads(done.stdout) == expected


def test_every_option_has_a_flag():
    assert {parameter.name for parameter in estimate.params} >= set(OPTIONS)


def test_it_needs_no_torch():
    code = (
        "import sys, gpucal_flow.cli.estimate, gpucal_flow as gc; gc.estimate('7B'); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--checkpointing"], "MODEL is missing"),
        (["7B", "--batch", "-4"], "batch must be a whole number"),
        (["7B", "--checkpointing", "ful"], "did you mean full?"),
        (["-7B"], "from 1M to 10T"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(gpucal, arguments, message):
    done = gpucal("estimate", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
