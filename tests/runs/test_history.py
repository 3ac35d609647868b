import csv
import gzip
import io
import json
import os
import re
import shutil
from datetime import date, datetime, timedelta, timezone
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.model import codec
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Context
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.runs.gathering import as_time
from gpucal_flow.runs.history.result import history
from gpucal_flow.runs.summaries import summary_of
from gpucal_flow.storage import files
from tests.support import simulation
from tests.support.histories import START, profile, recording

STORED = Path(__file__).parents[1] / "stored" / "version-1"
SUMS = ("held_gpu_s", "idle_gpu_s", "usd", "idle_usd")
PRICED = {"price_per_hour": 10}
MARKUP = "<img src=x onerror=top.ran=1></script>"


def of(*profiles, **options):
    return history(*profiles, **options).to_dict()


def only_step(*profiles):
    (step,) = of(*profiles)["steps"]
    return step


def saved(folder, *profiles):
    folder.mkdir(exist_ok=True)
    for number, one in enumerate(profiles):
        (folder / f"{number}.json").write_text(json.dumps(one.to_dict()))
    return folder


@pytest.fixture(scope="module")
def team():
    """Ten nights. `embed` gets slower at run 7, with a new commit."""
    ana = PRICED | {"user": "ana", "project": "search"}
    slower = {"busy": 25, "duration_s": 7200, "context": ana | {"git_commit": "b"}}
    return [
        *(profile(run, "embed", busy=50, context=ana | {"git_commit": "a"}) for run in range(1, 7)),
        *(profile(run, "embed", **slower) for run in range(7, 11)),
        *(profile(run, "train", busy=90, gpu_gib=70, context=ana) for run in range(1, 11)),
        profile(3, MARKUP.replace("/", ""), flow="G", busy=80, context=PRICED | {"user": "=bo"}),
    ]


def test_steps_flows_users_and_projects_are_summed_and_the_most_idle_comes_first(team):
    found = of(team)
    assert (found["format"], found["runs"], found["tasks"], found["simulated"]) == ("gpucal.history", 11, 21, False)
    embed, train, _ = found["steps"]
    assert (embed["name"], embed["runs"], train["name"]) == ("F/embed", 10, "F/train")
    assert [embed[key] for key in SUMS] == [14 * 3600, 9 * 3600, 140, 90]
    assert [found[key] for key in SUMS] == pytest.approx([25 * 3600, 10.2 * 3600, 250, 102])
    groups = {key: [(one["name"], one["usd"]) for one in found[key]] for key in ("flows", "users", "projects")}
    assert groups == {
        "flows": [("F", 240), ("G", 10)],
        "users": [("ana", 240), ("=bo", 10)],
        "projects": [("search", 240), (None, 10)],
    }


def test_a_change_is_named_with_its_run_and_what_differed(team):
    embed, train, _ = of(team)["steps"]
    changes = [[one[key] for key in ("figure", "run", "before", "after", "differences")] for one in embed["changes"]]
    assert changes == [["usd", "7", 10, 20, ["commit"]], ["idle_share", "7", 0.5, 0.75, ["commit"]]]
    assert ([point["usd"] for point in embed["trend"]], train["changes"]) == ([10] * 6 + [20] * 4, [])


def test_step_time_and_memory_have_trends_and_a_parameter_that_always_differs_is_not_blamed():
    def night(run):
        parameters = {"date": str(run), "batch": str(run > 4)}
        return profile(
            run, step_s=0.2 * (1 + (run > 4)), gpu_gib=10 * (1 + (run > 4)), context={"parameters": parameters}
        )

    changes = only_step([night(run) for run in range(1, 8)])["changes"]
    assert [(one["figure"], one["run"], one["differences"]) for one in changes] == [
        (figure, "5", ["parameter batch"]) for figure in ("step_time_s", "peak_memory_mib")
    ]


