"""Ollama's own API. Requests go to its chat; its `generate` is read too."""

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in, ms_in
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt, objects_in
from ttft.record.record import ServerTimings

_NS_PER_MS = 1e6
_OWN_FIELDS = {"options", "format", "think", "keep_alive"}


class OllamaApi(Api):
    name = "ollama"
    path = "/api/chat"
    path_pattern = "/api/(?:chat|generate)"
    models_path = "/api/tags"
    version = None
    is_chat = True
    instruction_fields = ("system",)
    assistant_roles = ("assistant",)
    result_roles = ("tool",)
    limit_fields = ("num_predict",)
    limit_holder = "options"
    is_json_lines = True

    def asks_for_stream(self, path: str, stream_field: object) -> bool:
        return stream_field is None or bool(stream_field)

    def is_own_body(self, body: Body) -> bool:
        has_images = any("images" in message for message in objects_in(body, "messages"))
        return has_images or bool(body.keys() & _OWN_FIELDS)

    def would_take(self, body: Body) -> bool:
        has_parts = any(objects_in(each, "content") for each in objects_in(body, "messages"))
        is_plain = body.keys() <= {"model", "messages", "stream"} and not has_parts
        return "messages" in body and is_plain

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        # No other option: Ollama reloads the model when `num_ctx` and the like change.
        return {"messages": prompt.messages(), "options": {"num_predict": prompt.max_tokens}}

    def read_event(self, event: Event, reading: Reading) -> None:
        message = event.get("message") or {"content": event.get("response")}  # Or /api/generate's.
        if message.get("thinking") or event.get("thinking"):
            reading.on_reasoning()
        if text := message.get("content"):
            reading.on_text(text)
        if message.get("tool_calls"):
            reading.on_action()
        if event.get("done"):
            reading.input_tokens = count_in(event, "prompt_eval_count")
            reading.cached_tokens = count_in(event, "prompt_eval_cached_count")
            reading.output_tokens = count_in(event, "eval_count")
            reading.server = ServerTimings(
                load_ms=ms_in(event, "load_duration", _NS_PER_MS),
                prefill_ms=ms_in(event, "prompt_eval_duration", _NS_PER_MS),
                decode_ms=ms_in(event, "eval_duration", _NS_PER_MS),
                total_ms=ms_in(event, "total_duration", _NS_PER_MS),
            )
            reading.on_stop_reason(event.get("done_reason"))
            reading.on_end()


OLLAMA = OllamaApi()
