import json

import pytest

from tests.support import simulation
from tests.support.driver import H100


@pytest.fixture
def stored(tmp_path):
    document = simulation.profile("unused-gpu").to_dict()
    document["context"]["task"] = "[bold]train[/oops]"
    (tmp_path / "p.json").write_text(json.dumps(document))
    return document


def test_report_shows_the_verdict_and_writes_each_format(gpucal, stored, tmp_path):
    done = gpucal("report", "p.json", "--html", "r.html", "--png", "r.png", "--pdf", "r.pdf")
    assert done.returncode == 0
    for words in ("[bold]train[/oops]", "Simulated data", "[warn] GPU 3 was not used", "Peak memory"):
        assert words in done.stdout
    starts = [(tmp_path / name).read_bytes()[:4] for name in ("r.html", "r.png", "r.pdf")]
    assert starts == [b"<!do", b"\x89PNG", b"%PDF"]


def test_report_json_is_the_profile_and_nothing_else(gpucal, stored):
    assert json.loads(gpucal("report", "p.json", "--json").stdout) == stored


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "missing.json: cannot read it"),
        (["folder/missing.json"], "missing.json: cannot read it"),
        (["NoFlow/argo-project.prod.noflow-x7/start/t-1"], "Metaflow knows no such run"),
        (["p.json", "--html", "p.json"], "would be overwritten"),
        (["p.json", "--html", "/dev/null/r.html"], "cannot write"),
    ],
)
def test_report_refuses_in_one_line(gpucal, stored, arguments, message):
    done = gpucal("report", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert message in done.stderr


def test_doctor_says_what_answers_how_fast_and_what_is_missing(driver, gpucal):
    driver.gpus(2, H100).fault(0, "nvmlDeviceGetTemperatureV", "sleep 0.05").fault(
        1, "nvmlDeviceGetTemperatureV", "sleep 0.05"
    )
    found = json.loads(gpucal("doctor", "--json").stdout)
    assert (found["status"], found["driver"]["version"], len(found["devices"])) == ("pass", "580.105.08", 2)
    assert found["call_s"]["temperature"] >= 0.05
    text = gpucal("doctor").stdout
    assert "560 W" in text
    assert any("not supported" in line and "Fan" in line for line in text.splitlines())


def test_doctor_without_a_driver_says_so(no_driver, gpucal):
    done = gpucal("doctor")
    assert (done.returncode, "kernel driver is not loaded" in done.stdout) == (0, True)
