"""Answers in the shapes of OpenAI's API."""

import secrets
import time

from ttft.engine.chat.answer import joined
from ttft.engine.chat.requests import Json
from ttft.engine.generation import Finished


class ReplyBuilder:
    """Builds the events of one streamed answer, or the whole of one that is not streamed."""

    def __init__(self, model: str, is_chat: bool) -> None:
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._is_chat = is_chat
        self._has_begun = False
        self._envelope = {
            "id": self.id,
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        if not self._is_chat:
            return self._with_choice({"text": delta.get("content", "")}, finish_reason)
        if not self._has_begun:
            self._has_begun = True
            delta = {"role": "assistant", **(delta or {"content": ""})}
        return self._with_choice({"delta": delta}, finish_reason)

    def closing_chunks(self, end: Finished, with_usage: bool) -> list[Json]:
        chunks = [self.chunk({}, end.reason)]
        if with_usage:
            chunks.append({**self._envelope, "choices": [], "usage": _usage(end)})
        chunks[-1]["timings"] = _timings(end)
        return chunks

    def whole(self, deltas: list[Json], end: Finished) -> Json:
        message = joined(deltas)
        part = {"message": message} if self._is_chat else {"text": message["content"]}
        body = self._with_choice(part, end.reason)
        body["object"] = body["object"].removesuffix(".chunk")
        return {**body, "usage": _usage(end), "timings": _timings(end)}

    def _with_choice(self, part: Json, finish_reason: str | None) -> Json:
        choice = {"index": 0, **part, "logprobs": None, "finish_reason": finish_reason}
        return {**self._envelope, "choices": [choice]}


def _timings(end: Finished) -> Json:
    """llama-server's field, so that its clients can read it, with the waits that it omits."""
    transfer_ms = end.timings.transfer_ms
    return {
        **({} if transfer_ms is None else {"transfer_ms": transfer_ms}),
        "tokenize_ms": end.timings.tokenize_ms,
        "queue_ms": end.timings.queue_ms,
        "cache_n": end.cached_tokens,
        "prompt_n": end.prompt_tokens - end.cached_tokens,
        "prompt_ms": end.timings.prefill_ms,
        "predicted_n": end.output_tokens,
        "predicted_ms": end.timings.decode_ms,
    }


def _usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": end.output_tokens,
        "total_tokens": end.prompt_tokens + end.output_tokens,
        "prompt_tokens_details": {"cached_tokens": end.cached_tokens},
    }
