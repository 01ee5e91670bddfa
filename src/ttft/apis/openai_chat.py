"""OpenAI's chat completions, which nearly every server speaks."""

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in, ms_in
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt
from ttft.apis.serving import AnswerPiece, Ending, PieceKind, Serving, field_of
from ttft.record.record import ServerTimings


class OpenAiChat(Api):
    name = "openai-chat"
    path = "/chat/completions"
    is_chat = True
    assistant_roles = ("assistant",)
    result_roles = ("tool", "function")
    media_fields = ("image_url", "input_audio", "file")
    cache_marker = "prompt_cache_breakpoint"
    limit_fields = ("max_completion_tokens", "max_tokens")
    effort_path = ("reasoning_effort",)
    never_resent_fields = ("store", "stream_options", "min_tokens")
    ends_with_done = True

    def would_take(self, body: Body) -> bool:
        return "messages" in body

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        limit_field = "max_tokens" if dialect.takes_max_tokens else "max_completion_tokens"
        return {
            "messages": marked_messages(prompt, dialect, part_type="text"),
            limit_field: prompt.max_tokens,
            **ignore_eos_field(dialect),
            **cache_key_field(prompt, dialect),
        }

    def streaming(self, body: Body, dialect: Dialect) -> Body:
        body = super().streaming(body, dialect)
        if dialect.takes_stream_options:
            body["stream_options"] = {"include_usage": True}
        return body

    def read_event(self, event: Event, reading: Reading) -> None:
        for choice in event.get("choices") or ():
            if delta := choice.get("delta"):
                content = delta.get("content")
                if len(delta) > 1 or not content:
                    _read_other_deltas(delta, reading)
                if isinstance(content, list):
                    _read_content_parts(content, reading)
                elif content:
                    reading.on_text(content)
            elif text := choice.get("text"):
                reading.on_text(text)
            if reason := choice.get("finish_reason"):
                reading.on_stop_reason(reason)
                reading.on_end()
        if usage := event.get("usage"):
            read_usage(usage, "prompt", "completion", reading)
        if timings := event.get("timings"):  # llama.cpp, and ttft serve with more fields
            read_timings(timings, reading)
        elif metrics := event.get("metrics"):  # vLLM, whose TTFT starts at scheduling
            reading.server = ServerTimings(
                queue_ms=ms_in(metrics, "queue_time_ms"),
                prefill_ms=ms_in(metrics, "time_to_first_token_ms"),
                decode_ms=ms_in(metrics, "generation_time_ms"),
            )


OPENAI_CHAT = OpenAiChat()


def marked_messages(prompt: TextPrompt, dialect: Dialect, part_type: str) -> list[Body]:
    """With a breakpoint after the instructions, where one is needed."""
    messages = prompt.messages()
    if prompt.system and prompt.cache_key and dialect.takes_cache_breakpoints:
        part = {"type": part_type, "text": prompt.system}
        messages[0]["content"] = [{**part, "prompt_cache_breakpoint": {"mode": "explicit"}}]
    elif prompt.system and prompt.cache_key and dialect.takes_cache_control:
        part = {"type": part_type, "text": prompt.system}
        messages[0]["content"] = [{**part, "cache_control": {"type": "ephemeral"}}]
    return messages


def cache_key_field(prompt: TextPrompt, dialect: Dialect) -> Body:
    if prompt.cache_key and dialect.takes_cache_key:
        return {"prompt_cache_key": prompt.cache_key}
    return {}


def ignore_eos_field(dialect: Dialect) -> Body:
    return {"ignore_eos": True} if dialect.takes_ignore_eos else {}


def read_usage(usage: Event, input_name: str, output_name: str, reading: Reading) -> None:
    reading.input_tokens = count_in(usage, f"{input_name}_tokens")
    reading.output_tokens = count_in(usage, f"{output_name}_tokens")
    reading.reasoning_tokens = count_in(
        usage.get(f"{output_name}_tokens_details"), "reasoning_tokens"
    )
    cached_tokens = count_in(usage.get(f"{input_name}_tokens_details"), "cached_tokens")
    if cached_tokens is not None:
        reading.cached_tokens = cached_tokens


