"""The names in `ttft`, and what a traced application shows to others."""

import asyncio
import inspect
import os
import subprocess
import sys

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest

import ttft
from tests.released.pins import series

NAMES = [
    "BudgetError", "Evidence", "Limits", "Progress", "Prompt", "PromptBudget", "RetrievalError",
    "Retrieved", "Retriever", "Source", "TraceMiddleware", "annotate", "carry", "configure",
    "dropped_records", "flush", "instrument", "mark", "stage", "trace",
]  # fmt: skip


def signature_of(function):
    """A new parameter is an addition only if it is optional and moves no other."""
    described = {"required": [], "is async": inspect.iscoroutinefunction(function)}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described[parameter.kind.description] = True
            continue
        traits = set()
        if parameter.kind is not parameter.KEYWORD_ONLY:
            traits.add(f"position {position}")
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            traits.add("by name")
        if parameter.default is parameter.empty:
            described["required"].append(parameter.name)
        elif isinstance(parameter.default, str | float | int | tuple | None):
            traits.add(f"default {parameter.default!r}")
        described[f"parameter {parameter.name}"] = traits
    return described


def members_of(kind):
    builtins = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    inherited = {name for base in builtins for name in dir(base)}
    members = {"bases": {base.__name__ for base in builtins}}
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") and name not in inherited:
            members[f".{name}"] = signature_of(member) if inspect.isfunction(member) else "field"
    return members


@pytest.mark.parametrize("name", NAMES)
def test_signatures_fields_and_methods(assert_kept, name):
    assert name in ttft.__all__
    offered = getattr(ttft, name)
    members = members_of(offered) if inspect.isclass(offered) else {}
    assert_kept(signature_of(offered) | members)


def test_what_errors_carry():
    assert ttft.BudgetError("The instructions", 130, 100).excess_tokens == 30
    assert ttft.RetrievalError("tides", "was late").source == "tides"


def test_ttft_records_names_the_file(rows, tmp_path):
    program = "import ttft\nwith ttft.trace(id='tide'): ttft.mark('first_token_received_at')"
    environment = os.environ | {"TTFT_RECORDS": str(tmp_path / "named.jsonl")}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=60)
    assert [row["id"] for row in rows("named.jsonl")] == ["tide"]


async def ask_and_paint(model_url):
    """Returns the id that a traced application gave its answer."""

    async def application(scope, receive, send):
        with ttft.stage("retrieval"):
            question = {"role": "user", "content": "When is high tide?"}
        async with ttft.instrument(httpx.AsyncClient(trust_env=False)) as client:
            body = {"model": "truth", "messages": [question], "stream": True, "max_tokens": 2}
            answer = await client.post(model_url, json=body)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": answer.content})

    transport = httpx.ASGITransport(ttft.TraceMiddleware(application, paint_path="/painted"))
    async with httpx.AsyncClient(transport=transport, base_url="http://application") as browser:
        request_id = (await browser.get("/ask")).headers["X-Ttft-Id"]
        painted = await browser.post("/painted", json={"id": request_id, "ms": 90_000})
        assert painted.status_code == 204
        assert (await browser.post("/painted", json={})).status_code == 400
    return request_id


def test_header_paint_route_metrics_and_spans(rows, assert_kept, quick_server, tmp_path):
    registry = CollectorRegistry()
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    ttft.configure(tmp_path / "traces.jsonl", otel=provider, prometheus=registry)
    try:
        root = quick_server.url.removesuffix("/v1")
        request_id = asyncio.run(ask_and_paint(f"{root}/v1/chat/completions"))
        ttft.flush()
    finally:
        ttft.configure(None)
    (row,) = rows("traces.jsonl")
    assert row["id"] == request_id
    assert row["ttfv_ms"] == pytest.approx(90_000)
    spans = {span.name: set(span.attributes) for span in exporter.get_finished_spans()}
    assert_kept({"metrics": series(generate_latest(registry).decode()), "spans": spans})
