"""The application. The lines that mention `ttft` are all that tracing takes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import openai
from fastapi import FastAPI
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field

import ttft
from examples.rag_chat.index import Index, read_passages

INSTRUCTIONS = "You answer questions about ttft, a tool for time to first token. Be brief."
PASSAGES = 3
ANSWER_TOKENS = 48


class Turn(BaseModel):
    role: Literal["user", "assistant"]
    content: str = Field(max_length=4000)


class Ask(BaseModel):
    question: str = Field(min_length=1, max_length=1000)
    history: list[Turn] = Field([], max_length=200)


def _event(name: str, value: object) -> str:
    return f"event: {name}\ndata: {json.dumps(value)}\n\n"


def create_app(engine_url: str) -> FastAPI:
    index = Index(read_passages())
    client = ttft.instrument(openai.AsyncOpenAI(base_url=engine_url, api_key="none"))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            _ = client.chat.completions  # Imports them now, and not during the first question.
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(ttft.TraceMiddleware, paint_path="/painted")

    async def answer(ask: Ask) -> AsyncIterator[str]:
        yield _event("progress", "Searching the manual")
        with ttft.stage("retrieval"):
            found = await asyncio.to_thread(index.search, ask.question, PASSAGES)
        with ttft.stage("prompt"):
            evidence = "\n\n".join(passage.text for _, passage in found)
            messages: list[Any] = [
                {"role": "system", "content": INSTRUCTIONS},
                *(turn.model_dump() for turn in ask.history),
                {"role": "user", "content": f"{evidence}\n\nQuestion: {ask.question}"},
            ]
        ttft.annotate(request_type="follow-up" if ask.history else "first question")
        yield _event("sources", sorted({passage.source for _, passage in found}))
        try:
            async with await client.chat.completions.create(
                model="demo",
                messages=messages,
                max_tokens=ANSWER_TOKENS,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            ) as stream:
                async for chunk in stream:
                    if chunk.choices and (text := chunk.choices[0].delta.content):
                        yield _event("token", text)
        except openai.OpenAIError as error:
            yield _event("error", str(error))

    @app.post("/chat")
    async def chat(ask: Ask) -> StreamingResponse:
        return StreamingResponse(answer(ask), media_type="text/event-stream")

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("chat.html"))

    return app
