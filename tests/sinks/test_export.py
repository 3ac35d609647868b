"""`export=`, against the real libraries: a receiver on loopback, a local MLflow store, and W&B offline."""

import gzip
import http.server
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpucal_flow as gc
from gpucal_flow.sinks import export
from tests.support import simulation
from tests.support.driver import FIRST_READING
from tests.support.waiting import free_port, wait_for


@pytest.fixture
def collector(monkeypatch):
    """An OTLP receiver. It answers once its `answers` is set."""
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            server.answers.wait()
            server.headers = self.headers
            if self.path == "/v1/metrics":
                server.metrics += ExportMetricsServiceRequest.FromString(body).resource_metrics
            else:
                server.logs += ExportLogsServiceRequest.FromString(body).resource_logs[0].scope_logs[0].log_records
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.metrics, server.logs, server.answers = [], [], threading.Event()
    server.answers.set()
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.answers.set()
    server.shutdown()
    server.server_close()


def attributes(message):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in message.attributes}


def points(batch):
    """By each metric's name: its unit, its first value and that value's attributes."""
    metrics = batch.scope_metrics[0].metrics
    firsts = ((metric, getattr(metric, metric.WhichOneof("data")).data_points[0]) for metric in metrics)
    return {m.name: (m.unit, getattr(point, point.WhichOneof("value")), attributes(point)) for m, point in firsts}


def sink(name, so_far=None):
    (opened,) = export.export_sinks([name], so_far, pytest.fail)
    return opened


def test_live_readings_follow_the_semantic_conventions_and_the_usual_variables(driver, collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "embedder")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=search")
    with gc.profile(interval=0.05, export="otlp") as watch:
        batch = wait_for(lambda: next((one for one in collector.metrics if "hw.power" in points(one)), None))
    sent = points(batch)
    assert sent["hw.gpu.utilization"][:2] == ("1", pytest.approx(0.8))
    assert sent["hw.gpu.memory.usage"][:2] == ("By", 9000 * 2**20)
    assert sent["hw.temperature"][:2] == ("Cel", 61)
    assert sent["hw.power"][2].items() >= {"hw.id": watch.result.devices[0].uuid, "hw.type": "gpu"}.items()
    assert attributes(batch.resource).items() >= {"service.name": "embedder", "gpucal.simulated": False}.items()
    assert collector.headers["x-team"] == "search"


def test_findings_are_sent_at_the_end_and_an_old_reading_is_not_sent_again(collector):
    otlp, profile = sink("otlp"), simulation.profile("idle")
    otlp.write(simulation.profile("idle", state="running"))
    assert not collector.logs
    otlp.write(profile)
    ids = {attributes(record)["gpucal.finding.id"] for record in collector.logs}
    assert "gpu-idle" in ids
    assert ["hw.power" in points(batch) for batch in collector.metrics] == [True, False]
    assert points(collector.metrics[-1])["gpucal.idle_gpu_s"][1] == profile.totals.idle_gpu_s
    assert attributes(collector.metrics[-1].resource)["gpucal.simulated"] is True


@pytest.mark.slow  # and gRPC's threads would stay in a worker that forks
def test_grpc_is_used_when_the_variable_says_so(monkeypatch):
    import grpc
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc

    class Service(metrics_service_pb2_grpc.MetricsServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_metrics)
            return metrics_service_pb2.ExportMetricsServiceResponse()

    received, server = [], grpc.server(ThreadPoolExecutor(1))
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Service(), server)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    try:
        sink("otlp").write(simulation.profile(state="running"))
    finally:
        server.stop(None).wait()
    assert "hw.gpu.utilization" in points(received[0])


@pytest.mark.parametrize("trouble", ["down", "silent"])
def test_a_collector_in_trouble_costs_one_warning_and_its_own_data(
    driver, collector, gpucal, tmp_path, monkeypatch, trouble
):
    collector.answers.clear()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")  # so the command would not end if it waited
    if trouble == "down":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    driver.log_calls()
    ended = gpucal("run", "--export", "otlp", "--out", "p.json", "--", "sh", "-c", FIRST_READING, timeout=60)
    assert ended.returncode == 0
    assert ended.stderr.count("OpenTelemetry") == 1, ended.stderr
    assert "retry" not in ended.stderr.lower()
    assert gc.load(tmp_path / "p.json").to_dict()["state"] == "finished"


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    warnings = []
    assert export.export_sinks(["wandb"], None, warnings.append) == []
    assert "pip install 'gpucal-flow[wandb]'" in warnings[0]


