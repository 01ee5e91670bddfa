"""Anthropic's Messages."""

from collections.abc import Iterator

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt, objects_in
from ttft.apis.serving import (
    TOO_LONG,
    AnswerBlock,
    AnswerPiece,
    ApiError,
    Ending,
    PieceKind,
    Serving,
    field_of,
    function_tool,
    objects_of,
    tool_call,
    unsupported,
    unsupported_content,
)

_OWN_FIELDS = {"system", "stop_sequences", "output_config", "mcp_servers"}
_OWN_PARTS = ("image", "document", "tool_use", "tool_result")


class AnthropicMessages(Api):
    name = "anthropic"
    path = "/messages"
    headers = (("anthropic-version", "2023-06-01"),)
    key_header = "x-api-key"
    is_chat = True
    instruction_fields = ("system",)
    assistant_roles = ("assistant",)
    media_fields = ("source",)
    cache_marker = "cache_control"

    def generates_at(self, path: str) -> bool:
        return path.endswith("/v1/messages")  # Many other services have messages.

    def is_own_listing(self, entry: Body) -> bool:
        return entry.get("type") == "model" and "display_name" in entry

    def is_own_body(self, body: Body) -> bool:
        messages = objects_in(body, "messages")
        parts = [part for message in messages for part in objects_in(message, "content")]
        return "messages" in body and (
            bool(body.keys() & _OWN_FIELDS)
            or any("input_schema" in tool for tool in objects_in(body, "tools"))
            or any(part.get("type") in _OWN_PARTS for part in parts)
        )

    def would_take(self, body: Body) -> bool:
        has_system = any(each.get("role") == "system" for each in objects_in(body, "messages"))
        return "messages" in body and not has_system and "response_format" not in body

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        body: Body = {"messages": prompt.turns(), "max_tokens": prompt.max_tokens}
        if prompt.system:
            body["system"] = [{"type": "text", "text": prompt.system}]
            if prompt.cache_key:
                body["system"][0]["cache_control"] = {"type": "ephemeral"}
        return body

    def as_last_event(self, answer: Event) -> Event:
        return {"type": "message_delta", "delta": answer, "usage": answer.get("usage")}

    def read_event(self, event: Event, reading: Reading) -> None:
        match event.get("type"):
            case "content_block_delta" | "content_block_start":
                part = event.get("delta") or event.get("content_block") or {}
                if text := part.get("text"):
                    reading.on_text(text)
                elif part.get("thinking"):
                    reading.on_reasoning()
                elif part.get("partial_json") or part.get("name"):
                    reading.on_action()
            case "message_start":
                _read_input((event.get("message") or {}).get("usage"), reading)
            case "message_delta":
                usage = event.get("usage") or {}
                _read_input(usage, reading)
                reading.output_tokens = count_in(usage, "output_tokens")
                reading.reasoning_tokens = count_in(
                    usage.get("output_tokens_details"), "thinking_tokens"
                )
                reason = (event.get("delta") or {}).get("stop_reason")
                reading.on_stop_reason(reason)
                if reason == "refusal":
                    reading.on_bare_refusal()
            case "message_stop":
                reading.on_end()


ANTHROPIC = AnthropicMessages()


def _read_input(usage: Event | None, reading: Reading) -> None:
    """Its `input_tokens` leaves out what the cache read and wrote."""
    read_tokens = count_in(usage, "cache_read_input_tokens")
    if read_tokens is not None:
        reading.cached_tokens = read_tokens
    if (plain_tokens := count_in(usage, "input_tokens")) is not None:
        written_tokens = count_in(usage, "cache_creation_input_tokens")
        total = plain_tokens + (reading.cached_tokens or 0) + (written_tokens or 0)
        reading.input_tokens = max(total, reading.input_tokens or 0)


_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    PieceKind.THOUGHT: ("thinking_delta", "thinking"),
    PieceKind.TEXT: ("text_delta", "text"),
    PieceKind.CALL: ("input_json_delta", "partial_json"),
}
_TEXT_SOURCES = ("text", "content")  # Of a document. Others are PDFs, files and URLs.
_SAME_FIELDS = ("max_tokens", "temperature", "top_p", "top_k", "cache_salt", "priority")