def test_runs_that_failed_early_are_no_fall_in_cost():
    failed = [profile(run, duration_s=100, state="failed", error="ValueError") for run in (6, 7, 8)]
    step = only_step([profile(run) for run in range(1, 6)], failed)
    assert (step["changes"], step["status"], step["failed_attempts"], step["recommendation"]["runs"]) == (
        [],
        "fail",
        3,
        5,
    )


def test_a_foreach_and_its_retries_are_one_run_and_every_attempt_costs():
    first = profile(1, task=1, state="failed", error="ValueError", context=PRICED)
    step = only_step(first, profile(1, task=1, attempt=1, context=PRICED), profile(1, task=2, context=PRICED))
    assert [step[key] for key in ("runs", "tasks", "attempts", "failed_attempts", "usd")] == [1, 2, 3, 1, 30]
    assert (step["trend"][0]["state"], step["status"]) == ("finished", "fail")


def test_unknown_cost_and_unread_gpus_are_neither_zero_nor_busy():
    unpriced, unread = profile(1, "odd", device={"name": "Prototype"}), profile(1, "cpu", devices=[])
    found = of(unpriced, unread, profile(1, context=PRICED))
    by_name = {step["step"]: step for step in found["steps"]}
    assert ([by_name["odd"][key] for key in ("held_gpu_s", "usd")], by_name["cpu"]["held_gpu_s"]) == (
        [3600, None],
        None,
    )
    assert [found[key] for key in ("held_gpu_s", "usd", "unpriced_attempts", "unread_attempts")] == [7200, 10, 1, 1]
    assert found["steps"][-1]["step"] == "cpu"
    assert "1 attempt without GPU readings, 1 attempt without a price" in str(history(unpriced, unread, profile(1)))


def test_a_step_of_a_few_seconds_is_neither_passed_nor_blamed():
    brief = history(simulation.profile("idle", 3))
    assert (brief.steps[0]["status"], "no task has run long enough to diagnose" in str(brief)) == ("unknown", True)


def test_a_month_is_estimated_from_the_pace_of_days_and_never_from_minutes():
    def month(days, **more):
        nights = [profile(run, day=day, gpu_gib=70, context=PRICED, **more) for run, day in enumerate(days)]
        return only_step(nights)["monthly_estimate"]

    assert month([1, 2, 3, 4]) == {"runs": 30, "usd": 300, "idle_usd": 15, "saving_usd": 0}
    assert month([0, 30, 60])["runs"] == 1
    assert month([1, 1.01, 1.02, 1.03]) is month([1, 5]) is None


def test_a_step_that_stopped_running_is_not_charged_at_its_old_pace():
    found = of([profile(run, "old") for run in (1, 2, 3)], profile(91, "new"))
    assert {step["step"]: step["monthly_estimate"] for step in found["steps"]}["old"]["runs"] == 1


def test_the_saving_is_that_of_the_gpus_that_go_and_of_a_cheaper_one_for_as_long_as_it_takes():
    def three_nights(scenario):
        base = simulation.recording(scenario, 100, simulated=False)
        return [
            profile(run, duration_s=100, devices=base.devices, context={"price_per_hour": 360, "requested_gpus": 4})
            for run in (1, 2, 3)
        ]

    step = only_step(three_nights("unused-gpu"))
    assert (step["recommendation"]["gpus"], step["monthly_estimate"]["saving_usd"]) == (3, 75)
    assert "@resources(gpu=3" in step["recommendation"]["code"]
    step = only_step([profile(run, busy=30) for run in (1, 2, 3)])
    month, cheaper = step["monthly_estimate"], step["recommendation"]["cheaper_gpu"]
    assert 0.2 < month["saving_usd"] / month["usd"] < cheaper["saving_share"] - 0.1


def with_findings(run, *findings, **more):
    return Profile(recording(run, **more), findings)


def test_the_commonest_finding_is_counted_by_recent_runs():
    often, seldom, cured = (Finding(name, "warn", name, topic="usage") for name in ("often", "seldom", "cured"))
    old = [with_findings(run, cured) for run in range(1, 13)]
    recent = [with_findings(run, *[often] * (run % 2)) for run in range(13, 23)]
    finding = only_step(old, recent, [with_findings(22, seldom, task=task) for task in range(2, 12)])["finding"]
    assert (finding["id"], finding["runs"], finding["of_runs"]) == ("often", 5, 10)


