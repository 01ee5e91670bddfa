"""The routes, headers and metric names of `ttft serve`, and the two names that start it."""

import json
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

from tests.released.pins import key_paths, series
from tests.support.processes import ttft
from tests.support.tiny_models import write_safetensors_model
from ttft.engine.process import engine_process
from ttft.engine.settings import DEMO_MODEL

KEY = {"Authorization": "Bearer dummy"}
SHORT = {"max_tokens": 3, "ignore_eos": True, "temperature": 0}
BODIES = {
    "/v1/chat/completions": SHORT | {"messages": [{"role": "user", "content": "When?"}]},
    "/v1/completions": SHORT | {"prompt": "High tide is at"},
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Of an engine that has answered one request."""
    folder = tmp_path_factory.mktemp("tiny")
    write_safetensors_model(folder, "qwen2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setenv("TTFT_API_KEY", "dummy")
        gguf = Path(ttft("pull", folder, "--quantize", "f16").stdout.strip())
        assert gguf.is_relative_to(folder / "cache/ttft")
        with (
            engine_process(str(gguf), "--threads", "1") as url,
            httpx.Client(base_url=url.removesuffix("/v1"), timeout=60, trust_env=False) as client,
        ):
            assert url.endswith("/v1")
            path = "/v1/completions"
            client.post(path, json=BODIES[path], headers=KEY).raise_for_status()
            yield client


def test_the_demo_model():
    assert DEMO_MODEL == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_health_needs_no_key(client):
    assert client.get("/health").raise_for_status().json()["status"] == "ok"


def test_ttft_api_key_is_demanded(client, assert_kept):
    assert client.get("/v1/models", headers={"X-Api-Key": "dummy"}).status_code == 200
    refusal = client.get("/v1/models")
    assert refusal.status_code == 401
    assert_kept(key_paths(refusal.json()))


def test_models(client, assert_kept):
    listing = client.get("/v1/models", headers=KEY).json()
    (model,) = listing["data"]
    assert model["owned_by"] == "ttft"
    assert client.get(f"/v1/models/{model['id']}", headers=KEY).json() == model
    assert_kept(key_paths(listing))


def test_metric_names(client, assert_kept):
    assert_kept(series(client.get("/metrics", headers=KEY).raise_for_status().text))


@pytest.mark.parametrize("path", BODIES)
def test_a_whole_answer(client, assert_kept, path):
    assert_kept(key_paths(client.post(path, json=BODIES[path], headers=KEY).json()))


@pytest.mark.parametrize("path", BODIES)
def test_a_stream(client, assert_kept, path):
    body = BODIES[path] | {"stream": True, "stream_options": {"include_usage": True}}
    answer = client.post(path, json=body, headers=KEY)
    *events, last = (event.removeprefix("data: ") for event in answer.text.strip().split("\n\n"))
    assert last == "[DONE]"
    names = ("content-type", "cache-control", "x-accel-buffering")
    headers = {name: answer.headers[name] for name in names}
    assert_kept({"headers": headers, "events": key_paths([json.loads(each) for each in events])})


@pytest.mark.parametrize("path", BODIES)
def test_a_websocket(client, path):
    url = client.base_url.copy_with(scheme="ws", path=path)
    with connect(str(url), additional_headers=KEY, proxy=None) as socket:
        socket.send(json.dumps(BODIES[path]))
        assert "choices" in json.loads(socket.recv(timeout=60))
