"""What users wrote against a release keeps working, and what they stored keeps opening. Only ever add here."""

import dataclasses
import importlib
import inspect
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.cli import gpucal
from gpucal_flow.fleet.model import decode_fleet, encode_fleet
from gpucal_flow.fleet.view import build_fleet_report
from gpucal_flow.metaflow.options import ARGUMENTS
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.moved import MOVED
from gpucal_flow.report.page import render_page
from gpucal_flow.result import recording_of

STORED = Path(__file__).with_name("stored")
PROGRAMS = STORED / "version-1/programs"  # of 686ff12
SECOND = STORED / "0fc0007"
FLAGS = {
    "run": "--out --html --xcom --samples --interval --torch --no-torch --price-per-hour --flops-per-step",
    "report": "--html --png --pdf --columns --interval --redact --json",
    "compare": "--html --fail-on-regression --json",
    "lint": "--diff --json",
    "check": "--level --min-gpus --min-free-memory-gib --exclusive --skip --set --config --out --out-dir --html "
    "--host --screening-id --redact --fail-on --exit-zero --json",
    "fleet": "--expect --wait --screening-id --max-age --out --fail-on --json",
    "bench": "--quick --tests --sizes --group-sizes --iterations --gemm-s --timeout --tolerance-pct --backend --out "
    "--html --fail-on --json",
    "estimate": "--method --batch --seq --precision --optimizer --accumulation --lora-rank --lora-targets "
    "--checkpointing --loss --attention --compile --offload --quantization --gpus --sharding --group-size "
    "--completion-length --gpu --json --gpu-memory-utilization --kv-cache-dtype --max-num-batched-tokens",
    "calibrate": "--total-steps --price-per-hour --steps --timeout --interval --out --json",
    "pick": "--vram-gib --headroom-pct --gpus --gpu --provider --exclude --bf16 --no-bf16 --min-compute-capability "
    "--min-cpus --min-ram-gib --spot --no-spot --max-usd-per-hour --budget-usd --deadline-hours --total-steps --rank "
    "--prices --live --timeout-s --json",
    "doctor": "--json",
}
OF_A_RUN = "interval samples_path torch price_per_hour flops_per_step"
FUNCTIONS = {
    "profile": OF_A_RUN,
    "load": "source columns interval",
    "check": "level redact",
    "compare": "baseline new",
    "estimate": "model example_input gpu method batch seq precision optimizer accumulation lora_rank lora_targets "
    "checkpointing loss attention compile offload quantization gpus sharding group_size completion_length "
    "gpu_memory_utilization kv_cache_dtype max_num_batched_tokens",
    "phase": "name",
    "step": "samples",
    "pick": "vram_gib headroom_pct gpus gpu provider exclude bf16 min_compute_capability min_cpus min_ram_gib spot "
    "max_usd_per_hour budget_usd deadline_hours total_steps rank prices live timeout_s",
}
RESULTS = {
    gc.Profile: "status findings devices to_dict to_html to_records plot totals recommendation to_step_records",
    gc.Watch: "result",
    gc.Series: "between buckets coarsened",
    gc.Comparison: "status findings regressions to_dict to_html",
    gc.Pick: "candidates to_dict",
}
THRESHOLDS = (
    "level skip min_gpus min_free_memory_gib max_temperature_c gpu_name min_driver_version min_compute_capability "
    "exclusive allow_processes multi_node rdma_ports sustained_s busy_memory_gib busy_utilization_pct "
    "max_new_corrected_errors max_remapped_rows max_retired_pages max_pcie_replays_per_min kernel_log_minutes "
    "min_memlock_gib min_open_files min_shm_gib probe_timeout_s burn_s peer_tolerance_pct copy_tolerance_pct "
    "min_reference_pct reference_tflops reference_memory_gb_s reference_all_reduce_gb_s hot_room_idle_c "
    "stop_temperature_c max_blind_s"
)
OPERATORS = {
    "GpuCheckOperator": f"{OF_A_RUN} level check_options min_gpus min_free_memory_gib max_temperature_c gpu_name "
    "min_driver_version min_compute_capability retry_on_failure on_unhealthy python_callable op_args op_kwargs "
    "bash_command env artifact_path conn_id",
    "gpu_profile_task": f"{OF_A_RUN} level check_options min_gpus min_free_memory_gib max_temperature_c gpu_name "
    "min_driver_version min_compute_capability retry_on_failure on_unhealthy python_callable artifact_path conn_id",
    "GpuFleetCheck": "group_id queues timeout min_passing roll_up_queue",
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
    assert set(gc.__all__) >= {"GpucalError", "Profile", "gpu_profile", "gpu_profile_all", "gpu_fleet", *FUNCTIONS}
    for name, arguments in FUNCTIONS.items():
        assert inspect.signature(getattr(gc, name)).parameters.keys() >= set(arguments.split())
    for kind, attributes in RESULTS.items():
        assert set(dir(kind)) >= set(attributes.split())
    decorator = f"{OF_A_RUN} include_artifacts artifact_prefix max_memory_mb check check_options baseline"
    assert set(ARGUMENTS) >= set(decorator.split())
    assert {field.name for field in dataclasses.fields(Criteria)} >= set(THRESHOLDS.split())


def test_the_operators_and_their_arguments(tmp_path):
    """In a process of its own, because importing Airflow changes logging and writes to its home."""
    code = f"""import inspect, json, gpucal_flow.airflow as ours
offered = {{name: getattr(ours, name) for name in {list(OPERATORS)}}}
functions = {{name: one.__init__ if inspect.isclass(one) else one for name, one in offered.items()}}
print(json.dumps({{name: list(inspect.signature(one).parameters) for name, one in functions.items()}}))"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"AIRFLOW_HOME": str(tmp_path)})
    for name, offered in json.loads(printed.splitlines()[-1]).items():
        assert set(offered) >= set(OPERATORS[name].split())


@pytest.mark.parametrize("command", FLAGS)
def test_the_commands_and_their_flags(command):
    options = gpucal.get_command(None, command).params
    assert {flag for option in options for flag in option.opts + option.secondary_opts} >= set(FLAGS[command].split())


def test_a_stored_check_keeps_its_content_id_unless_it_was_altered():
    stored = json.loads((STORED / "version-1/check-result.json").read_text())
    profile = gc.load(stored)
    profile.to_dict()["devices"].clear()
    assert profile.to_dict() == stored
    assert gc.load({**stored, "duration_s": 1234}).to_dict()["content_id"] != stored["content_id"]


def test_a_failed_run_has_the_evidence_of_any_regression():
    stored = json.loads((STORED / "version-1/profile.json").read_text())
    failure = gc.compare(stored, {**stored, "state": "failed", "duration_s": 5}).regressions[0]
    assert failure.id == "run-failed"
    expected = {"before": stored["duration_s"], "after": 5, "baseline": stored["context"]["task"]}
    assert expected.items() <= failure.evidence.items()


def test_a_program_written_against_the_first_release_sees_what_it_saw_then(tmp_path):
    done = subprocess.run(
        [sys.executable, PROGRAMS / "user_program.py", "seen.json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    then, now = (set(json.loads(path.read_text())) for path in (PROGRAMS / "user_program.json", tmp_path / "seen.json"))
    assert sorted(then - now) == []


@pytest.fixture(scope="module")
def unpickled():
    return pickle.loads((PROGRAMS / "results.pickle").read_bytes())


def plain(result):
    document = result.to_dict() if hasattr(result, "to_dict") else dataclasses.asdict(result)
    return json.loads(json.dumps(document))


@pytest.mark.parametrize(
    ("name", "kind"),
    {
        **{"profile": "Profile", "check": "Profile", "comparison": "Comparison", "estimate": "Estimate"},
        **{"pick": "Pick", "no_pick": "Pick", "finding": "Finding", "device": "Device"},
    }.items(),
)
def test_a_result_that_the_first_release_pickled_opens_whole(unpickled, name, kind):
    result, then = unpickled[name], json.loads((PROGRAMS / "results.json").read_text())[name]
    for candidate in then.get("candidates", ()):
        del candidate["price_age_days"]  # counted to today
    assert type(result) is getattr(gc, kind)
    assert holds(plain(result), then)
    assert plain(pickle.loads(pickle.dumps(result))) == plain(result)


def test_the_results_that_the_second_release_pickled_open_whole():
    results = pickle.loads((SECOND / "programs/results.pickle").read_bytes())
    said = json.loads((SECOND / "programs/results.json").read_text())
    for candidate in said["pick"]["candidates"]:
        del candidate["price_age_days"]
    for name, then in said.items():
        assert type(results[name]) is getattr(gc, name.title())
        assert holds(plain(results[name]), then), name
    assert "run-failed" in results["comparison"].to_html()
    assert said["pick"]["candidates"][0]["instance"] in str(results["pick"])


def test_a_history_counts_what_the_second_release_stored_at_its_stored_figures():
    stored = [json.loads(path.read_text()) for path in SECOND.glob("*.json")]
    (step,) = gc.history(*SECOND.glob("*.json")).steps
    assert (step["name"], step["runs"], step["attempts"], step["failed_attempts"]) == ("Old/train", 1, 2, 1)
    for key in ("held_gpu_s", "idle_gpu_s", "usd", "idle_usd"):
        assert step[key] == pytest.approx(sum(one.get("gpucal", one)["totals"][key] for one in stored), abs=1e-6)


def test_a_fleet_report_with_a_node_for_each_task_of_a_host_opens_whole():
    stored = json.loads((SECOND / "fleet/fleet_report.json").read_text())
    assert holds(encode_fleet(decode_fleet(stored)), stored)
    assert build_fleet_report(decode_fleet(stored)).exclude == "node01"


def test_unpickled_results_can_be_shown_and_passed_on(unpickled):
    profile, comparison, pick = (unpickled[name] for name in ("profile", "comparison", "pick"))
    assert all("node01" in page for page in (profile.to_html(), unpickled["check"].to_html()))
    assert profile.to_records()[0]["subject"] == unpickled["device"].uuid
    assert comparison.regressions[0].title in str(comparison)
    assert comparison.regressions[0].id in comparison.to_html()
    assert pick.candidates[0]["instance"] in str(pick)
    assert pick.candidates[0]["required_gib"] == pick.to_dict()["required_gib"]
    assert gc.compare(profile, profile).status == "pass"
    assert gc.pick(unpickled["estimate"]).to_dict()["evidence"] == "formula"
    assert isinstance(unpickled["error"], gc.GpucalError)


def test_a_profile_is_pickled_as_its_stored_format():
    profile = gc.load(STORED / "version-1/profile.json")
    data = pickle.dumps(profile)
    assert data.count(b"gpucal_flow.") == 1  # its own class, and none of those inside
    assert pickle.loads(data).to_dict() == profile.to_dict()


def test_a_pickled_profile_of_a_running_task_is_not_taken_for_a_killed_one():
    """Loading a file that fell silent long ago says that it was killed. A pickle is a copy, and says what it said."""
    recording = dataclasses.replace(recording_of(gc.load(STORED / "version-1/profile.json")), state="running")
    assert pickle.loads(pickle.dumps(gc.Profile(recording, []))).to_dict()["state"] == "running"


def test_a_moved_module_has_the_classes_of_its_new_home():
    from gpucal_flow.api.result import Profile
    from gpucal_flow.api.watch import Watch

    assert (Profile, Watch) == (gc.Profile, gc.Watch)
    for old in MOVED:
        importlib.import_module(f"gpucal_flow.{old}")
    with pytest.raises(ModuleNotFoundError, match=r"gpucal_flow\.api\.nothing"):
        importlib.import_module("gpucal_flow.api.nothing")
