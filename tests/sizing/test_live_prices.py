"""The real gpuhunt, with both of its addresses pointed at a server on loopback."""

import io
import json
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import gpucal_flow as gc

vastai = pytest.importorskip("gpuhunt.providers.vastai")

HEADER = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,flags\n"
LISTS = {
    "aws": "g6.xlarge,us-east-1,0.9,4,16,1,L4,24,False,\ng6.xlarge,us-west-2,0.7,4,16,1,L4,24,False,\n"
    "g6.xlarge,us-west-2,0.2,4,16,1,L4,24,True,\nm5.large,us-east-1,0.1,2,8,0,,,False,\n",
    "azure": "Standard_NV6ads_A10_v5,eastus,0.45,6,55,1,A10,4,False,\nStandard_NC24,eastus,3,24,220,1,A100,80,False,\n",
    "lambdalabs": "gpu_1x_a10,us-east-1,0.75,30,200,1,A10,24,False,\n",
    "runpod": "NVIDIA H100 PCIe,US-KS-2,2.0,16,188,1,H100,80,False,\nNVIDIA L4,EU-RO-1,0,8,30,1,L4,24,False,\n"
    "NVIDIA A40,EU-RO-1,0.1,8,30,16,A40,48,False,runpod-cluster\n",
}
HOST = {"gpu_name": "RTX 4090", "gpu_ram": 24564, "num_gpus": 1, "cpu_cores": 32, "cpu_cores_effective": 8}
HOST |= {"cpu_ram": 128000, "disk_space": 2000, "storage_cost": 0.072, "geolocation": "Oslo, NO"}
VAST = [
    {**HOST, "id": 1, "dph_base": 0.30, "verification": "verified"},
    {**HOST, "id": 2, "dph_base": 0.10, "verification": "unverified"},
]


class Lists(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.path.split("/")[1]
        if provider not in LISTS:
            return self.send_error(404)
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr(f"{provider}.csv", HEADER + LISTS[provider])
        return self.answer(provider, b"1" if self.path.endswith("/version") else archive.getvalue())

    def do_POST(self):
        self.server.queries.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer("vast", json.dumps({"offers": VAST}).encode())

    def answer(self, provider, body):
        fault = self.server.faults.get(provider)
        if fault == "silent":
            self.server.closing.wait()
            return
        self.send_response(200)
        self.end_headers()
        while fault == "endless" and not self.server.closing.wait(0.1):
            self.wfile.write(b" ")
        self.wfile.write(b"<html>" if fault == "garbage" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Lists, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.faults, server.queries, server.closing = {}, [], threading.Event()
        server.handle_error = lambda *_: None  # a client that gave up
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("GPUHUNT_CATALOG_URL", url)
        monkeypatch.delenv("GPUHUNT_CATALOG_DIR", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(vastai, "bundles_url", f"{url}/bundles/")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def sources(result):
    return {candidate["provider"]: candidate["price_source"] for candidate in result.candidates}


def test_live_prices_replace_the_table_and_a_provider_that_fails_falls_back_to_it():
    result = gc.pick(vram_gib=20, live=True, timeout_s=120)
    live = [(c["provider"], c["gpu"], c["usd_per_hour"]) for c in result.candidates if c["price_source"] == "live"]
    assert live == [
        ("vast", "RTX 4090", 0.31),
        ("aws", "L4", 0.7),
        ("lambda", "A10", 0.75),
        ("runpod", "H100 PCIe", 2.0),
        ("azure", "A100 80GB", 3),
    ]
    assert sources(result)["gcp"] == "table"
    assert "GCP is priced from the shipped table: its list could not be downloaded." in str(result)
    assert "days old" in str(result)


def test_vast_is_asked_for_verified_hosts_of_each_card_that_could_win(server):
    result = gc.pick(vram_gib=20, provider="vast", gpu="RTX 4090,L40S,T4", live=True, timeout_s=120)
    assert [candidate["instance"] for candidate in result.candidates] == ["1"]
    assert sorted(query["gpu_name"]["in"] for query in server.queries) == [["L40S"], ["RTX 4090"]]
    assert all(query["verified"] == {"eq": True} for query in server.queries)


def test_an_answer_that_is_no_list_is_a_stated_fallback(server):
    server.faults = {"aws": "garbage", "vast": "garbage"}
    result = gc.pick(vram_gib=20, provider="aws,vast,lambda", live=True, timeout_s=120)
    assert sources(result) == {"aws": "table", "vast": "table", "lambda": "live"}
    assert "from any host" in str(result)


def test_one_silent_list_does_not_cost_the_others(server):
    server.faults = {"aws": "silent"}
    result = gc.pick(vram_gib=20, provider="aws,lambda", live=True, timeout_s=24)
    assert sources(result) == {"aws": "table", "lambda": "live"}


def test_a_download_that_never_ends_is_cut_off(server):
    server.faults = {"aws": "endless"}
    result = gc.pick(vram_gib=20, provider="aws", live=True, timeout_s=2)
    assert sources(result) == {"aws": "table"}
    assert "no answer in 2 s" in str(result)


def test_without_gpuhunt_the_command_that_installs_it_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpuhunt.providers", None)
    with pytest.raises(gc.GpucalError, match=r"gpucal-flow\[prices\]"):
        gc.pick(vram_gib=20, live=True)