def read_timings(timings: Event, reading: Reading) -> None:
    reading.server = ServerTimings(
        tokenize_ms=ms_in(timings, "tokenize_ms"),
        queue_ms=ms_in(timings, "queue_ms"),
        prefill_ms=ms_in(timings, "prompt_ms"),
        decode_ms=ms_in(timings, "predicted_ms"),
        transfer_ms=ms_in(timings, "transfer_ms"),
    )
    if reading.cached_tokens is None:
        reading.cached_tokens = count_in(timings, "cache_n")
    # A client that asks for no usage still gets these.
    cached_tokens, computed_tokens = count_in(timings, "cache_n"), count_in(timings, "prompt_n")
    if reading.input_tokens is None and cached_tokens is not None and computed_tokens is not None:
        reading.input_tokens = cached_tokens + computed_tokens


def _read_other_deltas(delta: Event, reading: Reading) -> None:
    details = delta.get("reasoning_details") or ()
    if (
        delta.get("reasoning_content")
        or delta.get("reasoning")
        or any(detail.get("text") or detail.get("summary") for detail in details)
    ):
        reading.on_reasoning()
    calls = [call.get("function") or call.get("custom") for call in delta.get("tool_calls") or ()]
    calls.append(delta.get("function_call"))
    if delta.get("refusal") or any(
        call and (call.get("name") or call.get("arguments") or call.get("input")) for call in calls
    ):
        reading.on_action()


def _read_content_parts(parts: list[Event], reading: Reading) -> None:
    for part in parts:
        if part.get("thinking"):
            reading.on_reasoning()
        elif text := part.get("text"):
            reading.on_text(text)


class ChatServing(Serving):
    api = OPENAI_CHAT
    path = "/v1/chat/completions"
    last_bytes = b"data: [DONE]\n\n"
    id_prefix = "chatcmpl-"
    _object = "chat.completion.chunk"
    _has_begun = False

    def neutral(self) -> Body:
        return self.body

    def whole(self, end: Ending) -> Body:
        answer = self._with_choice(self._whole_part(), end.reason)
        answer["object"] = self._object.removesuffix(".chunk")
        return {**answer, "usage": _usage(end), "timings": _timings(end)}

    def _whole_part(self) -> Body:
        message: Body = {"role": "assistant", "content": self.text_of(PieceKind.TEXT)}
        if thought := self.text_of(PieceKind.THOUGHT):
            message["reasoning_content"] = thought
        if calls := [_call(each.call_id, each.name, each.text) for each in self.calls]:
            message |= {"content": message["content"].strip() or None, "tool_calls": calls}
        return {"message": message}

    def _piece_comes(self, piece: AnswerPiece) -> list[Body]:
        delta: Body = {"content": piece.text}
        if piece.kind is PieceKind.THOUGHT:
            delta = {"reasoning_content": piece.text}
        elif piece.kind is PieceKind.CALL:
            call: Body = {"function": {"arguments": piece.text}}
            if piece.call_id:
                call = _call(piece.call_id, piece.name, piece.text)
            delta = {"tool_calls": [{"index": len(self.calls) - 1, **call}]}
        return [self._chunk(delta)]

    def _ends(self, end: Ending) -> list[Body]:
        chunks = [self._chunk({}, end.reason)]
        if field_of(self.body, "stream_options", dict).get("include_usage"):
            chunks.append({**self._with_choice({}, None), "choices": [], "usage": _usage(end)})
        chunks[-1]["timings"] = _timings(end)
        return chunks

    def _chunk(self, delta: Body, finish_reason: str | None = None) -> Body:
        if not self._has_begun:
            self._has_begun = True
            delta = {"role": "assistant", **(delta or {"content": ""})}
        return self._with_choice({"delta": delta}, finish_reason)

    def _with_choice(self, part: Body, finish_reason: str | None) -> Body:
        return {
            "id": self.id,
            "object": self._object,
            "created": int(self.unix_s),
            "model": self.model,
            "choices": [{"index": 0, **part, "logprobs": None, "finish_reason": finish_reason}],
        }


def _call(call_id: str, name: str, arguments: str) -> Body:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _timings(end: Ending) -> Body:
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


def _usage(end: Ending) -> Body:
    return {
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": end.output_tokens,
        "total_tokens": end.prompt_tokens + end.output_tokens,
        "prompt_tokens_details": {"cached_tokens": end.cached_tokens},
    }
