"""The routes, headers and metric names of `ttft proxy`."""

import os

import httpx
import pytest

from tests.released.pins import key_paths, series
from tests.support.processes import proxied
from tests.support.scripted import chat_stream, scripted

CHAT = "/v1/chat/completions"
BODY = {"model": "tides", "stream": True, "messages": [{"role": "user", "content": "When?"}]}
KEY = {"Authorization": "Bearer dummy"}


@pytest.fixture(scope="module")
def upstream():
    with scripted({CHAT: chat_stream(prompt_tokens=9, completion_tokens=1)}) as url_and_seen:
        yield url_and_seen


@pytest.fixture(scope="module")
def client(upstream, tmp_path_factory):
    """Of a proxy that has passed one request."""
    flags = ["--max-in-flight", 2, "--out", tmp_path_factory.mktemp("proxy") / "run.jsonl"]
    with (
        proxied(upstream[0], *flags, env=os.environ | {"TTFT_PAGE_KEY": "dummy"}) as proxy,
        httpx.Client(base_url=proxy.url, timeout=60, trust_env=False) as client,
    ):
        client.post(CHAT, json=BODY).raise_for_status()
        yield client


def test_health_needs_no_key(client, assert_kept):
    assert_kept(key_paths(client.get("/_ttft/health").raise_for_status().json()))


def test_metric_names(client, assert_kept):
    assert_kept(series(client.get("/_ttft/metrics", headers=KEY).raise_for_status().text))


def test_the_page(client):
    assert client.get("/_ttft").headers["location"] == "/_ttft/"
    page = client.get("/_ttft/", headers=KEY).raise_for_status()
    assert page.headers["content-type"].startswith("text/html")
    assert "content-security-policy" in page.headers
    assert client.get("/_ttft/plotly.js", headers=KEY).status_code == 200


def test_ttft_page_key_is_demanded_in_any_of_three_ways(client):
    refusal = client.get("/_ttft/metrics")
    assert refusal.status_code == 401
    assert refusal.headers["www-authenticate"].startswith("Basic")
    assert client.get("/_ttft/metrics", auth=("anyone", "dummy")).status_code == 200
    assert client.get("/_ttft/metrics", headers={"X-Api-Key": "dummy"}).status_code == 200


@pytest.mark.parametrize("priority", ["interactive", "batch", "3"])
def test_the_priority_header_is_taken_and_not_passed_on(client, upstream, priority):
    headers = {"X-Ttft-Priority": priority, "X-Request-Id": f"tide-{priority}"}
    client.post(CHAT, json=BODY, headers=headers).raise_for_status()
    passed = [request.headers for request in upstream[1] if request.method == "POST"][-1]
    assert passed["x-request-id"] == f"tide-{priority}"
    assert "x-ttft-priority" not in passed


def test_its_own_errors(client, assert_kept):
    refusal = client.post(CHAT, json=BODY, headers={"X-Ttft-Priority": "soon"})
    assert refusal.status_code == 400
    assert refusal.json()["error"]["type"] == "ttft_proxy_error"
    assert_kept(key_paths(refusal.json()))
