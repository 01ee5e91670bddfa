"""The vendors' real clients, instrumented, over real sockets."""

import asyncio
import contextlib
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import anthropic
import httpx
import ollama
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

import ttft
from tests.support.processes import truth_server
from tests.support.replay_stream import load_case, serve
from tests.support.scripted import chat_stream, scripted
from ttft.apis.known import api_named

STREAMS = Path(__file__).parents[1] / "support/streams"
ASKED = {
    "model": "m",
    "messages": [{"role": "user", "content": "a private matter"}],
    "max_tokens": 4,
}


def connect(url, kind=openai.OpenAI, **options):
    return ttft.instrument(kind(base_url=f"{url}/v1", api_key="sk-secret", **options))


@pytest.fixture(scope="module")
def truth():
    with truth_server("--ttft-ms 60 --itl-ms 5") as server:
        yield server


def test_every_stream_passes_unchanged_and_reads_right(recorded):
    cases = {path.stem: load_case(path) for path in STREAMS.glob("*.json")}

    def fetch(name, client):
        case, received = cases[name], b""
        path = "/v1" + api_named(case["api"]).path_for("m")
        with (
            serve(case) as url,
            ttft.trace(id=name),
            client,
            contextlib.suppress(httpx.HTTPError),
            client.stream("POST", url + path, json={"stream": True}) as response,
        ):
            for data in response.iter_raw():
                received += data
        return received

    with ThreadPoolExecutor(12) as pool:
        traced = list(
            pool.map(lambda n: fetch(n, ttft.instrument(httpx.Client(verify=False))), cases)
        )
        records = recorded()
        assert traced == list(pool.map(lambda n: fetch(n, httpx.Client(verify=False)), cases))
    assert len(records) == len(cases)
    for record in records:
        expected = cases[record.id]["expect"]
        for name in ("ok", "output_tokens", "cached_tokens", "buffered"):
            assert getattr(record, name) == expected[name], record.id
        for name in ("ttft_ms", "ttfv_ms"):
            assert (getattr(record, name) is None) == (expected[name] is None), record.id


def test_a_call_tells_its_phases_and_keeps_no_text(recorded, truth, tmp_path):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    with connect(truth.url) as client:
        for _ in range(2):
            options = {"stream": True, "stream_options": {"include_usage": True}, "tools": tools}
            with ttft.trace(), ttft.stage("generation"):
                stream = client.chat.completions.create(**ASKED, **options)
            assert (
                "".join(c.choices[0].delta.content or "" for c in stream if c.choices) == " the" * 4
            )
    first, second = recorded()
    assert first.connect_ms > 0 and first.headers_ms < first.ttft_ms - 30
    assert (
        second.ttft_ms > 60
        and second.itl_ms > 0
        and second.stages[0].charged_ms < second.headers_ms
    )
    assert (second.model, second.tools, second.input_tokens, second.output_tokens) == (
        "m",
        ["clock"],
        3,
        4,
    )
    assert not any(
        word in (tmp_path / "traces.jsonl").read_text() for word in ("private", "secret")
    )


def test_the_answer_is_told_from_the_calls_around_it(recorded, truth, tmp_path):
    ttft.configure(tmp_path / "traces.jsonl", keep_prompts=True)

    async def main():
        async with connect(truth.url, openai.AsyncOpenAI) as client:
            with ttft.trace():
                with ttft.stage("rewrite"):
                    await client.chat.completions.create(**ASKED)
                await client.chat.completions.create(**ASKED)
                async for _ in await client.chat.completions.create(**ASKED, stream=True):
                    pass
                await client.chat.completions.create(**ASKED)
            await client.chat.completions.create(**ASKED)
            await client.models.list()

    asyncio.run(main())
    whole, lone = recorded()
    charged = sorted(stage.name for stage in whole.stages if stage.charged_ms > 60)
    assert charged == ["model call", "rewrite"] and whole.body["stream"] and not whole.buffered
    assert lone.buffered and lone.output_tokens == 4 and lone.ttft_ms > 70


@pytest.mark.parametrize("block", [ttft.trace, contextlib.nullcontext])
def test_silent_retries_are_one_record(recorded, block):
    numbers = count()

    def flaky(_):
        refusal = (429, {"retry-after-ms": "50"}, {"error": "sk-secret"})
        return chat_stream() if next(numbers) == 2 else refusal

    with scripted({"/v1/chat/completions": flaky}) as (url, _), connect(url) as client:
        with block():
            list(client.chat.completions.create(**ASKED, stream=True))
        for retries in (2, 0):
            with pytest.raises(openai.RateLimitError), block():
                client.with_options(max_retries=retries).chat.completions.create(
                    **ASKED, stream=True
                )
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="m", input="a")
    answered, *refused, _ = recorded()
    assert answered.ok and answered.retries == 2 and 100 < answered.retry_ms < answered.ttft_ms
    assert [(each.retries, each.failure.kind) for each in refused] == [
        (2, "rate-limit"),
        (0, "rate-limit"),
    ]


