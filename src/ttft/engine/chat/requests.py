"""The neutral request, which has the fields of OpenAI's chat or plain completions."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ttft.apis.serving import ApiError, unsupported, unsupported_content

MAX_BODY_BYTES = 1 << 23
MAX_NESTING = 64

Json = dict[str, Any]
_Stop = Annotated[str, Meta(max_length=256)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Factor = Annotated[float, Meta(gt=0, le=10)]

# Fields of OpenAI, vLLM and llama-server that would change the answer and are not implemented,
# each with the value, besides null, at which it changes nothing. Any other field is advisory.
_UNSUPPORTED: Json = {
    **dict.fromkeys(("n", "best_of", "n_cmpl", "typical_p", "tfs_z", "length_penalty"), 1),
    **dict.fromkeys(("logprobs", "echo", "use_beam_search", "continue_final_message"), False),
    **dict.fromkeys(("top_logprobs", "n_probs", "min_tokens", "mirostat", "top_a"), 0),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("suffix", "grammar", "chat_template"), ""),
    **{name: [] for name in ("functions", "lora", "stop_token_ids", "bad_words", "documents")},
    **dict.fromkeys(("audio", "web_search_options", "json_schema", "structured_outputs")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids")),
    "function_call": "none",
    "modalities": ["text"],
    "add_generation_prompt": True,
    "include_stop_str_in_output": False,
    "top_n_sigma": -1,
}
_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Json = {}
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # Where llama-server's clients put it.
    strict: bool | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.strict or (self.json_schema and self.json_schema.strict))


class Common(Struct, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[int, Meta(ge=-1)] | None = None  # llama-server's -1 is no limit.
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    n_predict: Annotated[int, Meta(ge=-1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=1 << 30)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    repeat_penalty: _Factor | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    priority: Annotated[int, Meta(ge=-(1 << 31), le=1 << 31)] | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def token_limit(self) -> int | None:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        return next((limit for limit in limits if limit is not None), None)

    @property
    def answer_schema(self) -> Json | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_schema" and wanted.json_schema is None and wanted.schema is None:
            raise ApiError("response_format lacks its json_schema.", "response_format")
        schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        return schema or {"type": "object"}


class Part(Struct):
    type: str
    text: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Struct):
    function: FunctionCall
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        content = self.content or ""
        if isinstance(content, list):
            if other := next((part for part in content if part.text is None), None):
                raise unsupported_content(other.type, "messages")
            content = "\n".join(part.text or "" for part in content)
        calls = [
            {"id": call.id, "type": "function", "function": _decoded(call.function)}
            for call in self.tool_calls or ()
        ]
        message = {"role": self.role.replace("developer", "system"), "content": content}
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_call_id": self.tool_call_id,
            "tool_calls": calls,
        }
        return message | {name: value for name, value in optional.items() if value}


def _decoded(call: FunctionCall) -> Json:
    """The API carries arguments as text; templates expect the object."""
    arguments: object = call.arguments
    if isinstance(arguments, str) and nesting(arguments.encode()) <= MAX_NESTING:
        try:
            arguments = msgspec.json.decode(arguments or "{}")
        except ValueError:
            arguments = call.arguments
    return {"name": call.name, "arguments": arguments}


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
    description: str | None = None
    parameters: Json | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class ChatRequest(Common, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: Annotated[list[Tool], Meta(max_length=512)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.answer_schema is not None

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools or ()]
        if isinstance(self.tool_choice, Tool):
            functions = [each for each in functions if each.name == self.tool_choice.function.name]
        if self.must_call and not functions:
            raise ApiError("tool_choice asks for a function that tools lacks.", "tool_choice")
        return [] if self.tool_choice == "none" else functions

    @property
    def template_variables(self) -> Json:
        variables: Json = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        return variables | (self.chat_template_kwargs or {})


class CompletionRequest(Common, kw_only=True):
    prompt: str | list[str | int]


Parsed = TypeVar("Parsed", bound=Common)


def nesting(body: bytes) -> int:
    """The depth of JSON text, found without parsing it."""
    outside_strings = b"".join(_ESCAPE.sub(b"", body).split(b'"')[::2])
    structure = np.frombuffer(outside_strings, np.uint8) | 0x20  # Turns [ and ] into { and }.
    steps = (structure == ord("{")).astype(np.int8) - (structure == ord("}"))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


def decoded(body: bytes) -> Json:
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and nesting(body) > MAX_NESTING:
        raise ApiError(f"The body is nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=Json)
    except ValueError as error:
        raise ApiError(f"The request can't be read: {error}") from None


def parse(fields: Json, kind: type[Parsed]) -> Parsed:
    for name in sorted(fields.keys() & _UNSUPPORTED.keys()):
        if fields[name] not in (None, _UNSUPPORTED[name]):
            raise unsupported(name)
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except ValueError as error:
        field = re.search(r"`\$\.(\w+)|required field `(\w+)`$", str(error))
        param = field and (field[1] or field[2])
        raise ApiError(f"The request can't be read: {error}", param) from None
