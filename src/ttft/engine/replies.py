"""Answers in the shapes of OpenAI's API."""

import secrets
import time
from typing import Any

from ttft.engine.generation import Finished

Json = dict[str, Any]


class Reply:
    """Builds the events of one streamed answer, or the whole of one that is not streamed."""

    def __init__(self, model: str, is_chat: bool, tokenize_ms: float) -> None:
        self._is_chat = is_chat
        self._tokenize_ms = tokenize_ms
        self._has_begun = False
        self._envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def chunk(self, text: str, finish_reason: str | None = None) -> Json:
        part: Json = {"text": text}
        if self._is_chat:
            role = {} if self._has_begun else {"role": "assistant"}
            part = {"delta": {**role, "content": text} if text or role else {}}
        self._has_begun = True
        return self._with_choice(part, finish_reason)

    def closing_chunks(self, end: Finished, with_usage: bool) -> list[Json]:
        chunks = [self.chunk("", end.reason)]
        if with_usage:
            chunks.append({**self._envelope, "choices": [], "usage": _usage(end)})
        chunks[-1]["timings"] = self._timings(end)
        return chunks

    def whole(self, text: str, end: Finished) -> Json:
        message = {"role": "assistant", "content": text}
        body = self._with_choice(
            {"message": message} if self._is_chat else {"text": text}, end.reason
        )
        body["object"] = body["object"].removesuffix(".chunk")
        return {**body, "usage": _usage(end), "timings": self._timings(end)}

    def _with_choice(self, part: Json, finish_reason: str | None) -> Json:
        choice = {"index": 0, **part, "logprobs": None, "finish_reason": finish_reason}
        return {**self._envelope, "choices": [choice]}

    def _timings(self, end: Finished) -> Json:
        """llama-server's field, so that its clients can read it, with the two waits that it omits."""
        return {
            "tokenize_ms": round(self._tokenize_ms, 3),
            "queue_ms": round(end.queue_ms, 3),
            "cache_n": end.cached_tokens,
            "prompt_n": end.prompt_tokens - end.cached_tokens,
            "prompt_ms": round(end.prefill_ms, 3),
            "predicted_n": end.output_tokens,
            "predicted_ms": round(end.decode_ms, 3),
        }


def _usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": end.output_tokens,
        "total_tokens": end.prompt_tokens + end.output_tokens,
        "prompt_tokens_details": {"cached_tokens": end.cached_tokens},
    }