def test_an_unknown_destination_is_refused_by_name():
    with pytest.raises(gc.GpucalError, match="did you mean mlflow"):
        gc.profile(export=["otlp", "mlfow"])


# The work opens and closes its runs inside the watch, as a step does.
TRACKED = """
import time, mlflow, wandb
import gpucal_flow as gc

with mlflow.start_run(run_name="earlier"):
    pass
with gc.profile(interval=0.05, export="mlflow, wandb") as watch:
    with mlflow.start_run(run_name="work") as tracked, wandb.init() as run:
        run.log({"loss": 2.0}, step=0)
        while not any("_ActiveRun" in str(hook.call) for hook in run._teardown_hooks):
            time.sleep(0.05)
        while "gpucal/gpu_0/power_w" not in mlflow.get_run(tracked.info.run_id).data.metrics:
            time.sleep(0.05)
        run.log({"loss": 1.0}, step=1)
"""


@pytest.fixture
def trackers(tmp_path, monkeypatch):
    variables = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return tmp_path


def mlflow_runs(folder):
    return {(run / "tags" / "mlflow.runName").read_text(): run for run in folder.glob("mlruns/0/*/")}


def wandb_history(folder):
    """The rows of an offline run. A record's header is 7 bytes, and these runs' records all fit in the first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, rows = file.read_bytes()[7:], []
    while data:
        length = int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7 : 7 + length]).history.item, data[7 + length :]
        rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] if items else []
    return rows


def test_the_works_own_runs_get_the_metrics_and_the_report_and_keep_their_steps(driver, trackers):
    ended = subprocess.run([sys.executable, "-c", TRACKED], cwd=trackers, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, "gpucal:" in ended.stderr) == (0, False), ended.stderr
    runs = mlflow_runs(trackers)
    assert not list((runs["earlier"] / "metrics").iterdir())
    assert (runs["work"] / "metrics/gpucal/gpu_0/utilization_pct").read_text().split()[1] == "80.0"
    assert (runs["work"] / "tags/gpucal/status").is_file()
    assert gc.load(runs["work"] / "artifacts/gpucal/report.html").devices[0].name == "NVIDIA L4"
    rows = wandb_history(trackers)
    assert [(row["_step"], row["loss"]) for row in rows] == [(0, 2.0), (1, 1.0)]
    assert 80 in [row.get("gpucal/gpu_0/utilization_pct") for row in rows]
    (page,) = trackers.glob("wandb/offline-run-*/files/media/html/**/*.html")
    assert gc.load(page).to_dict()["state"] == "finished"


@pytest.mark.slow
def test_a_command_gets_runs_of_its_own(driver, trackers, gpucal):
    ended = gpucal("run", "--export", "mlflow", "--export", "wandb", "--", "sh", "-c", "sleep 8; exit 3")
    assert (ended.returncode, "could not" in ended.stderr) == (3, False), ended.stderr
    (run,) = mlflow_runs(trackers).values()
    assert (run / "tags/gpucal/status").read_text() == "fail"
    assert "status: 4" in (run / "meta.yaml").read_text()  # FAILED
    assert 80 in [row.get("gpucal/gpu_0/utilization_pct") for row in wandb_history(trackers)]


def test_a_command_ends_though_the_server_of_its_wandb_run_is_silent(driver, trackers, gpucal, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        until_it_starts = "until ls wandb/run-*/*.wandb; do sleep 0.1; done >/dev/null 2>&1"
        ended = gpucal("run", "--export", "wandb", "--", "sh", "-c", until_it_starts, timeout=60)
    assert (ended.returncode, ended.stderr.count("W&B"), "wandb:" in ended.stderr) == (0, 1, False), ended.stderr


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_work_that_opens_no_run_is_told_so_and_gets_none(name):
    opened = sink(name, so_far=simulation.profile)
    with pytest.raises(gc.GpucalError, match="no run was active"):
        opened.write(simulation.profile())
