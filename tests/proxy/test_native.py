"""Servers' own APIs through the proxy, and POSTs in no API that it knows."""

import httpx
import pytest

from tests.support.processes import proxied
from tests.support.scripted import scripted, sse
from ttft.apis.sglang_generate import SGLANG_GENERATE
from ttft.apis.stream import StreamParser

EVENTS = {"Content-Type": "text/event-stream"}


@pytest.mark.parametrize("path", ["/completion", "/completions", "/infill"])
@pytest.mark.parametrize("hits", [{"cache_n": 70}, {}], ids=["new", "old"])
def test_llama_servers_own_api_is_recorded(stack, proxy, path, hits):
    last = {
        "content": "",
        "stop": True,
        "tokens_evaluated": 100,
        "tokens_predicted": 1,
        "tokens_cached": 101,
        "timings": {"prompt_n": 30, "prompt_ms": 12.5, "predicted_ms": 3, **hits},
    }
    stream = sse({"content": "Hi", "stop": False}, last)
    url, _ = stack.enter_context(scripted({path: (200, EVENTS, stream)}))
    running = proxy(url)
    httpx.post(running.url + path, json={"prompt": "Hello", "stream": True})
    (record,) = running.records(1)
    assert record.ok and record.ttft_ms and record.server_kind == "llama-server"
    assert (record.input_tokens, record.cached_tokens, record.output_tokens) == (100, 70, 1)
    assert record.server.prefill_ms == 12.5


def sglang_stream(texts):
    counts = {"prompt_tokens": 100, "cached_tokens": 70, "finish_reason": None}
    events = [
        {"text": text, "meta_info": {**counts, "completion_tokens": number}}
        for number, text in enumerate(texts, 1)
    ]
    events[-1]["meta_info"].update(
        finish_reason={"type": "length", "length": len(texts)},
        e2e_latency=0.5,
        queue_time=0.125,
        forward_entry_time=1_800_000_000.0,
        prefill_finished_time=1_800_000_000.25,
    )
    return sse(*events)


def test_sglangs_own_api_is_recorded(stack, proxy):
    url, _ = stack.enter_context(scripted({"/generate": (200, EVENTS, sglang_stream(["Hi"]))}))
    running = proxy(url)
    httpx.post(running.url + "/generate", json={"text": "Hello", "stream": True})
    (record,) = running.records(1)
    assert record.ok and (record.input_tokens, record.cached_tokens) == (100, 70)
    server = record.server
    assert (server.queue_ms, server.prefill_ms, server.total_ms) == (125, 250, 500)


@pytest.mark.parametrize("texts", [["One", "One two", "One two"], ["One", " two", ""]])
def test_sglangs_text_is_read_once_whether_or_not_it_is_repeated(texts):
    parser = StreamParser(SGLANG_GENERATE)
    parser.reading.texts = []
    parser.feed(sglang_stream(texts), 1)
    assert parser.reading.texts == ["One", " two"] and parser.reading.ended


def test_posts_in_no_known_api_are_owned_up_to(stack, tmp_path):
    url, _ = stack.enter_context(scripted({}))
    paths = ["/talk?key=secret"] * 3 + ["/v1/embeddings", "/bot/" + "secret12" * 4]
    with proxied(url, "--out", tmp_path / "r.jsonl") as running, httpx.Client(timeout=60) as client:
        for path in paths + [f"/other{number}" for number in range(10)]:
            client.post(running.url + path, json={})
        page = client.get(running.url + "/_ttft/").text
    for said in (page, " ".join(running.said)):
        assert "14 POSTs passed through untimed" in said and "3 to /talk, 1 to /bot/*" in said
        assert "4 to other paths" in said and "openai-chat" in said and "secret" not in said


def test_llama_servers_timings_give_the_length_when_no_usage_is_asked(stack, proxy):
    last = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    last["timings"] = {"cache_n": 70, "prompt_n": 30, "prompt_ms": 12.5}
    stream = sse({"choices": [{"delta": {"content": "Hi"}}]}, last)
    headers = {
        **EVENTS,
        "x-litellm-overhead-duration-ms": "900",
        "x-litellm-attempted-retries": "2",
    }
    url, _ = stack.enter_context(scripted({"/v1/chat/completions": (200, headers, stream)}))
    running = proxy(url)
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
    httpx.post(running.url + "/v1/chat/completions", json=body)
    (record,) = running.records(1)
    assert (record.input_tokens, record.cached_tokens) == (100, 70)
    assert record.traits.gateway_retries == 2


def test_an_answer_that_the_server_aborted_is_a_failure(stack, proxy):
    last = {"choices": [{"delta": {}, "finish_reason": "abort"}]}
    stream = sse({"choices": [{"delta": {"content": "Hi"}}]}, last)
    url, _ = stack.enter_context(scripted({"/v1/chat/completions": (200, EVENTS, stream)}))
    running = proxy(url)
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
    httpx.post(running.url + "/v1/chat/completions", json=body)
    (record,) = running.records(1)
    assert record.failure.kind == "stream-error"
