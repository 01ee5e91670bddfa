"""Whether a model's answers will be understood, judged by how its template writes one."""

from collections.abc import Callable

from ttft.apis.serving import PieceKind, function_tool
from ttft.engine.chat.answer import THOUGHT_MARKS, AnswerParser
from ttft.engine.chat.harmony import HarmonyParser, is_harmony
from ttft.engine.chat.requests import Function, Json
from ttft.engine.chat.template import TemplateError

_QUESTION, _THOUGHT, _RESULT, _PLACE = "Which way?", "Look it up.", "Due north.", "Tromso"
_SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "description": "A town."}}}
_TOOL = Function("compass", "Gives a bearing.", _SCHEMA)
_CALL = {"id": "a1b2c3d4e", "type": "function"}
_ANSWER: Json = {
    "role": "assistant",
    "content": "",
    "reasoning_content": _THOUGHT,
    "tool_calls": [{**_CALL, "function": {"name": _TOOL.name, "arguments": {"to": _PLACE}}}],
}
_MESSAGES: list[Json] = [
    {"role": "user", "content": _QUESTION},
    _ANSWER,
    {"role": "tool", "name": _TOOL.name, "tool_call_id": _CALL["id"], "content": _RESULT},
]


def format_warning(source: str, render: Callable[[list[Json], list[Json]], str]) -> str | None:
    tools = [function_tool(_TOOL.name, _TOOL.description, _SCHEMA)]
    try:
        answered = render(_MESSAGES, tools)
    except TemplateError as error:
        return f"Tools may not work with this model. {error}"
    answer = answered[answered.rfind(_QUESTION) :].partition(_RESULT)[0]
    unknown = []
    if is_harmony(source):
        own = answer.rpartition("<|start|>assistant")[2]
        pieces = HarmonyParser([_TOOL]).feed(own.partition("<|call|>")[0], is_last=True)
    else:
        lead, thought, _ = answer.partition(_THOUGHT)
        if thought and not lead.rstrip().endswith(tuple(THOUGHT_MARKS)):
            unknown.append("thinking")
        # Llama 3's bare object counts only at the start of an answer.
        starts = (0, max(answer.find("{"), 0)) if "<|start_header_id|>" in source else (0,)
        parsed = (AnswerParser(functions=[_TOOL]).feed(answer[at:], is_last=True) for at in starts)
        pieces = [piece for each in parsed for piece in each]
    if not any(each.kind is PieceKind.CALL and _PLACE in each.text for each in pieces):
        unknown.append("tool calls")
    if not unknown:
        return None
    return (
        f"ttft does not know this model's format for {' and '.join(unknown)}, which will come "
        "back as plain content."
    )
