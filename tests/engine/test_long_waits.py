"""What a client and the terminal get while the engine is busy with a prompt."""

import asyncio
import json
import threading
from contextlib import closing

import httpx
import pytest

from ttft.engine.api import answering, progress
from ttft.engine.api.app import create_app
from ttft.engine.api.service import Service
from ttft.engine.backends import backend_of
from ttft.engine.engine import Engine
from ttft.engine.settings import EngineSettings, Kernels

USER = {"role": "user", "content": "Hello?"}


@pytest.fixture(scope="module")
def engine(tiny_gguf):
    model = backend_of(Kernels.OPENVINO).load_model(tiny_gguf(script=["Yes"]))
    with closing(Engine(model, EngineSettings(), pytest.fail)) as engine:
        engine.start()
        yield engine


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/chat/completions", {"messages": [USER], "stream": True}, ": keep-alive\n"),
        ("/v1/messages", {"messages": [USER], "stream": True}, "event: ping\n"),
        ("/v1/responses", {"input": "Hello?", "stream": True}, "event: response.in_progress\n"),
        ("/api/chat", {"messages": [USER]}, '"content":""'),
        ("/v1/messages", {"messages": [USER]}, " "),
    ],
)
def test_a_long_wait_has_signs_of_life(engine, monkeypatch, path, body, sign):
    for module, name in ((answering, "STREAM_SILENCE_S"), (answering, "WHOLE_SILENCE_S")):
        monkeypatch.setattr(module, name, 0.01)
    monkeypatch.setattr(progress, "EVERY_S", 0.05)
    said, commit, may_go_on = [], engine._deliver, threading.Event()

    def say(line):
        said.append(line)
        if len(said) == 3:
            may_go_on.set()

    monkeypatch.setattr(engine, "_deliver", lambda *a: may_go_on.wait(20) and commit(*a))

    async def ask():
        app = create_app(Service(engine, "m", 1, (), lambda record: None, say), None, ())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.post(f"http://localhost{path}", json=body)).text

    text = asyncio.run(ask())
    assert text.partition("Yes")[0].count(sign) >= 3 and said[0].startswith("Reading a prompt: ")
    if sign == " ":
        assert text.startswith("   ") and json.loads(text)["content"][0]["text"] == "Yes"
