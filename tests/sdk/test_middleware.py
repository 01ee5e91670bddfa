"""FastAPI applications on a real server, in front of a model that takes 50 + 20 × 20 ms."""

import asyncio
import contextlib
import json
import os
import shutil
import time

import httpx
import openai
import pytest
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import StreamingResponse
from playwright.sync_api import sync_playwright

import ttft
from examples.rag_chat.__main__ import serving
from examples.rag_chat.app import create_app
from tests.support.processes import truth_server

ASKED = {
    "model": "m",
    "messages": [{"role": "user", "content": "Hi"}],
    "max_tokens": 21,
    "stream": True,
}
# Style: how the application wraps a progress message, and a token.
STYLES = {
    "named": (
        "event: progress\ndata: the search\n\n",
        lambda text: f"event: token\ndata: {text}\n\n",
    ),
    "typed": (
        'data: {"type": "status", "text": "the"}\n\n',
        lambda t: f"data: {json.dumps({'v': t})}\n\n",
    ),
    "bare": ("data: Still working\n\n: ping\n\n", lambda text: f"data: {text}\n\n"),
    "html": (": ping\n\n", lambda text: f"data: <b>{text}</b>\n\n"),
    "lines": ('{"status": "working"}\n', lambda text: json.dumps({"delta": text.upper()}) + "\n"),
    "plain": ("\n", str),
}


@pytest.fixture(scope="module")
def truth():
    with truth_server("--ttft-ms 50 --itl-ms 20") as server:
        yield server


@pytest.fixture(scope="module")
def app(truth):
    app = FastAPI()
    app.add_middleware(ttft.TraceMiddleware, paint_path="/painted")
    client = ttft.instrument(openai.OpenAI(base_url=f"{truth.url}/v1", api_key="-"))

    def tokens():
        chunks = client.chat.completions.create(**ASKED)
        return (chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

    @app.get("/stream/{style}")
    def stream(style: str, holds: bool):
        progress, wrap = STYLES[style]

        def events():
            with ttft.trace(region="eu"):
                yield progress
                with ttft.stage("retrieval"):
                    time.sleep(0.02)
                held = []
                for text in filter(None, tokens()):
                    held.append(wrap(text))
                    yield progress if holds else held.pop()
                yield from held

        kind = {"lines": "application/x-ndjson", "plain": "text/plain"}.get(
            style, "text/event-stream"
        )
        return StreamingResponse(events(), media_type=kind)

    @app.get("/whole")
    def whole():
        return {"result": "".join(tokens())}

    @app.get("/own-model")
    async def own_model(later: BackgroundTasks):
        later.add_task(asyncio.sleep, 1)

        async def events():
            with ttft.stage("retrieval"):
                yield STYLES["named"][0]
            await asyncio.sleep(0.1)
            yield STYLES["named"][1]("Hello")

        return StreamingResponse(events(), media_type="text/event-stream")

    with client:
        yield app


@contextlib.contextmanager
def visiting(app):
    """A request is recorded after its last byte has left. Stopping the server waits for that."""
    with serving(app) as url, httpx.Client(base_url=url, verify=False) as user:
        yield user


@pytest.mark.parametrize("style", STYLES)
def test_an_application_that_holds_its_stream_is_caught(recorded, app, style):
    with visiting(app) as user:
        for holds in (False, True):
            user.get(f"/stream/{style}", params={"holds": holds})
        user.get("/no-model-here")
    live, held = recorded()
    assert live.held_ms < 200 < held.held_ms and held.ttft_ms > 420
    assert (live.region, live.request_type) == ("eu", "/stream/{style}")
    assert live.stages[0].charged_ms >= 20


def test_a_whole_answer_and_a_model_that_is_not_instrumented(recorded, app):
    with visiting(app) as user:
        user.get("/whole"), user.get("/own-model"), user.get("/no-model-here")
    whole, own = recorded()
    assert whole.held_ms > 100 and own.ttft_ms > 100
    assert own.e2e_ms - own.ttft_ms < 900  # The background task is no part of the answer.


def test_a_front_ends_report_is_a_last_phase(recorded, app, rows):
    with visiting(app) as user:
        request_id = user.get("/whole").headers["x-ttft-id"]
        reports = (
            {"id": request_id, "ms": 9000},
            {"id": "a\n", "ms": 1},
            {"id": "a", "ms": -1},
            [],
        )
        assert [user.post("/painted", json=each).status_code for each in reports] == [
            204,
            400,
            400,
            400,
        ]
    (record,), (row,) = recorded(), rows("traces.jsonl")
    assert row["ttfv_ms"] == 9000 and row["paint_ms"] == pytest.approx(9000 - record.ttfv_ms)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_examples_chat_page_in_a_browser(recorded, truth, rows):
    flags = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with serving(create_app(f"{truth.url}/v1", "tuned")) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, env=dict(os.environ)
        )
        page = browser.new_page()
        page.goto(url)
        page.fill("input", "<b>What happens on SIGTERM?</b>")
        with page.expect_response("**/painted"):
            page.click("button")
        page.wait_for_selector("button:enabled")
        assert page.inner_text(".question").startswith("<b>") and "the the" in page.inner_text(
            ".answer"
        )
        assert "First token after" in page.inner_text("main .note")
        browser.close()
    assert len(recorded()) == 1
    (row,) = rows("traces.jsonl")
    assert (
        row["paint_ms"] > 0
        and row["stage:retrieval"] > 0
        and row["request_type"] == "first question"
    )