class MessagesServing(Serving):
    api = ANTHROPIC
    path = "/v1/messages"
    count_path = "/v1/messages/count_tokens"
    id_prefix = "msg_"
    own_names = {"stop": "stop_sequences", "response_format": "output_config"}

    def neutral(self) -> Body:
        body, config = self.body, field_of(self.body, "output_config", dict)
        for name in ("container", "mcp_servers"):
            if body.get(name):
                raise unsupported(name)
        messages = [each for turn in objects_of(body, "messages") for each in _messages_of(turn)]
        is_generating = "max_tokens" in body  # A request to count has none.
        if is_generating and messages and messages[-1]["role"] == "assistant":
            raise ApiError("An answer can't be begun for the model: end with the user.", "messages")
        if system := _text_of(body, "system"):
            messages.insert(0, {"role": "system", "content": system})
        neutral = {name: body.get(name) for name in _SAME_FIELDS} | self._tools()
        if answer_format := config.get("format") or body.get("output_format"):
            neutral["response_format"] = answer_format
        if thinking := field_of(body, "thinking", dict):
            neutral["chat_template_kwargs"] = {
                "enable_thinking": thinking.get("type") != "disabled"
            }
        return neutral | {"messages": messages, "stop": body.get("stop_sequences")}

    def _tools(self) -> Body:
        """Those with no schema are run by Anthropic's servers, and so are left out."""
        choice = field_of(self.body, "tool_choice", dict)
        named = function_tool(choice.get("name"), None, None)
        kind = field_of(choice, "type", str) or None
        return {
            "tools": [
                function_tool(each.get("name"), each.get("description"), each["input_schema"])
                for each in objects_of(self.body, "tools")
                if "input_schema" in each
            ],
            "tool_choice": {"any": "required", "tool": named}.get(kind or "", kind),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        }

    def opening(self, prompt_tokens: int) -> list[Body]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message = self._message() | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def whole(self, end: Ending) -> Body:
        return self._message() | _stop(end) | {"usage": _usage(end)}

    @staticmethod
    def error_body(error: ApiError) -> Body:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        # Clients that shorten a conversation do so at these words.
        message = f"prompt is too long: {error}" if error.code == TOO_LONG else str(error)
        return {"type": "error", "error": {"type": kind, "message": message}}

    @staticmethod
    def listing_fields(model: str) -> Body:
        return {"type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z"}

    def keep_alive(self) -> bytes:
        return self.framed({"type": "ping"})

    def _message(self) -> Body:
        envelope = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return envelope | {"content": list(map(_content, self.blocks))}

    def _block_event(self, name: str, **fields: object) -> list[Body]:
        return [{"type": f"content_block_{name}", "index": len(self.blocks) - 1, **fields}]

    def _block_begins(self, block: AnswerBlock) -> list[Body]:
        return self._block_event("start", content_block=_content(block))

    def _piece_comes(self, piece: AnswerPiece) -> list[Body]:
        kind, name = _DELTAS[piece.kind]
        return self._block_event("delta", delta={"type": kind, name: piece.text})

    def _block_ends(self, block: AnswerBlock) -> list[Body]:
        return self._block_event("stop")

    def _ends(self, end: Ending) -> list[Body]:
        last = {"type": "message_delta", "delta": _stop(end), "usage": _usage(end)}
        return [last, {"type": "message_stop"}]


def _text_of(holder: Body, name: str) -> str:
    if isinstance(text := holder.get(name), str):
        return text
    return "\n".join(map(_block_text, objects_of(holder, name)))


def _block_text(block: Body) -> str:
    match block.get("type"):
        case "text":
            return field_of(block, "text", str)
        case "tool_reference":
            return f"The tool {field_of(block, 'tool_name', str)} is available."
        case "search_result":
            return _titled(block, _text_of(block, "content"))
        case "document" if (source := field_of(block, "source", dict)).get("type") in _TEXT_SOURCES:
            return _titled(block, field_of(source, "data", str) or _text_of(source, "content"))
    raise unsupported_content(block.get("type"), "messages")


def _titled(block: Body, text: str) -> str:
    about = (field_of(block, name, str) for name in ("title", "context"))
    return "\n".join(filter(None, (*about, text)))


def _messages_of(turn: Body) -> Iterator[Body]:
    """Each result of a tool is a message of its own."""
    if isinstance(turn.get("content"), str):
        yield {"role": turn.get("role"), "content": turn["content"]}
        return
    texts, thoughts, calls, has_results = [], [], [], False
    for block in objects_of(turn, "content"):
        match block.get("type"):
            case "tool_result":
                has_results, result = True, _text_of(block, "content")
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case "tool_use":
                calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
            case "thinking" | "redacted_thinking":
                thoughts.append(field_of(block, "thinking", str))
            case _:
                texts.append(_block_text(block))
    if texts or not has_results:
        message = {"role": turn.get("role"), "content": "\n".join(texts), "tool_calls": calls}
        yield message | {"reasoning_content": "".join(thoughts)}


def _content(block: AnswerBlock) -> Body:
    if block.kind is PieceKind.CALL:
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": block.arguments,
        }
    if block.kind is PieceKind.THOUGHT:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _stop(end: Ending) -> Body:
    stop_text = end.stop_text if end.reason == "stop" else None
    reason = "stop_sequence" if stop_text else _STOP_REASONS[end.reason]
    return {"stop_reason": reason, "stop_sequence": stop_text}


def _usage(end: Ending) -> Body:
    return {
        "input_tokens": end.prompt_tokens - end.cached_tokens,
        "cache_read_input_tokens": end.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": end.output_tokens,
    }
