"""Idle lines, stacks and several nodes, as a Report and as text."""

import json
from dataclasses import replace

import pytest

import gpucal_flow as gc
from gpucal_flow.model.failure import RootError
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.hang import Frame, Hang, Stack
from gpucal_flow.model.recording import Recording
from gpucal_flow.report.payload import XCOM_BYTES
from gpucal_flow.report.text import log_text
from gpucal_flow.result import Profile, card_of, recording_of, report_of, xcom_of
from tests.support import cards, multinode, simulation


@pytest.fixture(scope="module")
def large():
    return cards.job(20, odd=[3, 7], lost=[5], seconds=80, interval_s=2)


def test_a_line_has_its_time_cost_kind_call_and_place_in_the_run():
    profile = cards.starved()
    looped, first, *_ = report_of(profile).idle_lines
    assert (first.place, first.time, first.cost) == ("flow.py:31", "24 s", "$4.00")
    assert first.about == "network in pyarrow.parquet.read_table"
    assert (first.when[:9], set(first.when[10:])) == ([1] * 9, {0})
    assert (set(looped.when[:12]), set(looped.when[12:])) == ({0}, {round(42 / 90, 3)})
    assert "flow.py:48  42 s   $7.00  tokens = tokenizer(batch, padding=True)" in str(profile)


def test_a_log_lists_idle_lines_only_beside_a_finding():
    slight = replace(cards.IDLE_LINES[0], idle_s=0.3, idle_gpu_s=1.2)
    healthy = simulation.profile("healthy", 200, context=cards.CONTEXT, idle_lines=[slight])
    assert (slight.place in log_text(report_of(healthy)), slight.place in str(healthy)) == (False, True)
    assert "flow.py:48  42 s" in log_text(report_of(cards.starved()))


def test_findings_of_one_rule_each_show_their_own_cost():
    recording = simulation.recording("input-bound", context=cards.CONTEXT)
    found = [Finding("idle-line", "warn", f"Line {s}", topic="usage", lost_gpu_s=s) for s in (168, 96)]
    report = report_of(Profile(recording, found))
    assert (report.headline, report.notes[1].cost) == ("Line 168: about $7.00 of this step's $20.", "about $4.00")


@pytest.mark.parametrize(("line_s", "warnings"), [(107, ["idle-line"]), (55, ["periodic-stalls", "idle-line"])])
def test_stalls_that_a_line_accounts_for_are_no_second_verdict(line_s, warnings):
    line = replace(cards.IDLE_LINES[0], idle_s=line_s, idle_gpu_s=4 * line_s, spans_s=[[8, 200]])
    profile = simulation.profile("slow-input", 200, context=cards.CONTEXT, idle_lines=[line])
    assert [finding.id for finding in profile.findings if finding.status == "warn"] == warnings


def test_the_culprit_comes_first_and_is_at_the_users_own_line():
    profile = cards.everything()
    stuck, waiting = report_of(profile).stacks
    assert (stuck.who, stuck.is_culprit, waiting.is_culprit) == ("rank 9", True, False)
    assert stuck.frames == ["train.py:86 in step", "train.py:61 in next_batch", "queue.py:171 in get"]
    assert "rank 9 (culprit)  train.py:61 in next_batch, calling get (queue.py)" in str(profile)


def test_inference_is_told_in_batches_items_and_tokens():
    profile = cards.everything()
    tiles = {tile.label: tile for tile in report_of(profile).tiles}
    assert ("Step" in tiles, tiles["Batch"].value, tiles["Batch"].note.endswith("items/s")) == (False, "246 ms", True)
    assert (tiles["Tokens"].value, tiles["Tokens"].note) == ("16,650/s", "12% of the input was padding")
    assert "The mean batch: data 150 ms" in str(profile)


def test_a_gpu_that_ran_out_of_memory_is_drawn_as_what_filled_it():
    figures = {"requested": 2048, "total": 81920, "free": 512, "allocated": 61440, "other_processes": 10240}
    failed = simulation.recording(
        seconds=20, state="failed", root_error=RootError("out of memory", figures_mib=figures)
    )
    bar = report_of(Profile(failed, [])).memory_bar
    shown = {part.label: part.text for part in bar.parts if part.share}
    assert shown == {"tensors": "60.0 GiB", "other processes": "10.0 GiB", "the rest": "9.5 GiB", "free": "512 MiB"}
    assert (sum(part.share for part in bar.parts), "2.0 GiB more" in bar.title) == (pytest.approx(1, abs=1e-3), True)


@pytest.mark.parametrize(
    ("scenario", "ending", "sign", "has_a_cost"),
    [
        ("healthy", {"stopped_on": "hang", "hang": Hang(start_s=60), "stacks": cards.STACKS}, "hung for", True),
        ("idle", {"stopped_on": "idle"}, "mostly idle", True),
        ("memory-near-limit", {"root_error": RootError("OOM", "cuda-out-of-memory")}, "nearly ran out", False),
    ],
)
def test_a_failure_and_the_warning_of_it_are_one_verdict_with_its_cost(scenario, ending, sign, has_a_cost):
    context = replace(cards.CONTEXT, requested_gpus=1)
    report = report_of(simulation.profile(scenario, state="failed", error="It ended", context=context, **ending))
    verdict, *others = report.notes
    assert sign in " ".join([verdict.message, *verdict.also])
    assert [note for note in others if sign in note.title] == []
    assert (report.status, bool(verdict.message), "about $" in report.headline) == ("fail", True, has_a_cost)