def test_an_idle_line_is_followed_through_edits_above_it():
    def night(run, *lines):
        keys = ("line", "text", "idle_gpu_s")
        listed = [{"file": "flow.py", "function": "train", **dict(zip(keys, line, strict=True))} for line in lines]
        return profile(run).to_dict() | {"idle_lines": listed}

    nights = [night(1, (9, "read()", 500), (40, "tokenize()", 300)), night(2, (48, "tokenize()", 300))]
    line = only_step(nights)["idle_line"]
    assert (line["line"], line["text"], line["idle_gpu_s"], line["runs"]) == (48, "tokenize()", 600, 2)
    assert "idled longest at flow.py:48" in str(history(nights))


def test_a_gpu_or_a_host_is_named_when_it_is_at_fault_again_and_not_for_the_works_own_errors():
    def faulty(run, host, **more):
        fault = Finding("ecc", "fail", "Uncorrected ECC errors", blame="hardware", subject=f"GPU-{host}")
        return with_findings(run, fault, host=host, state="failed", **more)

    shut = Finding("driver", "fail", "No driver", blame="environment")
    found = of(
        [faulty(1, "bad"), faulty(2, "bad"), profile(3, host="bad"), faulty(4, "once")],
        [profile(run, host="innocent", state="failed", error="ValueError") for run in (5, 6, 7)],
        [with_findings(run, shut, host="gated", criteria=Criteria(level="passive")) for run in (8, 9, 10)],
    )
    keys = ("host", "gpu", "attempts", "attempts_since")
    assert [[fault[key] for key in keys] for fault in found["faults"]] == [
        ["gated", None, 3, 0],
        ["bad", "GPU-bad", 2, 1],
    ]
    assert (found["attempts"], found["failed_attempts"]) == (10, 9)


def test_a_lost_gpu_that_is_not_the_last_is_found_in_files(tmp_path):
    base = simulation.recording("lost-gpu", 30)
    fields = {"devices": base.devices[::-1], "events": base.events, "duration_s": 30}
    (fault,) = of(saved(tmp_path, profile(1, **fields), profile(2, **fields)))["faults"]
    assert (fault["gpu"], fault["host"]) == ("GPU-simulated-3", "n1")


def test_simulated_runs_are_kept_apart_from_real_ones_and_labelled_when_alone():
    simulated = profile(2, simulated=True, ram_gib=20)
    found = of(profile(1), simulated)
    (real,), (apart,) = found["steps"], found["simulated_steps"]
    assert (found["held_gpu_s"], real["recommendation"]["memory_mib"], apart["runs"]) == (3600, 4096, 1)
    assert (of(simulated)["simulated"], "SIMULATED" in str(history(simulated)).upper()) == (True, True)


def test_the_same_attempt_counts_once_in_any_form(tmp_path):
    final = profile(1)
    saved(tmp_path, profile(1, state="running", duration_s=900), final, final)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / "packed.json.gz").write_bytes(gzip.compress(json.dumps(final.to_dict()).encode()))
    (tmp_path / "page.html").write_text(final.to_html(), encoding="utf-8")
    found = of(tmp_path, tmp_path / "copy")
    assert (found["attempts"], found["failed_attempts"], found["held_gpu_s"], found["skipped"]) == (1, 0, 3600, 0)


def test_a_snapshot_that_fell_silent_is_a_killed_task_that_still_cost(tmp_path):
    step = only_step(saved(tmp_path, profile(1, state="running", duration_s=900, started_at=START - timedelta(900))))
    assert (step["status"], step["held_gpu_s"], step["finding"]["id"]) == ("fail", 900, "failure-cause")
    assert (step["recommendation"]["runs"], step["recommendation"]["memory_mib"]) == (0, 32768)


