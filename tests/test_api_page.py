"""docs/api.md is what its script makes of today's docstrings, and leaves no public name or option out."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow import airflow

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def page():
    return runpy.run_path(str(DOCS / "make_api.py"))["page"]()


def test_the_page_is_current(page):
    assert (DOCS / "api.md").read_text(encoding="utf-8") == page, "run: python docs/make_api.py"


def test_every_public_name_has_an_entry_with_its_docstring(page):
    entries = dict(re.findall(r"^### (\w+)\n\n(?:```.*?```\n\n)?(.)", page, re.M | re.S))
    assert entries.keys() == {*gc.__all__, *airflow._HOMES} - {"__version__"}
    assert [name for name, first_character in entries.items() if first_character in "|#"] == []


@pytest.mark.parametrize("name", ["profile", "check", "estimate", "pick", "gpu_profile", "gpu_fleet"])
def test_a_docstring_explains_exactly_the_arguments(name):
    function = getattr(gc, name)
    explained = set(re.findall(r":param (\w+):", function.__doc__))
    assert explained == inspect.signature(function).parameters.keys() - {"decorated"}
