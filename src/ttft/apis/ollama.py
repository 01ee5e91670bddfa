"""Ollama's own API. Requests go to its chat; its `generate` is read too."""

from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in, ms_in
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt, objects_in
from ttft.apis.serving import (
    AnswerBlock,
    AnswerPiece,
    ApiError,
    Ending,
    PieceKind,
    Serving,
    field_of,
    objects_of,
    tool_call,
    unsupported,
    unsupported_content,
)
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


FOLLOWED_VERSION = "0.24.0"  # Clients choose their features by it.
_DEFAULT_OPTIONS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's own.
_SAME_OPTIONS = (
    *_DEFAULT_OPTIONS,
    *("min_p", "seed", "stop", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("mirostat", "typical_p"),
)
_NEVER = "2262-01-01T00:00:00Z"


def asks_to_unload(body: Body) -> bool:
    return body.get("keep_alive") in (0, "0", "0s", "0m")


class OllamaChatServing(Serving):
    api = OLLAMA
    path = "/api/chat"
    content_type = "application/x-ndjson"
    id_prefix = "ollama-"
    own_names = {"max_tokens": "num_predict", "response_format": "format"}
    _prompt_field = "messages"

    def ready_answer(self) -> Body | None:
        """With no prompt, a client asks only that the model be loaded or unloaded. It stays."""
        if self.body.get(self._prompt_field):
            return None
        reason = "unload" if asks_to_unload(self.body) else "load"
        return self._line(done=True) | {"done_reason": reason}

    def neutral(self) -> Body:
        body, options = self.body, field_of(self.body, "options", dict)
        given = {name: options[name] for name in _SAME_OPTIONS if options.get(name) is not None}
        neutral = _DEFAULT_OPTIONS | given | self._prompt()
        limit = options.get("num_predict")
        if isinstance(limit, int | float):
            limit = max(int(limit), -1)
        neutral["max_tokens"] = -1 if limit is None else limit
        if answer_format := body.get("format"):
            schema = None if answer_format == "json" else answer_format
            neutral["response_format"] = {"type": "json_object", "schema": schema}
        if isinstance(think := body.get("think"), bool):
            neutral["chat_template_kwargs"] = {"enable_thinking": think}
        elif think:
            neutral["reasoning_effort"] = think
        return neutral | {name: body.get(name) for name in ("logprobs", "cache_salt", "priority")}

    def _prompt(self) -> Body:
        """Its calls may have no ids, which many templates need. Results come in their order."""
        messages: list[Body] = []
        unanswered: list[object] = []
        for number, message in enumerate(objects_of(self.body, "messages")):
            if message.get("images"):
                raise unsupported_content("image", "messages")
            calls = []
            for index, call in enumerate(objects_of(message, "tool_calls")):
                function = field_of(call, "function", dict)
                call_id = call.get("id") or f"c{number:05}{index:03}"
                calls.append(tool_call(call_id, function.get("name"), function.get("arguments")))
            role = field_of(message, "role", str).lower()
            neutral = {"role": role, "content": message.get("content")}
            if role == "tool":
                answered = unanswered.pop(0) if unanswered else None
                neutral["tool_call_id"] = message.get("tool_call_id") or answered
                neutral["name"] = message.get("tool_name")
            else:
                unanswered = [each["id"] for each in calls]
            messages.append(
                neutral | {"reasoning_content": message.get("thinking"), "tool_calls": calls}
            )
        tools = [{"type": "function", **each} for each in objects_of(self.body, "tools")]
        return {"messages": messages, "tools": tools}

    def whole(self, end: Ending) -> Body:
        text, thought = self.text_of(PieceKind.TEXT), self.text_of(PieceKind.THOUGHT)
        return self._line(text, thought, self.calls, done=True) | _figures(end)

    @staticmethod
    def error_body(error: ApiError) -> Body:
        return {"error": str(error)}

    def keep_alive(self) -> bytes:
        return self.framed(self._line())

    def framed(self, event: Body) -> bytes:
        return msgspec.json.encode(event) + b"\n"

    def _piece_comes(self, piece: AnswerPiece) -> list[Body]:
        if piece.kind is PieceKind.CALL:
            return []
        is_thought = piece.kind is PieceKind.THOUGHT
        return [self._line(thought=piece.text) if is_thought else self._line(piece.text)]

    def _block_ends(self, block: AnswerBlock) -> list[Body]:
        return [self._line(calls=[block])] if block.kind is PieceKind.CALL else []

    def _ends(self, end: Ending) -> list[Body]:
        return [self._line(done=True) | _figures(end)]

    def _line(
        self,
        text: str = "",
        thought: str = "",
        calls: list[AnswerBlock] | None = None,
        done: bool = False,
    ) -> Body:
        said: Body = {"thinking": thought} if thought else {}
        if calls:
            said["tool_calls"] = [
                {"id": each.call_id, "function": {"name": each.name, "arguments": each.arguments}}
                for each in calls
            ]
        envelope = {"model": self.model, "created_at": _date(self.unix_s), "done": done}
        return envelope | self._said(text, said)

    def _said(self, text: str, more: Body) -> Body:
        return {"message": {"role": "assistant", "content": text, **more}}


class OllamaGenerateServing(OllamaChatServing):
    path = "/api/generate"
    _prompt_field = "prompt"

    @property
    def is_chat(self) -> bool:
        return not self.body.get("raw")

    def _prompt(self) -> Body:
        body = self.body
        for name in filter(body.get, ("suffix", "template", "images", "context")):
            raise unsupported(
                name, "For a conversation, use /api/chat." if name == "context" else ""
            )
        question = {"role": "user", "content": field_of(body, "prompt", str)}
        if not self.is_chat:
            return {"prompt": question["content"]}
        system = field_of(body, "system", str)
        return {
            "messages": [{"role": "system", "content": system}, question] if system else [question]
        }

    def _said(self, text: str, more: Body) -> Body:
        return {"response": text, **more}


def _date(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat().replace("+00:00", "Z")


def _figures(end: Ending) -> Body:
    times = end.timings
    spent_ms = (times.tokenize_ms, times.queue_ms, times.prefill_ms, times.decode_ms)
    return {
        "done_reason": "length" if end.reason == "length" else "stop",
        "total_duration": round(sum(filter(None, spent_ms)) * _NS_PER_MS),
        "load_duration": 0,
        "prompt_eval_count": end.prompt_tokens,
        "prompt_eval_cached_count": end.cached_tokens,
        "prompt_eval_duration": round((times.prefill_ms or 0) * _NS_PER_MS),
        "eval_count": end.output_tokens,
        "eval_duration": round((times.decode_ms or 0) * _NS_PER_MS),
    }


class ModelCard(NamedTuple):
    name: str
    family: str
    quantization: str
    parameters: int
    size_bytes: int
    digest: str
    modified_unix_s: float
    context_tokens: int
    template: str
    thinks: bool


def ollama_pages(card: ModelCard) -> dict[str, Body]:
    """What its other routes answer, by their paths."""
    millions = card.parameters / 1e6
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{millions:.0f}M" if millions < 1000 else f"{millions / 1000:.1f}B",
        "quantization_level": card.quantization,
    }
    described = {"modified_at": _date(card.modified_unix_s), "details": details}
    entry = {"name": card.name, "model": card.name, "size": card.size_bytes, "digest": card.digest}
    entry["owned_by"] = "ttft"  # As in OpenAI's list, so that it is not taken for Ollama.
    loaded = {"expires_at": _NEVER, "size_vram": 0, "context_length": card.context_tokens}
    return {
        "/api/version": {"version": FOLLOWED_VERSION, "server": "ttft"},
        "/api/tags": {"models": [entry | described]},
        "/api/ps": {"models": [entry | described | loaded]},
        "/api/show": {
            **described,
            "modelfile": "",
            "parameters": f"num_ctx {card.context_tokens}",
            "template": card.template,
            "capabilities": ["completion", "tools", *(["thinking"] if card.thinks else [])],
            "model_info": {
                "general.architecture": card.family,
                "general.basename": card.name,
                "general.parameter_count": card.parameters,
                f"{card.family}.context_length": card.context_tokens,
            },
        },
    }