def test_profiles_stored_without_totals_get_the_figures_of_their_own_report(tmp_path):
    for name in ("profile.json", "check-result.json"):
        shutil.copy(STORED / name, tmp_path)
    assert "totals" not in json.loads((STORED / "profile.json").read_text())
    totals, found = gc.load(STORED / "profile.json").totals, of(tmp_path)
    assert (found["attempts"], found["skipped"], found["held_gpu_s"]) == (1, 0, pytest.approx(totals.held_gpu_s))
    assert found["idle_gpu_s"] == pytest.approx(totals.idle_gpu_s)
    assert of(STORED / "metaflow-artifact.json", STORED / "xcom-value.json")["skipped"] == 0


def test_what_cannot_be_read_is_skipped_and_counted(tmp_path):
    good = profile(1).to_dict()
    text = json.dumps(good)
    bad = {
        "newer": json.dumps(good | {"version": 2}),
        "cut": text[: text.index('"topology"')],
        "cut-late": text[:-1],
        "empty": "",
        "list": "[]",
        "config": '{"lr": 3}',
        "wrong": json.dumps(good | {"totals": {"usd": "free"}}),
        "findings": json.dumps(good | {"findings": [7]}),
        "lines": json.dumps(good | {"idle_lines": [{}]}),
    }
    others = {"good.json": text, "notes.txt": "", ".part.json": "{", "index.html": "<p>"}
    others |= {"history.json": json.dumps(of(good)), "history.html": history(good).to_html()}
    for name, content in ({f"{name}.json": content for name, content in bad.items()} | others).items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    (tmp_path / "loop").symlink_to(tmp_path)
    found = of(tmp_path)
    assert (found["attempts"], found["skipped"], found["status"]) == (1, len(bad), "unknown")
    assert {Path(name).stem for name in found["unreadable"]} == set(bad)
    assert "upgrade gpucal-flow" in found["unreadable"][str(tmp_path / "newer.json")]


