"""OpenAI's Responses."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, read_error
from ttft.apis.openai_chat import cache_key_field, marked_messages, read_usage
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt
from ttft.apis.serving import (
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

_MIN_OUTPUT_TOKENS = 16  # It refuses fewer.


class OpenAiResponses(Api):
    name = "openai-responses"
    path = "/responses"
    prompt_field = "input"
    is_chat = True
    takes_bare_text = True
    instruction_fields = ("instructions",)
    assistant_roles = ("assistant", "function_call", "reasoning")
    result_roles = ("function_call_output",)
    media_fields = ("image_url", "file_data")
    cache_marker = "prompt_cache_breakpoint"
    limit_fields = ("max_output_tokens",)
    effort_path = ("reasoning", "effort")
    never_resent_fields = ("conversation", "store", "background")
    is_stored_by_default = True

    def is_own_body(self, body: Body) -> bool:
        return self.prompt_field in body

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        return {
            "input": marked_messages(prompt, dialect, part_type="input_text"),
            "max_output_tokens": max(prompt.max_tokens, _MIN_OUTPUT_TOKENS),
            **cache_key_field(prompt, dialect),
        }

    def text_part(self, text: str) -> Body:
        return {"type": "input_text", "text": text}

    def user_message(self, text: str) -> Body:
        return {"type": "message", "role": "user", "content": [self.text_part(text)]}

    def assistant_message(self, text: str) -> Body:
        part = {"type": "output_text", "text": text}
        return {"type": "message", "role": "assistant", "content": [part]}

    def as_last_event(self, answer: Event) -> Event:
        return {"type": "response.completed", "response": answer}

    def read_event(self, event: Event, reading: Reading) -> None:
        kind, delta = event.get("type", "").removeprefix("response."), event.get("delta")
        match kind:
            case "output_text.delta" if delta:
                reading.on_text(delta)
            case "reasoning_text.delta" | "reasoning_summary_text.delta" if delta:
                reading.on_reasoning()
            case "function_call_arguments.delta" | "custom_tool_call_input.delta" | "refusal.delta":
                if delta:
                    reading.on_action()
            case "output_item.added":
                item = event.get("item") or {}
                if item.get("type") in ("function_call", "custom_tool_call") and item.get("name"):
                    reading.on_action()
            case "completed" | "incomplete" | "failed":
                response = event.get("response") or {}
                if usage := response.get("usage"):
                    read_usage(usage, "input", "output", reading)
                reading.on_stop_reason(response.get("status"))
                reading.on_stop_reason((response.get("incomplete_details") or {}).get("reason"))
                if kind == "failed" or response.get("error"):
                    read_error(response.get("error") or "the response failed", reading)
                reading.on_end()
            case "error":
                read_error(event, reading)


OPENAI_RESPONSES = OpenAiResponses()


_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background", "prompt")
_NOTHING_IS_KEPT = "This server keeps no responses: send the whole conversation in `input`."
_SAME_FIELDS = (
    "temperature",
    "top_p",
    "parallel_tool_calls",
    "top_logprobs",
    "cache_salt",
    "priority",
)
_ECHOED_FIELDS = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text")
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call")
_INSTRUCTING_ROLES = ("system", "developer")
# A custom tool takes bare text. Models know only functions, so it is shown as one.
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_TEXT_EVENTS = {PieceKind.THOUGHT: "reasoning_text", PieceKind.TEXT: "output_text"}


class ResponsesServing(Serving):
    api = OPENAI_RESPONSES
    path = "/v1/responses"
    count_path = "/v1/responses/input_tokens"
    id_prefix = "resp_"
    own_names = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
    _is_cut = False

    def neutral(self) -> Body:
        body = self.body
        for name in filter(body.get, _STATEFUL_FIELDS):
            raise unsupported(name, _NOTHING_IS_KEPT)
        neutral = {name: body.get(name) for name in _SAME_FIELDS}
        if answer_format := field_of(field_of(body, "text", dict), "format", dict):
            neutral["response_format"] = answer_format
        choice = body.get("tool_choice")
        if self._allowed_names is not None:
            choice = field_of(body, "tool_choice", dict).get("mode")
        elif isinstance(choice, dict):
            if choice.get("type") not in ("function", "custom"):
                raise unsupported("tool_choice", "Name one function, or say auto or required.")
            choice = function_tool(_full_name(choice), None, None)
        return neutral | {
            "messages": _messages_of(body),
            "max_tokens": body.get("max_output_tokens"),
            "reasoning_effort": field_of(body, "reasoning", dict).get("effort"),
            "tool_choice": choice,
            "tools": [
                function_tool(name, tool.get("description"), _parameters(tool))
                for name, tool in self._tools.items()
            ],
        }

    @cached_property
    def _tools(self) -> dict[str, Body]:
        """By the names that the model is given. Those that OpenAI's servers run are left out."""
        tools: list[Body] = []
        for tool in objects_of(self.body, "tools"):
            members = objects_of(tool, "tools") if tool.get("type") == "namespace" else []
            tools += [each | {"namespace": tool.get("name")} for each in members] or [tool]
        own = {_full_name(t): t for t in tools if t.get("type") in ("function", "custom")}
        allowed = own if self._allowed_names is None else self._allowed_names
        return {name: tool for name, tool in own.items() if name in allowed}

    @cached_property
    def _allowed_names(self) -> set[str] | None:
        choice = self.body.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            return set(map(_full_name, objects_of(choice, "tools")))
        return None

    @cached_property
    def _numbers(self) -> Iterator[int]:
        return count()

    def opening(self, prompt_tokens: int) -> list[Body]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def closing(self, end: Ending) -> list[Body]:
        self._is_cut = end.reason == "length"
        return super().closing(end)

    def whole(self, end: Ending) -> Body:
        self._is_cut = is_cut = end.reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": end.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": end.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": end.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._thought_tokens},
                "total_tokens": end.prompt_tokens + end.output_tokens,
            },
        }

    @property
    def _thought_tokens(self) -> int:
        """About one came in each piece."""
        return sum(len(each.texts) for each in self.blocks if each.kind is PieceKind.THOUGHT)

    @staticmethod
    def count_body(tokens: int) -> Body:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def failure(self, error: ApiError) -> list[Body]:
        failed = {"error": {"code": "server_error", "message": str(error)}}
        return [self._event("failed", response=self._response("failed") | failed)]

    def keep_alive(self) -> bytes:
        """Codex's timer is reset by an event, but not by a comment."""
        return self.framed(self._event("in_progress", response=self._response("in_progress")))

    def _event(self, name: str, /, **fields: object) -> Body:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Body:
        return {name: self.body.get(name) for name in _ECHOED_FIELDS} | {
            "id": self.id,
            "object": "response",
            "created_at": int(self.unix_s),
            "model": self.model,
            "status": status,
            "output": [self._item(index) for index in range(len(self.blocks))],
            "parallel_tool_calls": self.body.get("parallel_tool_calls") is not False,
            "tool_choice": self.body.get("tool_choice") or "auto",
            "tools": self.body.get("tools") or [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _item(self, index: int, is_done: bool = True) -> Body:
        block = self.blocks[index]
        item = {"id": f"{self.id}_{index}", "status": "completed" if is_done else "in_progress"}
        if self._is_cut and block is self.blocks[-1]:
            item["status"] = "incomplete"
        parts = [_part(block)] if is_done else []
        if block.kind is PieceKind.THOUGHT:
            return item | {"type": "reasoning", "summary": [], "content": parts}
        if block.kind is PieceKind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": parts}
        tool = self._tools[block.name]
        item |= {"call_id": block.call_id} | {
            n: tool[n] for n in ("name", "namespace") if n in tool
        }
        if self._is_custom(block):
            return item | {
                "type": "custom_tool_call",
                "input": str(block.arguments.get("input", "")),
            }
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: AnswerBlock) -> bool:
        return block.kind is PieceKind.CALL and self._tools[block.name]["type"] == "custom"

    def _item_event(self, name: str, /, **fields: object) -> Body:
        index = len(self.blocks) - 1
        return self._event(name, output_index=index, item_id=f"{self.id}_{index}", **fields)

    def _block_begins(self, block: AnswerBlock) -> list[Body]:
        events = [
            self._item_event("output_item.added", item=self._item(len(self.blocks) - 1, False))
        ]
        if block.kind is not PieceKind.CALL:
            events.append(
                self._item_event("content_part.added", content_index=0, part=_part(block))
            )
        return events

    def _piece_comes(self, piece: AnswerPiece) -> list[Body]:
        if name := _TEXT_EVENTS.get(piece.kind):
            return [
                self._item_event(f"{name}.delta", content_index=0, delta=piece.text, logprobs=[])
            ]
        if self._is_custom(self.blocks[-1]):
            return []
        return [self._item_event("function_call_arguments.delta", delta=piece.text)]

    def _block_ends(self, block: AnswerBlock) -> list[Body]:
        item = self._item(len(self.blocks) - 1)
        if name := _TEXT_EVENTS.get(block.kind):
            events = [
                self._item_event(f"{name}.done", content_index=0, text=block.text, logprobs=[]),
                self._item_event("content_part.done", content_index=0, part=_part(block)),
            ]
        elif self._is_custom(block):
            events = [
                self._item_event("custom_tool_call_input.delta", delta=item["input"]),
                self._item_event("custom_tool_call_input.done", input=item["input"]),
            ]
        else:
            done = {"arguments": block.text, "name": item["name"]}
            events = [self._item_event("function_call_arguments.done", **done)]
        return [*events, self._item_event("output_item.done", item=item)]

    def _ends(self, end: Ending) -> list[Body]:
        response = self.whole(end)
        return [self._event(response["status"], response=response)]


def _full_name(named: Body) -> str:
    return "__".join(filter(None, (field_of(named, each, str) for each in ("namespace", "name"))))


def _parameters(tool: Body) -> object:
    return _TEXT_INPUT if tool["type"] == "custom" else tool.get("parameters")


def _part(block: AnswerBlock) -> Body:
    if block.kind is PieceKind.THOUGHT:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _text_of(holder: Body, name: str) -> str:
    if isinstance(text := holder.get(name), str):
        return text
    parts = objects_of(holder, name)
    if other := next((part for part in parts if not part.keys() & {"text", "refusal"}), None):
        raise unsupported_content(other.get("type"), "input")
    return "\n".join(
        field_of(part, "text", str) or field_of(part, "refusal", str) for part in parts
    )


def _messages_of(body: Body) -> list[Body]:
    """An answer's items make one message. So do the first instructions, as templates expect."""
    is_bare = isinstance(body.get("input"), str)
    items = [{"role": "user", "content": body["input"]}] if is_bare else objects_of(body, "input")
    instructions = [field_of(body, "instructions", str)]
    messages: list[Body] = []

    def answer() -> Body:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item.get("type", "message"), item.get("role"):
            case "message", "assistant":
                answer()["content"] += _text_of(item, "content")
            case "message", role if role in _INSTRUCTING_ROLES and not messages:
                instructions.append(_text_of(item, "content"))
            case "message", role:
                messages.append({"role": role, "content": _text_of(item, "content")})
            case "reasoning", _:
                answer()["reasoning_content"] = _text_of(item, "content") or _text_of(
                    item, "summary"
                )
            case "function_call" | "custom_tool_call", _:
                arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
                call = tool_call(item.get("call_id"), _full_name(item), arguments)
                answer()["tool_calls"].append(call)
            case "function_call_output" | "custom_tool_call_output", _:
                result = _text_of(item, "output")
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
                )
            case kind, _ if kind in _HOSTED_ITEMS:
                pass  # What they found is in the message that follows.
            case "item_reference", _:
                raise ApiError(f"An item_reference can't be looked up. {_NOTHING_IS_KEPT}", "input")
            case kind, _:
                raise unsupported_content(kind, "input")
    system = "\n\n".join(filter(None, instructions))
    return [{"role": "system", "content": system}, *messages] if system else messages
