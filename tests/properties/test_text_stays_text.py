"""Text from a file, a driver or a task never becomes markup, a formula, a command or a terminal's code."""

import ast
import csv
import html.parser
import io
import json
import os
import pty
import shlex
import subprocess
import sys
from dataclasses import replace
from datetime import datetime

import matplotlib
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import gpucal_flow as gc
from gpucal_flow.bench.model import Bench, BenchPlan, Gemm, RankInfo, Stop
from gpucal_flow.bench.rules import bench_findings
from gpucal_flow.bench.view import bench_page, build_bench_report
from gpucal_flow.cli import main
from gpucal_flow.fleet.screening import absent, result_of, screen_tasks
from gpucal_flow.fleet.text import fleet_markdown
from gpucal_flow.fleet.view import build_fleet_report, fleet_page
from gpucal_flow.health.check.run import refusal
from gpucal_flow.model.reading import Reading
from gpucal_flow.monitor.samples import SampleFile
from gpucal_flow.report.page import framed, render_page
from gpucal_flow.report.text import log_text
from gpucal_flow.result import recording_of, report_of
from gpucal_flow.runs.flow_run import FlowRun
from gpucal_flow.util.errors import describe, warn
from gpucal_flow.util.wording import printable
from tests.properties.drawing import seeded, stored, texts_of
from tests.support import fleets

ODD = "_odd[/red]</script><img src=x onerror=top.ran=1>$\\frac{$\x1b[2J\x9b\u202e\r\n[pass] forged\ud800"
TEXTS = texts_of(
    *"\\`*_<>[]()|&~$@#!=+-;,'\" \t\r\n\x1b\x85\u2028\ud800aé",
    *("</script>", "<!--", "&amp;", "http://a.example", "](b)", "$(x)", "    ", "1."),
    most=6,
).map("x{}x".format)
# What must be one of a few words, or a time.
_FIXED = ("format", "status", "state", "blame", "started_at", "topic", "level", "orchestrator")


def renamed(value, text, key=""):
    """With `text` in every string that is free."""
    if isinstance(value, dict):
        return {name: renamed(item, text, name) for name, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, text, key) for item in value]
    return text + value if isinstance(value, str) and key not in _FIXED else value


def odd_profile(text=ODD, name="profile.json"):
    document = renamed(stored(name), text)
    document["devices"][0]["index"] = None  # so that its UUID labels it
    document["findings"].append(fleets.trouble("fail", title=text, message=text, action=text))
    return document


def is_plain(output):
    return all(line.isprintable() and not line.startswith("[pass] forged") for line in output.split("\n"))


def elements(page):
    found, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


@seeded(8)
@given(TEXTS)
def test_a_page_and_its_frame_have_the_same_elements_whatever_they_show(text):
    page = render_page({"name": text}, reload_token=text)
    assert elements(page) == elements(render_page({}, reload_token=""))
    assert "<!--" not in page
    ((_, frame),) = elements(framed(page))
    assert frame["srcdoc"] == page


@pytest.mark.browser
def test_every_kind_of_page_shows_odd_text_as_text(page):
    profile, run = gc.load(odd_profile()), FlowRun(ODD)
    run.add(f"Flow/1/{ODD.replace('/', '')}/2", ODD, profile)
    run.unreadable["Flow/1/a/3"] = ODD
    ranks, gemms = [RankInfo(0, ODD, 0, ODD, ODD, ODD)], [Gemm(0, 5.0, ODD, 8, 1)]
    bench = Bench(BenchPlan(["gemm"], [4], [], 1, 1, 1), 1, ODD, ranks, gemms, stop=Stop("error", ODD, [0], ODD))
    pages = [
        profile.to_html(),
        gc.load(odd_profile(name="check-result.json")).to_html(),
        gc.compare(profile, profile).to_html(),
        run.to_html(),
        bench_page(bench, build_bench_report(bench, bench_findings(bench))),
        fleet_page(build_fleet_report(screen_tasks([absent(ODD, ODD)], ODD))),
    ]
    for text in pages:
        page.goto("about:blank")
        page.set_content(text)
        assert "<img src=x onerror=top.ran=1>" in page.locator("main").text_content()
        assert (page.evaluate("window.ran"), page.locator("img").count(), page.errors) == (None, 0, [])


@seeded(16)
@given(TEXTS)
def test_markdown_has_the_same_structure_and_shows_the_text_as_it_was(text):
    def parsed(name):
        finding = fleets.trouble("fail", title=name, message=name, action=name)
        fleet = fleets.rolled_up([fleets.node("a", model=name, screening=name, findings=[finding])])
        blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(fleet_markdown(build_fleet_report(fleet)))
        tokens = [token for block in blocks for token in block.children or [block]]
        return [(token.type, token.content) for token in tokens]

    assert parsed(text) == [(kind, content.replace("NAME", printable(text))) for kind, content in parsed("NAME")]


@seeded(16)
@given(TEXTS)
def test_the_node_list_to_paste_holds_only_hosts(label):
    named = result_of(fleets.node("box"), "box")
    report = build_fleet_report(screen_tasks([named, absent("gpu01", "Gone."), absent(label, "Gone.")], "7"))
    assert "gpu01" in report.exclude
    assert shlex.quote(word := report.exclude.replace("[", "").replace("]", "")) == word