@pytest.mark.parametrize("form", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_a_files_totals_are_read_without_its_series(tmp_path, form):
    document = simulation.profile("input-bound", 20).to_dict()
    expected = summary_of(document, str(tmp_path / "0.json"))
    document["devices"][0]["series"]["power_w"]["mean"] = ["@"]
    (tmp_path / "0.json").write_text(json.dumps(document, **form).replace('"@"', "not JSON, " * 100_000))
    outline = files.read_outline(tmp_path / "0.json")
    assert summary_of(outline, expected.source) == expected == summary_of(codec.brief(document), expected.source)
    assert of(tmp_path)["idle_gpu_s"] == pytest.approx(document["totals"]["idle_gpu_s"])


def test_a_folder_in_an_object_store_is_read(team):
    folder = pytest.importorskip("upath").UPath(f"memory://{os.urandom(4).hex()}/profiles")
    for number, text in enumerate(["{", *(json.dumps(one.to_dict()) for one in team[:2])]):
        (folder / str(number) / "try_1.json").write_text(text)
    assert [of(folder)[key] for key in ("runs", "skipped")] == [2, 1]


def nodes_of(run, count=2, context=None, **more):
    context = context or {"orchestrator": None, "task": "torchrun"}
    return [profile(run, task=node, host=f"n{node}", context=context, **more) for node in range(count)]


@pytest.mark.parametrize("context", [{"job_id": "j"}, None])
def test_a_merged_job_beside_any_of_its_nodes_counts_once(tmp_path, context):
    nodes = nodes_of(1, 3, context)
    job = gc.merge(nodes)
    for number, beside in enumerate(([], nodes, nodes[1:], [gc.merge(nodes[:2])])):
        found = of(saved(tmp_path / str(number), job, *beside))
        assert (found["runs"], found["held_gpu_s"]) == (1, pytest.approx(3 * 3600))
    assert of(gc.merge(nodes[:2]), nodes, nodes_of(2, 1, context))["held_gpu_s"] == pytest.approx(4 * 3600)


def test_a_merged_jobs_fault_counts_against_the_node_that_had_it():
    def job(run, *faults):
        first, second = nodes_of(run)
        return gc.merge([first, Profile(recording_of(second), faults)])

    link = Finding("rdma-port", "fail", "A port is down", blame="hardware")
    (fault,) = of(job(1, link), job(2, link), job(3))["faults"]
    assert (fault["host"], fault["attempts"], fault["attempts_since"]) == ("n1", 2, 1)


def test_a_job_that_was_merged_while_it_ran_gives_way_to_its_nodes():
    found = of(gc.merge(nodes_of(1, state="running", duration_s=600)), nodes_of(1))
    assert (found["held_gpu_s"], found["failed_attempts"]) == (7200, 0)


def test_the_nodes_of_a_slurm_job_are_one_run_which_is_good_only_if_they_all_are():
    slurm = {"orchestrator": None, "task": "torchrun"}
    failed = profile(1, task=0, host="n9", context={**slurm, "job_id": "1"}, state="failed", day=0.99)
    step = only_step(failed, *(node for run in (1, 2) for node in nodes_of(run, 3, {**slurm, "job_id": str(run)})))
    assert (step["runs"], step["tasks"], step["recommendation"]["runs"]) == (2, 7, 1)
    assert [(point["run"], point["state"]) for point in step["trend"]] == [("1", "failed"), ("2", "finished")]


@pytest.mark.parametrize(
    ("program", "folders", "names"),
    [
        ("python3", ("embed", "train/2026-11-02/out"), {"embed/python3", "train/python3"}),
        ("python3", ("2026-11-01", "2026-11-02"), {"python3"}),
        ("embed.sh", ("ana", "bo"), {"embed.sh"}),
        (None, ("embed/run-1", "run-2"), {"embed", "all"}),
    ],
)
def test_jobs_that_their_program_does_not_name_are_told_apart_by_their_folders(tmp_path, program, folders, names):
    for run, folder in enumerate(folders):
        (tmp_path / "all" / folder).parent.mkdir(parents=True, exist_ok=True)
        saved(tmp_path / "all" / folder, profile(run, context=vars(Context(task=program))))
    assert {step["name"] for step in of(tmp_path / "all")["steps"]} == names


def test_a_negative_total_is_damage_and_lowers_no_sum():
    damaged = profile(1).to_dict()
    damaged["totals"]["held_gpu_s"] = -3600
    assert [of(damaged, profile(2))[key] for key in ("held_gpu_s", "skipped")] == [3600, 1]


def test_a_file_whose_keys_were_sorted_is_read_whole(tmp_path):
    (tmp_path / "0.json").write_text(json.dumps(profile(1).to_dict(), sort_keys=True))
    assert only_step(tmp_path)["held_gpu_s"] == 3600


@pytest.mark.parametrize(
    ("context", "name", "runs"),
    [
        (Context("airflow", "etl/manual__2026-11-01T00:00:00+00:00/group.train"), "etl/group.train", 1),
        (Context("airflow", "etl/a/b/train/12"), "etl/train", 1),
        (Context(task="torchrun"), "torchrun", 2),
        (Context(), "nightly", 2),
    ],
)
def test_a_step_is_named_by_where_it_ran(tmp_path, context, name, runs):
    step = only_step(saved(tmp_path / "nightly", *(profile(run, context=vars(context)) for run in (1, 2))))
    assert (step["name"], step["runs"]) == (name, runs)


def test_since_takes_an_age_or_a_date(team):
    assert of(team, since=START + timedelta(days=9))["runs"] == 2
    assert of(team, since="2026-11-09T02:00:00Z")["runs"] == 3
    assert as_time("since", "2026-11-09") == as_time("since", date(2026, 11, 9))
    for age, days in (("7d", 7), ("2W", 14), ("36 h", 1.5), (timedelta(3), 3)):
        assert (datetime.now(timezone.utc) - as_time("since", age)) / timedelta(1) == pytest.approx(days, abs=0.01)


@pytest.mark.parametrize("since", ["7", 7, "", "-3d", "last week", "01/02/2026", "2026-13-01"])
def test_a_time_that_is_not_clear_is_refused(since):
    with pytest.raises(gc.GpucalError, match="since must be an age such as"):
        history([], since=since)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./nowhere", "no file or folder './nowhere'"),
        ("", "no file or folder"),
        (None, "cannot read a history from None"),
        ("s3://bucket/profiles", "ObjectStoragePath"),
        ("https://ana:secret@127.0.0.1:1", "^leave the user and password out"),
    ],
)
def test_a_source_that_is_none_is_refused(source, message):
    with pytest.raises(gc.GpucalError, match=message):
        history(source)


