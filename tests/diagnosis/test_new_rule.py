"""A new rule is one function, and one line in its package's list."""

import inspect
import pkgutil
from collections.abc import Iterator
from importlib import import_module

import gpucal_flow as gc
from gpucal_flow import diagnosis, health
from gpucal_flow.diagnosis.rules import RULES
from gpucal_flow.diagnosis.rules.too_short import too_short
from gpucal_flow.health.rules import CHECK_RULES, RUN_RULES
from gpucal_flow.health.rules.verdicts import per_gpu
from gpucal_flow.model.findings import Finding
from tests.support import simulation


def test_a_listed_rule_reaches_the_stored_profile_and_the_page(monkeypatch):
    def many_gpus(recording):
        yield Finding("many-gpus", "warn", "Zebra", evidence={"gpus": len(recording.devices)}, topic="usage")

    @per_gpu("Index", passed="Not 2")
    def third_gpu(device, recording):
        return Finding("third-gpu", "fail", "Okapi") if device.index == 2 else None

    monkeypatch.setattr(diagnosis.rules, "RULES", (*RULES, many_gpus))
    monkeypatch.setattr("gpucal_flow.result.RUN_RULES", (*RUN_RULES, third_gpu))
    profile = gc.load(simulation.profile("healthy").to_dict())
    assert [(f.id, f.status, f.subject) for f in profile.findings if f.id in ("many-gpus", "third-gpu")] == [
        ("third-gpu", "fail", "GPU-simulated-2"),
        ("many-gpus", "warn", None),
        ("third-gpu", "pass", None),
    ]
    assert all(title in str(profile) and title in profile.to_html() for title in ("Zebra", "Okapi"))


def test_every_rule_is_listed():
    def is_rule(value):
        signature = inspect.signature(value)
        return list(signature.parameters) == ["recording"] and signature.return_annotation == Iterator[Finding]

    modules = [
        import_module(found.name)
        for package in (diagnosis.rules, health.rules)
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    public = (f for one in modules for name, f in inspect.getmembers(one, inspect.isfunction) if name[0] != "_")
    assert set(filter(is_rule, public)) == {*RULES, *CHECK_RULES, too_short}
