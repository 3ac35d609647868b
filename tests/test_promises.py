"""What users wrote against a release keeps working, and what they stored keeps opening. Only ever add here."""

import inspect
import json
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.cli import gpucal
from gpucal_flow.metaflow.options import ARGUMENTS
from gpucal_flow.report.page import render_page

STORED = Path(__file__).with_name("stored")
FLAGS = {
    "run": "--out --html --xcom --samples --interval",
    "report": "--html --png --pdf --redact --json",
    "check": "--level --min-gpus --min-free-memory-gib --exclusive --skip --set --config --out --out-dir --html "
    "--host --redact --fail-on --exit-zero --json",
    "doctor": "--json",
}


def holds(newer, older):
    """Whether everything in `older` is in `newer`, which may have gained keys."""
    if isinstance(older, dict):
        return all(key in newer and holds(newer[key], value) for key, value in older.items())
    if isinstance(older, list):
        return len(newer) == len(older) and all(map(holds, newer, older))
    return newer == older


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_sample_opens_whole(path):
    stored = json.loads(path.read_text())
    profile = stored.get("gpucal", stored)
    assert holds(gc.load(path).to_dict(), {k: v for k, v in profile.items() if k not in ("report", "content_id")})


@pytest.mark.browser
@pytest.mark.parametrize("path", sorted(STORED.glob("*/xcom-value.json")), ids=lambda path: path.parent.name)
def test_todays_page_draws_a_stored_xcom_value(path, page):
    page.set_content(render_page(json.loads(path.read_text())))
    assert "GPU 3 was lost" in page.locator("h2").inner_text()
    assert (page.locator(".lead .line").count(), page.errors) == (8, [])


def test_the_public_names_and_arguments():
    assert set(gc.__all__) >= {"GpucalError", "Profile", "check", "gpu_profile", "gpu_profile_all", "load", "profile"}
    assert set(dir(gc.Profile)) >= {"status", "findings", "devices", "to_dict", "to_html", "to_records", "plot"}
    assert inspect.signature(gc.profile).parameters.keys() >= {"interval", "samples_path"}
    assert inspect.signature(gc.check).parameters.keys() >= {"level", "redact"}
    decorator = "interval include_artifacts artifact_prefix max_memory_mb samples_path check check_options"
    assert set(ARGUMENTS) >= set(decorator.split())


@pytest.mark.parametrize("command", FLAGS)
def test_the_commands_and_their_flags(command):
    offered = {flag for option in gpucal.get_command(None, command).params for flag in option.opts}
    assert offered >= set(FLAGS[command].split())
