"""The client against a stand-in on loopback. tests/airflow/test_tab.py has the real server."""

import http.server
import json
import threading

import pytest

import gpucal_flow as gc
from gpucal_flow.model.plain import to_plain
from gpucal_flow.runs.airflow_api import FORMAT
from gpucal_flow.runs.gathering import Gathered
from tests.support.histories import task
from tests.support.waiting import free_port


@pytest.fixture
def server(monkeypatch):
    """It gives its `answer` to every request, and keeps each one's path and token in `asked`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            stand_in.asked.append((self.path, self.headers["Authorization"]))
            status, body = stand_in.answer
            self.send_response(status)
            self.send_header("Location", f"{stand_in.url}/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.url, stand_in.asked = f"http://127.0.0.1:{stand_in.server_port}", []
        threading.Thread(target=stand_in.serve_forever, args=(0.01,)).start()
        yield stand_in
        stand_in.shutdown()


def answer(**changes):
    found = Gathered(tasks=[task(1), task(2)], unreadable={"d/r/t, try 1": "damaged"}, notes=["Only some were read."])
    return json.dumps({"format": FORMAT, "version": 1, **to_plain(found), **changes}, separators=(",", ":"))


def test_a_dags_address_asks_for_that_dag_and_what_was_left_out_is_said(server):
    server.answer = (200, answer())
    found = gc.history(f"{server.url}/airflow/dags/my%20dag/runs?tab=1", since="2026-11-01T00:00Z").to_dict()
    assert (found["runs"], found["skipped"], found["notes"]) == (2, 1, ["Only some were read."])
    query = "dag=my+dag&since=2026-11-01T00%3A00%3A00%2B00%3A00"
    assert server.asked == [(f"/airflow/gpucal-history/tasks?{query}", "Bearer made-up")]
    assert gc.pick(server.url).to_dict()["required_gib"] == 11


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, "", "set AIRFLOW_CLI_TOKEN"),
        (403, "", "may not read"),
        (302, "", "status 302"),
        (404, "", "needs Airflow 3.3 with gpucal-flow"),
        (200, "<!doctype html>", "needs Airflow 3.3 with gpucal-flow"),
        (200, lambda: answer()[:-9], "cut short"),
        (200, lambda: answer(tasks=[{}]), r"tasks\[0\].source is missing"),
        (200, lambda: answer(version=2), "upgrade gpucal-flow"),
    ],
)
def test_a_refusal_or_a_wrong_answer_is_one_line_and_no_redirect_is_followed(server, status, body, message):
    server.answer = (status, body() if callable(body) else body)
    with pytest.raises(gc.GpucalError, match=message):
        gc.history(server.url)
    assert len(server.asked) == 1


def test_a_server_that_is_down_is_named(server):
    with pytest.raises(gc.GpucalError, match=r"^http://127.0.0.1:\d+: cannot reach it"):
        gc.history(f"http://127.0.0.1:{free_port()}")
