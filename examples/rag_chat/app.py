"""The application. The lines that mention `ttft` are all that tracing takes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

import openai
from fastapi import FastAPI
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field

import ttft
from examples.rag_chat.index import Index, read_passages
from examples.rag_chat.prompts import MODES

ANSWER_TOKENS = 48


class Turn(BaseModel):
    role: Literal["user", "assistant"]
    content: str = Field(max_length=4000)


class Ask(BaseModel):
    question: str = Field(min_length=1, max_length=1000)
    history: list[Turn] = Field([], max_length=200)


def _event(name: str, value: object) -> str:
    return f"event: {name}\ndata: {json.dumps(value)}\n\n"


def create_app(engine_url: str, mode: str) -> FastAPI:
    prompter = MODES[mode](Index(read_passages()))
    client = ttft.instrument(openai.AsyncOpenAI(base_url=engine_url, api_key="none"))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            _ = client.chat.completions  # Imports them now, and not during the first question.
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(ttft.TraceMiddleware, paint_path="/painted")

    async def answer(ask: Ask) -> AsyncIterator[str]:
        ttft.annotate(request_type="follow-up" if ask.history else "first question")
        news: asyncio.Queue[str] = asyncio.Queue()
        history = [turn.model_dump() for turn in ask.history]
        request = asyncio.create_task(prompter.request(ask.question, history, news.put_nowait))
        request.add_done_callback(lambda _: news.put_nowait(""))
        while label := await news.get():
            yield _event("progress", label)
        try:
            async with await client.chat.completions.create(
                model="demo",
                **await request,
                max_tokens=ANSWER_TOKENS,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            ) as stream:
                async for chunk in stream:
                    if chunk.choices and (text := chunk.choices[0].delta.content):
                        yield _event("token", text)
        except (openai.OpenAIError, ttft.RetrievalError, ttft.BudgetError) as error:
            yield _event("error", str(error))

    @app.post("/chat")
    async def chat(ask: Ask) -> StreamingResponse:
        return StreamingResponse(answer(ask), media_type="text/event-stream")

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("chat.html"))

    return app
