"""Anthropic's Messages."""

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt, objects_in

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
