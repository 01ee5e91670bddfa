"""No wait or record goes missing from an application's file, and no key gets into it."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time

import httpx
import pytest
from prometheus_client import CollectorRegistry

import ttft
from ttft.inputs.records import read_run

POOL = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
def work(number):
    import ttft
    with ttft.trace(id=number):
        pass
if __name__ == "__main__":
    for start, method in enumerate(["fork", "spawn"]):
        with multiprocessing.get_context(method).Pool(2) as pool:
            pool.map(work, range(40 * start, 40 * start + 40))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        list(pool.map(work, range(80, 100)))
"""


def test_a_pools_workers_keep_their_records(tmp_path):
    (program := tmp_path / "pool.py").write_text(POOL)
    path = tmp_path / "traces.jsonl"
    environment = os.environ | {"TTFT_RECORDS": str(path)}
    subprocess.run([sys.executable, program], env=environment, check=True, timeout=60)
    assert sorted(int(record.id) for record in read_run(path).records) == list(range(100))


def test_a_mark_at_a_bad_time_is_ignored(recorded, caplog):
    bad_times = ["soon", [], float("nan"), float("inf"), 10**400, 0, time.time() * 1000]
    with ttft.trace():
        for at in bad_times:
            ttft.mark("first_token_received_at", at)
        ttft.mark("first_token_received_at", time.time() + 60)
    assert 60_000 <= recorded()[0].ttft_ms < 70_000
    assert caplog.text.count("is ignored") == 1


def test_a_request_cancelled_before_its_model_call_tells_its_wait(recorded, tmp_path):
    ttft.configure(tmp_path / "traces.jsonl", prometheus=(registry := CollectorRegistry()))

    async def handle():
        async with ttft.trace(), ttft.stage("retrieval"):
            await asyncio.sleep(0.03)
            raise asyncio.CancelledError

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(handle())
    (record,) = recorded()
    assert record.is_abandoned and record.waited_ms >= 29 and record.e2e_ms is None
    assert registry.get_sample_value("ttft_app_requests_total", {"outcome": "hung-up"}) == 1
    labels = {"model": "", "request_type": ""}
    waited_s = registry.get_sample_value("ttft_app_time_to_first_token_seconds_sum", labels)
    assert waited_s == record.waited_ms / 1000


@pytest.mark.parametrize(("status", "outcome"), [(200, "hung-up"), (503, "server-error")])
def test_a_response_that_never_reaches_a_token_is_no_success(recorded, status, outcome):
    async def app(scope, receive, send):
        """It returns in silence, as Starlette does once the client has left."""
        await send({"type": "http.response.start", "status": status})
        async with ttft.stage("retrieval"):
            await asyncio.sleep(0)

    async def send(message):
        pass

    asyncio.run(ttft.TraceMiddleware(app)({"type": "http", "path": "/"}, None, send))
    assert recorded()[0].outcome == outcome


@pytest.mark.parametrize("existed", [False, True])
def test_kept_prompts_hold_no_key_and_are_private(recorded, tmp_path, existed):
    path = tmp_path / "traces.jsonl"
    if existed:
        path.touch(0o644)
    ttft.configure(path, keep_prompts=True)
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    secrets = {"api_key": "SECRET", "mcp_servers": [{"name": "a", "authorization_token": "SECRET"}]}
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json={}))
    client = ttft.instrument(httpx.Client(transport=transport))
    with client, ttft.trace(plan="free", access_token="SECRET"):
        client.post("http://localhost/v1/messages", json=asked | secrets)
    (record,) = recorded()
    assert record.body == asked | {"mcp_servers": [{"name": "a"}]}
    assert record.tags == {"plan": "free"}
    assert path.stat().st_mode & 0o777 == 0o600