@seeded(8)
@given(TEXTS, st.sampled_from(["metaflow", "airflow"]))
def test_the_code_to_paste_loads_that_very_name(text, orchestrator):
    document = stored("profile.json")
    document["context"] |= {"orchestrator": orchestrator, "task": text, "artifact": text}
    (code,) = (one.code for one in report_of(gc.load(document)).folded if one.title == "Load this profile")
    assert [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)] == [text]


@seeded(16)
@given(TEXTS.map(lambda text: text[1:]))
def test_a_sample_is_one_row_and_no_formula_whichever_separator_a_spreadsheet_expects(tmp_path, subject):
    samples = SampleFile(tmp_path / "samples.csv", datetime(2026, 1, 5), simulated=False)
    samples.write([Reading(1.0, subject, {"power_w": 5.0}, {})])
    samples.close()
    for separator in ",;\t":
        with (tmp_path / "samples.csv").open(newline="", encoding="utf-8") as file:
            _, row = csv.reader(file, delimiter=separator)
        assert not any(cell.startswith(("=", "+", "-", "@")) for cell in row)


@seeded(16)
@given(TEXTS, st.sampled_from([1, 10_000]))
def test_an_error_or_a_warning_is_one_short_line(capsys, text, repeats):
    warn(text)
    (warning,) = capsys.readouterr().err.splitlines()
    lines = [warning, describe(OSError(text)), str(gc.GpucalError(text * repeats))]
    assert all(line.isprintable() and len(line) <= 2000 for line in lines)


def test_what_python_prints_and_a_task_logs_is_plain():
    profile = gc.load(odd_profile())
    comparison = gc.compare(profile, profile)
    outputs = [str(profile), log_text(report_of(profile)), refusal(profile), str(comparison), repr(comparison)]
    assert all("_odd[/red]" in output and is_plain(output) for output in outputs)


@pytest.mark.parametrize(
    "command",
    [
        "report profile.json",
        "report check.json",
        "report log.csv",
        "compare profile.json {odd}.profile",
        "fleet nodes",
        "pick --vram-gib 5 --prices prices.csv",
        "pick estimate.json",
        "estimate {odd}.json",
        "lint {odd}.py",
        "report {odd}",
        "check --set {odd}=1",
        "--{odd}",
    ],
)
def test_what_a_command_prints_is_plain(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    text = ODD.replace("\ud800", "")
    name = text.replace("/", "")
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 2, "vocab_size": 99}
    contents = {
        "profile.json": json.dumps(odd_profile()),
        f"{name}.profile": json.dumps(odd_profile()),
        "check.json": json.dumps(odd_profile(name="check-result.json")),
        "log.csv": f'timestamp,name,utilization.gpu,"{text}"\n1,"{text}",5,0\n2,"{text}",5,0\n',
        "prices.csv": f'gpu,price,memory_mib,provider,instance,region\n"{text}",1,9000,"{text}","{text}","{text}"\n',
        "estimate.json": json.dumps({"format": "gpucal.estimate", "required_gib": 5, "evidence": ODD}),
        f"{name}.json": json.dumps({"model_type": "gpt2", **sizes}),
        f"{name}.py": "import torch\ntorch.utils.data.DataLoader(d)\nloss.cuda().backward()\n",
    }
    for file, content in contents.items():
        (tmp_path / file).write_text(content, encoding="utf-8")
    fleets.save(tmp_path / "nodes", fleets.node("a", model=ODD, findings=[fleets.trouble("fail", message=ODD)]))

    with pytest.raises(SystemExit):
        main([word.format(odd=name) for word in command.split()])
    output = "".join(capsys.readouterr())
    assert "_odd[" in output
    assert is_plain(output)


def test_a_patch_shown_on_a_terminal_is_plain(tmp_path):
    (tmp_path / "a.py").write_text("import torch  # \x1b[2J\ntorch.utils.data.DataLoader(d)\nloss.cuda().backward()\n")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:  # noqa: PTH123
        command = [sys.executable, "-m", "gpucal_flow", "lint", "a.py", "--diff"]
        subprocess.run(command, cwd=tmp_path, stdout=terminal, env=os.environ | {"NO_COLOR": "1"}, check=True)
        shown = b""
        while b"backward" not in shown:
            shown += screen.read(4096)
    assert b"pin_memory=True" in shown
    assert b"\x1b[2J" not in shown


def test_a_figure_draws_odd_text_as_it_is_and_stays_its_size():
    document = odd_profile()
    busy = document["devices"][0]["series"]["utilization_pct"]
    profile = gc.load(document | {"devices": [{"uuid": ODD, "series": {"utilization_pct": busy}}], "host": {}})
    with matplotlib.rc_context({"text.usetex": True}):
        for_tex = profile.plot()
    names = [*for_tex.texts, *for_tex.axes[0].get_legend().get_texts()]
    assert sum(name.get_text().startswith("_odd[/red]") for name in names) == 2
    assert not any(name.get_usetex() for name in names)

    recording = recording_of(profile)
    recording = replace(recording, context=replace(recording.context, task=ODD * 10_000))
    figure = gc.Profile(recording, profile.findings).plot()
    assert figure.get_figheight() < for_tex.get_figheight() + 1
    figure.savefig(io.BytesIO(), format="png", dpi=20)  # mathtext would fail on the open brace
