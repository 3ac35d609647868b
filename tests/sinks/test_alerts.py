import http.server
import json
import queue
import sys
import threading

import pytest

import gpucal_flow as gc
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Recording
from gpucal_flow.sinks import alerts
from gpucal_flow.sinks.alerts import Alerts
from tests.support.doc_blocks import ROOT, blocks
from tests.support.waiting import wait_for


def live(*findings):
    return gc.Profile(Recording(state="running"), findings)


def test_each_warning_or_failure_is_sent_once_however_its_figures_change():
    sent = []
    sink = Alerts(lambda finding, profile: sent.append((finding.id, finding.subject, finding.status)), pytest.fail)
    quiet = [Finding("a", "pass"), Finding("b", "info"), Finding("c", "unknown")]
    sink.write(live(*quiet, Finding("hot", "warn", "80 C", subject="GPU-0")))
    sink.write(live(Finding("hot", "warn", "85 C", subject="GPU-0"), Finding("hot", "warn", subject="GPU-1")))
    sink.write(live())
    sink.write(live(Finding("hot", "warn", subject="GPU-1")))
    sink.write(gc.Profile(Recording(), [Finding("hot", "fail", subject="GPU-0")]))
    assert sent == [("hot", "GPU-0", "warn"), ("hot", "GPU-1", "warn"), ("hot", "GPU-0", "fail")]


def test_a_second_hang_is_a_new_finding():
    sent = []
    sink = Alerts(lambda finding, profile: sent.append(finding.evidence["start_s"]), pytest.fail)
    for start_s, seconds in ((10, 300), (10, 330), (900, 300)):
        sink.write(live(Finding("hang", "warn", evidence={"start_s": start_s, "seconds": seconds})))
    wait_for(lambda: sent == [10, 900])


def test_a_call_that_blocks_or_raises_costs_no_other_call(monkeypatch):
    monkeypatch.setattr(alerts, "TURN_S", 0.05)
    release, sent, warnings = threading.Event(), [], []

    def callback(finding, profile):
        {"blocks": release.wait, "exits": sys.exit, "raises": lambda: 1 / 0}.get(finding.id, lambda: sent.append(1))()

    Alerts(callback, warnings.append).write(live(*(Finding(n, "warn") for n in ("blocks", "raises", "exits", "x"))))
    wait_for(lambda: sent and warnings)
    release.set()
    assert len(warnings) == 1


def test_the_failure_of_a_block_is_sent_with_its_profile(no_driver):
    sent = {}
    with pytest.raises(KeyError), gc.profile(on_finding=lambda finding, profile: sent.update({finding.id: profile})):
        raise KeyError
    assert wait_for(lambda: sent.get("failure-cause")).status == "fail"


def test_the_manuals_webhook_gets_a_hang_while_the_work_still_waits(no_driver, monkeypatch):
    posted = queue.Queue()

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            self.send_response(204)
            self.end_headers()
            if "hung" in text:
                posted.put(text)

    (example,) = blocks(["python"], [ROOT / "docs" / "hangs.md"]).values()
    texts = []
    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("ALERT_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GPUCAL_HANG_AFTER_S", "0.5")
        # Without the stop, which would end this test's process if it went wrong.
        exec(example.replace('stop_on="hang", ', ""), {"gc": gc, "train": lambda: texts.append(posted.get(timeout=60))})
        server.shutdown()
    assert "test_alerts.py" in texts[0]
