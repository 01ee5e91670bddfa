"""Environment variables, and the headers that the client sends."""

import pytest
import trustme

from tests.support.scripted import chat_stream, models, scripted

ROUTES = {"/v1/models": models("tides"), "/v1/chat/completions": chat_stream()}
ONE_REQUEST = ["--requests", 1, "--warmup", 0, "--out", "run.jsonl"]


@pytest.mark.parametrize(
    ("variable", "flags"),
    [("TTFT_API_KEY", []), ("HARBOUR_KEY", ["--api-key-env", "HARBOUR_KEY"])],
)
def test_the_key_and_the_request_id_are_sent(cli, rows, monkeypatch, variable, flags):
    monkeypatch.setenv(variable, "dummy")
    with scripted(ROUTES) as (url, seen):
        assert cli("bench", url, *ONE_REQUEST, "-H", "X-Berth: 7", *flags).status == 0
    headers = [request.headers for request in seen if request.method == "POST"][-1]
    assert headers["authorization"] == "Bearer dummy"
    assert headers["x-berth"] == "7"
    assert headers["x-request-id"] == rows("run.jsonl")[0]["id"]


def test_https_proxy_and_no_proxy(cli, monkeypatch):
    for name in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    authority = trustme.CA()
    authority.cert_pem.write_to_path("authority.pem")
    certificate = authority.issue_cert("127.0.0.1")
    with scripted(ROUTES, certificate) as (url, seen), scripted({}) as (refusing_proxy, _):
        command = ["bench", url, *ONE_REQUEST, "--ca-file", "authority.pem"]
        monkeypatch.setenv("HTTPS_PROXY", refusing_proxy)
        assert cli(*command).status == 1
        assert not seen
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert cli(*command).status == 0


def test_hf_endpoint_and_hf_token(cli, monkeypatch):
    config = {
        "model_type": "llama",
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "num_hidden_layers": 4,
        "vocab_size": 1000,
    }
    with scripted({"/harbour/tides/resolve/main/config.json": (200, {}, config)}) as (url, seen):
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        assert cli("estimate", "--model", "harbour/tides", "--hardware", "H100-SXM").status == 0
    assert seen[0].headers["authorization"] == "Bearer dummy"
