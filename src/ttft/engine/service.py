"""From a request's body to the events of its answer, whichever protocol carries them."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from ttft.engine.engine import Engine
from ttft.engine.generation import Event, Failed, Finished, Generation
from ttft.engine.replies import Json, Reply
from ttft.engine.requests import ApiError, ChatRequest, CompletionRequest, parse
from ttft.engine.sampling import Sampler
from ttft.engine.template import ChatTemplate, TemplateError, with_first_token
from ttft.engine.text import TextStream
from ttft.schedule.plan import Request

# Below this, handing over to a thread costs more than the work.
_INLINE_BODY_BYTES = 1 << 13
_DEFAULT_COMPLETION_TOKENS = 16  # As in OpenAI's API.


@dataclass(slots=True)
class Prepared:
    body: ChatRequest | CompletionRequest
    tokens: list[int]
    max_tokens: int
    reply: Reply


class Service:
    def __init__(self, engine: Engine, model_name: str) -> None:
        self.engine = engine
        self.model_name = model_name
        self._template = ChatTemplate(engine.model)

    async def prepare(self, raw: bytes, is_chat: bool) -> Prepared:
        """Raises ApiError."""
        if len(raw) <= _INLINE_BODY_BYTES:
            return self._prepare(raw, is_chat)
        return await asyncio.to_thread(self._prepare, raw, is_chat)

    def _prepare(self, raw: bytes, is_chat: bool) -> Prepared:
        started_s = time.monotonic()
        body = parse(raw, ChatRequest) if is_chat else parse(raw, CompletionRequest)
        tokens = (
            self._chat_tokens(body) if isinstance(body, ChatRequest) else self._plain_tokens(body)
        )
        context_tokens = self.engine.context_tokens
        if len(tokens) >= context_tokens:
            raise ApiError(
                f"The prompt's {len(tokens):,} tokens leave no room in the context length of {context_tokens:,}.",
                "messages" if is_chat else "prompt",
                code="context_length_exceeded",
            )
        default_tokens = context_tokens if is_chat else _DEFAULT_COMPLETION_TOKENS
        max_tokens = body.max_completion_tokens or body.max_tokens or default_tokens
        reply = Reply(self.model_name, is_chat, (time.monotonic() - started_s) * 1000)
        return Prepared(body, tokens, min(max_tokens, context_tokens - len(tokens)), reply)

    def _chat_tokens(self, body: ChatRequest) -> list[int]:
        messages = [message.for_template() for message in body.messages]
        try:
            tokens = self._template.tokens(messages, **body.chat_template_kwargs or {})
        except (TemplateError, TypeError) as error:
            raise ApiError(str(error), "messages") from None
        if not tokens:
            raise ApiError("The messages are empty.", "messages")
        return tokens

    def _plain_tokens(self, body: CompletionRequest) -> list[int]:
        model, prompt = self.engine.model, body.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return with_first_token(model.tokenize(prompt), model) or [max(model.first_token, 0)]
        tokens = [
            token
            for token in prompt
            if isinstance(token, int) and 0 <= token < model.vocabulary_size
        ]
        if not tokens or len(tokens) < len(prompt):
            raise ApiError(
                "prompt must be one text, or one list of this model's token ids.", "prompt"
            )
        return tokens

    async def chunks(self, prepared: Prepared) -> AsyncGenerator[Json]:
        """Closing this early stops the work."""
        options = prepared.body.stream_options
        async with aclosing(self._events(prepared)) as events:
            async for event in events:
                if isinstance(event, str):
                    yield prepared.reply.chunk(event)
                else:
                    for chunk in prepared.reply.closing_chunks(
                        event, bool(options and options.include_usage)
                    ):
                        yield chunk

    async def whole(self, prepared: Prepared) -> Json:
        async with aclosing(self._events(prepared)) as events:
            *texts, end = [event async for event in events]
        assert isinstance(end, Finished)
        return prepared.reply.whole("".join(map(str, texts)), end)

    async def _events(self, prepared: Prepared) -> AsyncGenerator[str | Finished]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def emit(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        generation = Generation(
            Request(prepared.tokens, prepared.max_tokens, time.monotonic()),
            Sampler(self.engine.model, prepared.body.sampling),
            TextStream(prepared.body.stops),
            emit,
        )
        self.engine.submit(generation)
        try:
            while isinstance(event := await events.get(), str):
                yield event
            if isinstance(event, Failed):
                raise ApiError(event.message, status=503)
            yield event
        finally:
            self.engine.cancel(generation)