def test_an_abandoned_stream_and_a_dead_server_are_recorded(recorded, truth):
    with connect(truth.url) as client:
        with client.chat.completions.create(**ASKED | {"max_tokens": 99}, stream=True) as stream:
            next(stream), next(stream)
        client.chat.completions.create(**ASKED, stream=True)
        gc.collect()
    with scripted({}) as (url, _):
        pass
    with connect(url, max_retries=0) as client, pytest.raises(openai.APIConnectionError):
        client.chat.completions.create(**ASKED, stream=True)
    left, dropped, refused = recorded()
    assert left.hung_up and left.ttft_ms and dropped.hung_up and refused.failure.kind == "connect"


def test_a_client_is_traced_once_whatever_hooks_the_application_sets(recorded, truth):
    steps = []
    transport = ttft.instrument(httpx.HTTPTransport())
    with ttft.instrument(ttft.instrument(httpx.Client(transport=transport))) as client:
        client.event_hooks = {"response": [httpx.Response.read, httpx.Response.raise_for_status]}
        client.post(
            f"{truth.url}/v1/chat/completions",
            json=ASKED | {"stream": True},
            extensions={"trace": lambda name, _: steps.append(name)},
        )
        with scripted({}) as (url, _), pytest.raises(httpx.HTTPStatusError):
            client.post(f"{url}/v1/chat/completions", content=iter([b"{}"]))
    answered, refused = recorded()
    assert answered.ok and not answered.buffered and answered.connect_ms > 0
    assert "http11.receive_response_body.complete" in steps
    assert refused.failure.status == 404


def test_an_async_client_records_a_dead_server_and_a_cancelled_call(recorded, truth):
    with scripted({}) as (dead_url, _):
        pass

    async def cancel_once_sent(name, _):
        if name.endswith("receive_response_headers.started"):
            raise asyncio.CancelledError

    async def main():
        async with ttft.instrument(httpx.AsyncClient()) as client:
            with pytest.raises(httpx.ConnectError):
                await client.post(f"{dead_url}/v1/chat/completions", json=ASKED)
            with pytest.raises(asyncio.CancelledError):
                await client.post(
                    f"{truth.url}/v1/chat/completions",
                    json=ASKED,
                    extensions={"trace": cancel_once_sent},
                )

    asyncio.run(main())
    refused, cancelled = recorded()
    assert refused.failure.kind == "connect" and cancelled.hung_up


def test_the_anthropic_and_ollama_clients(recorded):
    claude = load_case(STREAMS / "anthropic-clean.json")
    local = load_case(sorted(STREAMS.glob("ollama-clean*.json"))[0])
    with (
        serve(claude) as url,
        ttft.instrument(anthropic.Anthropic(base_url=url, api_key="k")) as client,
        client.messages.stream(**ASKED) as stream,
    ):
        assert stream.get_final_text()
    with serve(local) as url, ttft.instrument(ollama.Client(url)) as client:
        assert list(client.chat("m", ASKED["messages"], stream=True))[-1].done
    first, second = recorded()
    assert first.ttft_ms > claude["expect"]["ttft_ms"] > first.headers_ms
    assert first.output_tokens == claude["expect"]["output_tokens"]
    assert second.server_kind == "Ollama" and second.server.prefill_ms


def test_opentelemetry_and_prometheus_get_each_record(recorded, truth, tmp_path, cli):
    provider, registry = TracerProvider(), CollectorRegistry()
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    ttft.configure(tmp_path / "traces.jsonl", otel=provider, prometheus=registry)
    with (
        provider.get_tracer("app").start_as_current_span("GET /") as outer,
        connect(truth.url) as client,
        ttft.trace(region="eu"),
    ):
        with ttft.stage("retrieval"), ttft.stage("mail"):
            pass
        list(client.chat.completions.create(**ASKED, stream=True))
    (record,) = recorded()
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert spans["request"].parent.span_id == outer.context.span_id
    assert spans["mail"].parent.span_id == spans["retrieval"].context.span_id
    assert spans["chat m"].attributes["gen_ai.response.time_to_first_chunk"] > 0.06
    labels = {"model": "m", "request_type": ""}
    total_s = registry.get_sample_value("ttft_app_time_to_first_token_seconds_sum", labels)
    assert total_s == record.ttft_ms / 1000

    def as_otlp(span):
        return {
            "traceId": "t",
            "spanId": str(span.context.span_id),
            "name": span.name,
            "parentSpanId": str(span.parent.span_id),
            "startTimeUnixNano": span.start_time,
            "endTimeUnixNano": span.end_time,
            "attributes": [{"key": k, "value": {"value": v}} for k, v in span.attributes.items()],
        }

    own = [as_otlp(span) for name, span in spans.items() if name != "GET /"]
    (tmp_path / "otlp.json").write_text(
        json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": own}]}]})
    )
    row = json.loads(cli("export", "otlp.json", "--to", "jsonl").out)
    assert (row["id"], row["region"]) == (record.id, "eu")
    assert row["ttft_ms"] == pytest.approx(record.ttft_ms, abs=0.01)
