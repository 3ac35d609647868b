"""The public interface shows itself in an editor, and each signature lists exactly the options behind it."""

import ast
import dataclasses
import inspect
import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.metaflow.options import ARGUMENTS
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.sizing.memory import job, tracing

ROOT = Path(__file__).parents[1]
RUN_OPTIONS = set(inspect.signature(resolve_settings).parameters)
ACTS_ON_WORK = {"autosize", "retry_by_cause"}
CALLS = ("profile", "gpu_profile", "gpu_profile_all", "gpu_fleet", "check", "estimate", "pick", "load", "compare")
CALLS += ("merge", "history")


def parameters(function):
    return inspect.signature(function).parameters


@pytest.mark.parametrize("name", CALLS)
def test_every_option_is_named_and_typed(name):
    function = getattr(gc, name)
    assert [one for one in parameters(function).values() if one.kind is one.VAR_KEYWORD] == []
    hints = typing.get_type_hints(function.__init__ if isinstance(function, type) else function)
    assert hints.keys() - {"return"} == parameters(function).keys()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("profile", RUN_OPTIONS),
        ("check", {"redact", "config", *(field.name for field in dataclasses.fields(Criteria))}),
        ("estimate", {"model", "example_input", "gpu", *job.OPTIONS, *tracing._OPTIONS}),
    ],
)
def test_a_signature_lists_exactly_the_options_behind_it(name, options):
    assert parameters(getattr(gc, name)).keys() == options


def test_the_decorators_take_the_options_of_a_run_and_check_each_of_their_own():
    assert set(ARGUMENTS) > RUN_OPTIONS
    for decorator in (gc.gpu_profile, gc.gpu_profile_all):
        assert parameters(decorator).keys() == {"decorated", *ARGUMENTS}
        decorator(**{name: parameters(decorator)[name].default for name in ARGUMENTS})
        for name in set(ARGUMENTS) - {"check"}:  # whose value is refused as a "level"
            with pytest.raises(gc.GpucalError, match=name):
                decorator(**{name: ["not", "this"]})


def test_metaflow_is_given_only_the_arguments_that_were_written():
    assert gc.gpu_profile(interval=2).get_args_kwargs() == ([], {"interval": 2})
    assert gc.gpu_fleet().get_args_kwargs() == ([], {})


@pytest.mark.parametrize(
    ("name", "args", "wrong", "right"),
    [
        ("check", (), "min_gpu", "min_gpus"),
        ("estimate", ("7B",), "lora_rnak", "lora_rank"),
        ("gpu_profile", (), "intervall", "interval"),
        ("gpu_profile_all", (), "base_line", "baseline"),
    ],
)
def test_a_misspelt_option_is_refused_with_the_nearest(name, args, wrong, right):
    with pytest.raises(gc.GpucalError, match=f"'{wrong}'; did you mean {right}"):
        getattr(gc, name)(*args, **{wrong: 1})


def test_type_checkers_see_the_names_that_load_on_first_use():
    tree = ast.parse(Path(gc.__file__).read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    seen = {alias.name: node.module for node in imports for alias in node.names}
    assert set(gc.__all__) == {"__version__", *gc._HOMES}
    for name in gc._HOMES:
        assert seen[name] == getattr(gc, name).__module__


def test_whatever_a_public_call_returns_can_be_imported_from_the_top():
    def ours(hint):
        own = [hint] if getattr(hint, "__module__", "").startswith("gpucal_flow") else []
        return own + [kind for inner in typing.get_args(hint) for kind in ours(inner)]

    functions = [getattr(gc, name) for name in CALLS if inspect.isfunction(getattr(gc, name))]
    for kind in (gc.Profile, gc.Comparison, gc.Pick, gc.Watch):
        functions += [one.fget for one in vars(kind).values() if isinstance(one, property)]
    returned = {kind for function in functions for kind in ours(typing.get_type_hints(function)["return"])}
    assert {gc.Finding, gc.Estimate} < returned
    assert [kind for kind in returned if getattr(gc, kind.__name__, None) is not kind] == []


def test_importing_the_package_imports_nothing_else_of_ours():
    code = "import sys, gpucal_flow; print(*sorted(name for name in sys.modules if 'gpucal_flow' in name))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in printed if name.startswith("gpucal_flow")] == ["gpucal_flow", "gpucal_flow.version"]


def airflow_parameters(file, *names):
    """From the source, since importing Airflow takes seconds, changes logging and writes to its home."""
    node = ast.parse((ROOT / "gpucal_flow" / "airflow" / file).read_text())
    for name in names:
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    return {one.arg: (ast.unparse(one.annotation), default and ast.unparse(default)) for one, default in pairs}


def test_the_task_decorator_and_the_fleet_check_list_the_operators_options():
    operator = airflow_parameters("operators.py", "GpuCheckOperator", "__init__")
    work = {"python_callable", "op_args", "op_kwargs", "bash_command", "env"}
    assert operator.keys() > RUN_OPTIONS
    assert airflow_parameters("decorators.py", "gpu_profile_task") == {k: operator[k] for k in operator.keys() - work}
    of_a_check = {name: operator[name] for name in operator.keys() - work - RUN_OPTIONS - ACTS_ON_WORK}
    own = airflow_parameters("fleet.py", "GpuFleetCheck", "_construct")
    assert airflow_parameters("fleet.py", "GpuFleetCheck", "__init__") == own | of_a_check


USERS_CODE = """\
import gpucal_flow as gc
from gpucal_flow.airflow import GpuCheckOperator, GpuFleetCheck, gpu_profile_task

with gc.profile(interval=0.5) as watch:
    findings: list[gc.Finding] = watch.result.findings
estimate: gc.Estimate = gc.estimate("7B", method="lora", batch=4, checkpointing=True)
choice: gc.Pick = gc.pick(estimate, provider="aws")
devices: list[gc.Device] = gc.check("smoke", min_gpus=8, skip=["power-limit"]).devices
gc.gpu_profile(check="smoke", check_options={"exclusive": True})
GpuFleetCheck(queues=["gpu01"], level="smoke", pool="gpus")
gc.Profiel  # attr-defined
gc.check(min_gpu=8)  # call-arg
gc.check(burn_s=[60])  # arg-type
gc.estimate("7B", bacth=4)  # call-arg
gc.estimate("7B").required  # attr-defined
gc.gpu_profile(intervall=2)  # call-arg
gc.gpu_profile_all(torch="no")  # arg-type
gc.gpu_fleet(artifacts="checks")  # call-arg
GpuCheckOperator(task_id="gate", level=3)  # arg-type
GpuFleetCheck(queues=["gpu01"], level=3)  # arg-type
gpu_profile_task(level=3)  # arg-type
"""


@pytest.mark.slow
def test_mypy_finds_a_users_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "user.py").write_text(USERS_CODE)
    command = [sys.executable, "-m", "mypy", "--output", "json", tmp_path / "user.py"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    found = {(error["line"], error["code"]) for error in errors if error["file"].endswith("user.py")}
    marks = (re.search(r"# (\S+)$", line) for line in USERS_CODE.splitlines())
    assert found == {(number, mark[1]) for number, mark in enumerate(marks, 1) if mark}