def test_a_history_of_airflow_alone_is_in_airflows_words():
    tries = [profile(run, context={"orchestrator": "airflow", "task": f"d/{run}/train"}) for run in (1, 2)]
    own, mixed = history(tries), history(tries, profile(1))
    assert (own.to_dict()["orchestrator"], mixed.to_dict()["orchestrator"]) == ("airflow", None)
    assert "2 task instances in 2 runs of 1 task" in str(own)
    assert re.findall(r"(?i)\b(?:flow|step|DAG)s?\b", str(own)) == ["DAG"]
    assert ('"All tasks"' in own.to_html(), '"All steps"' in mixed.to_html()) == (True, True)


def test_no_cell_of_the_csv_is_a_formula():
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "a;=1", 'a",=1', "plain"]
    tasks = [profile(run, context={"orchestrator": None, "task": name}) for run, name in enumerate(names)]
    text = history(tasks).to_csv()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert (len(rows), {row["held_gpu_s"] for row in rows}) == (len(names), {"3600"})
    assert {"plain", "'=1+1"} <= {row["name"] for row in rows}
    for separator in ",;\t":
        cells = [cell.strip() for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_the_command_prints_and_writes_the_same_history(team, gpucal, tmp_path):
    saved(tmp_path / "runs", *team)
    done = gpucal("history", "runs", "--json", "--csv", "out/steps.csv", "--html", "out/page.html")
    assert json.loads(done.stdout)["steps"][0]["idle_usd"] == 90
    assert sorted(os.listdir(tmp_path / "out")) == ["page.html", "steps.csv"]  # noqa: PTH208
    text = gpucal("history", "runs").stdout
    assert "F/embed wastes the most: its GPUs idled 64% of the time, $90 of $140." in text
    assert "@resources(gpu=1, cpu=8, memory=4096)" in text


def test_the_page_of_thousands_of_steps_is_bounded():
    base = profile(1, busy=50).to_dict()
    tasks = [base | {"context": base["context"] | {"task": f"F/{n % 3}/{'s' * 500}{n // 3}/1"}} for n in range(900)]
    assert len(history(tasks).to_html()) < 500_000


@pytest.mark.browser
def test_the_page_puts_the_costliest_step_and_its_fix_on_the_first_screen(team, page, tmp_path):
    (tmp_path / "history.html").write_text(history(team).to_html(), encoding="utf-8")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "history.html").as_uri())
    assert (
        page.locator("h2")
        .inner_text()
        .strip()
        .endswith("F/embed wastes the most: its GPUs idled 64% of the time, $90 of $140.")
    )
    for part, text in ((".action", ""), ("pre", "@resources(gpu=1"), (".saving", "An estimate"), ("td", "F/train")):
        box = page.locator(part, has_text=text).first.bounding_box()
        assert box["y"] + box["height"] < 800, part
    assert (MARKUP.replace("/", "") in page.locator("main").inner_text(), page.evaluate("top.ran")) == (True, None)

    page.get_by_role("link", name="F/train").press("Enter")
    page.locator("h1", has_text="F/train").wait_for()
    page.locator(".trend").first.press("Home")
    assert page.locator(".reading-of-run").all_inner_texts()[:2] == [
        "Run 1, 2026-11-02: $10",
        "Run 1, 2026-11-02: 10 %",
    ]
    page.go_back()
    page.set_viewport_size({"width": 400, "height": 800})
    page.locator(".changed").first.wait_for(state="attached")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert (len(requests), page.errors) == (1, [])