@pytest.mark.parametrize(("orchestrator", "whole"), [("metaflow", "step"), ("airflow", "task"), (None, "run")])
def test_the_headline_names_the_whole_cost_in_the_terms_of_where_it_ran(orchestrator, whole):
    profile = cards.starved(context=replace(cards.CONTEXT, orchestrator=orchestrator))
    assert report_of(profile).headline.endswith(f" of this {whole}'s $20.")


def test_deep_stacks_keep_the_users_frames_and_fit_an_xcom_value():
    def deep(rank):
        frames = [Frame(f"library/{'module/' * 8}{rank}.py", line, "call" * 8) for line in range(23)]
        return Stack([rank], [*frames, Frame("train.py", 5, "main", True)], f"rank {rank}")

    profile = simulation.profile("healthy-node", 20, stacks=[*map(deep, range(12)), Stack(label="unread")])
    frames = report_of(profile).stacks[0].frames
    assert (frames[:2], len(frames)) == (["train.py:5 in main", "..."], 11)
    value = xcom_of(profile)
    assert (len(json.dumps(value)) <= XCOM_BYTES, len(value["devices"])) == (True, 8)
    assert value["report"]["stacks"][0]["where"].startswith("train.py:5 in main")


def test_a_large_job_lists_only_the_nodes_and_gpus_that_stand_apart(large):
    report = report_of(large)
    nodes, gpus = report.tables
    assert report.facts[:2] == ["20 nodes (1 missing)", "152 \N{MULTIPLICATION SIGN} H100 80GB HBM3"]
    assert [row[:2] for row in nodes.rows] == [
        ["node 5", "missing"],
        ["gpu-03", "finished"],
        ["gpu-07", "finished"],
        ["17 more", ""],
    ]
    assert [row[0] for row in gpus.rows[:-1]] == ["gpu-03 GPU 0", "gpu-07 GPU 0"]
    assert min(report.lead_charts[0].spread.min) == 99  # of the others


def test_a_large_jobs_table_of_ranks_has_the_stragglers():
    parts = [multinode.node(i, 4, 8, 60, phases={"data": 0.051} if i == 3 else {"backward": 0.11}) for i in range(4)]
    ranks = next(table for table in report_of(gc.merge(parts)).tables if table.title == "Ranks")
    assert sorted(int(row[0]) for row in ranks.rows) == [0, *range(24, 32)]


def test_a_flight_recorders_dumps_lead_with_the_hang():
    hang = Finding("hang", "warn", "The job hung", topic="usage")
    report = report_of(Profile(Recording(state="failed", hang=Hang(), stacks=cards.STACKS), [hang]))
    assert (report.status, report.headline, report.tiles, report.facts) == ("fail", "The job hung.", [], [])


def test_one_bad_node_does_not_hide_another(large):
    def cooled(device):
        is_odd = device.host == "gpu-01" or device.label == "gpu-09 GPU 2"
        power = replace(device.summary["power_w"], mean=100 if device.host == "gpu-01" else 400)
        return replace(device, summary={**device.summary, "power_w": power}) if is_odd else device

    report = report_of(Profile(replace(recording_of(large), devices=list(map(cooled, large.devices))), []))
    hosts = [report.gpu_labels[index].split()[0] for index in report.outliers]
    assert (len(hosts), set(hosts)) == (6, {"gpu-01", "gpu-03", "gpu-07", "gpu-09"})


def test_a_large_jobs_card_keeps_the_outliers_history_and_opens_with_the_same_totals(large):
    card = card_of(large)
    assert [index for index, device in enumerate(card["devices"]) if device["series"]] == card["report"]["outliers"]
    assert len(json.dumps(card)) < 152 / 1024 * 3e6
    opened = gc.load(card)
    assert (opened.totals, opened.status, len(opened.devices)) == (large.totals, large.status, 152)
    assert [len(axes.lines) for axes in large.plot().axes[:1]] == [3]


@pytest.mark.browser
def test_a_large_job_is_drawn_as_a_band_and_its_outliers(large, page):
    page.set_content(large.to_html())
    chart = page.locator(".lead figure").first
    assert (chart.locator(".line").count(), chart.locator(".band.spread").count()) == (3, 1)
    assert page.locator(".legend button").all_inner_texts() == ["gpu-03 GPU 0", "gpu-07 GPU 0"]
    chart.locator(".plot").hover()
    assert (page.locator(".tip tr").count(), page.errors) == (3, [])


@pytest.mark.browser
@pytest.mark.parametrize("make", [cards.starved, cards.everything])
def test_the_first_screen_gives_one_verdict_its_cost_its_fix_and_its_evidence(make, page):
    page.set_content(make().to_html())
    assert "about $" in page.locator("h2").inner_text()
    assert page.locator(".action:visible").count() == 1
    tops = [page.locator(part).first.bounding_box()["y"] for part in ("h2", ".action", ".tiles", ".idle-lines")]
    assert tops == sorted(tops)
    assert page.locator(".idle-lines li").first.inner_text().split("\n")[-2:] == ["42 s", "$7.00"]
    boxes = [one.bounding_box() for one in page.locator(".answer, .lead figure").all()]
    assert (len(boxes), max(box["y"] + box["height"] for box in boxes) <= 800, page.errors) == (3, True, [])
