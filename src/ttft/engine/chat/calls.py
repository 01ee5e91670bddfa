"""The ways in which models write a call of a tool."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ttft.engine.chat.requests import Function, Json

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_DSML = "｜DSML｜"  # noqa: RUF001
_DEEPSEEK = "<｜tool▁{}｜>"  # noqa: RUF001
_GEMMA_QUOTE = '<|"|>'
# What opens some calls, and what closes them if the answer may go on afterwards.
CALL_MARKS: dict[str, str | None] = {
    CALL_OPEN: CALL_CLOSE,  # Hermes, Qwen, GLM
    "[TOOL_CALLS]": None,  # Mistral
    "<|python_tag|>": None,  # Llama 3
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM
    "<|tool_call>": "<tool_call|>",  # Gemma
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi
    _DEEPSEEK.format("calls▁begin"): _DEEPSEEK.format("calls▁end"),
    "<|START_ACTION|>": "<|END_ACTION|>",  # Command R
    "<|function_call|>": None,  # GigaChat
    "<function=": None,  # Functionary, and Qwen3-Coder when it forgets the opening
    "<function name=": None,  # MiniCPM
    **{
        f"<{tag}>": f"</{tag}>"
        for tag in (
            *("tool_calls", "TOOLCALL", "seed:tool_call", "minimax:tool_call"),
            *(f"{_DSML}function_calls", f"{_DSML}tool_calls"),
        )
    },
}
# Llama 3 may also answer with the bare object.
BARE_CALLS = ('{"name"', '{"type": "function"')
INNER_MARKS = (
    *("[ARGS]", "[CALL_ID]", _GEMMA_QUOTE, _DSML, _DEEPSEEK.format("sep")),
    *("<|tool_call_argument_begin|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)

_NAME = r"([\w.:-]+)"
# Each is followed by the arguments in JSON.
_NAME_BEFORE_JSON = re.compile(
    rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]"
    r"|functions\.([\w.:-]+):\d+\s*<\|tool_call_argument_begin\|>"
    rf"|{_DEEPSEEK.format('sep')}{_NAME}\s*```json"
    rf"|(?<![\w.:-]){_NAME}{_DEEPSEEK.format('sep')}(?=\s*{{)"
    rf"|<function={_NAME}>(?=\s*{{)"
)
_TAG = rf"(?:{_DSML})?(?:function|invoke)"
_TAGGED_CALL = re.compile(rf'<{_TAG}(?:=| name="){_NAME}"?>(.*?)</{_TAG}>', re.DOTALL)
_TAGGED_ARGUMENT = re.compile(
    rf'<((?:{_DSML})?param(?:eter)?)(?:=| name=")([^">]+)[^>]*>\n?(.*?)\n?</\1>', re.DOTALL
)
_KEYED_CALL = re.compile(rf"{CALL_OPEN}\s*{_NAME}\s*((?:<arg_key>.*?)?){CALL_CLOSE}", re.DOTALL)
_KEYED_ARGUMENT = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_GEMMA_CALL = re.compile(rf"<\|tool_call>call:{_NAME}({{.*?}})<tool_call\|>", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+)\s*:")
_PYTHON_CALLS = re.compile(r"<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|\Z)", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

Functions = Mapping[str, Function]


class WrittenCall(NamedTuple):
    name: str
    arguments: object


def read_calls(text: str, functions: Functions) -> list[WrittenCall]:
    """Those that are whole, and of a function that there is. The text begins with a call's mark."""
    for reader in _READERS:
        calls = []
        try:
            for call in reader(text, functions):
                calls.append(call)
        except _UNREADABLE:
            pass  # The rest is cut short, or of another format.
        if calls:
            return [call for call in calls if call.name in functions]
    return []


def _objects(text: str, functions: Functions) -> Iterator[WrittenCall]:
    mark = next((each for each in CALL_MARKS if text.startswith(each)), "")
    if not text.removeprefix(mark).lstrip("[ \n\t").startswith("{"):
        return
    end = 0
    while (start := text.find("{", end)) >= 0:
        call, end = json.JSONDecoder().raw_decode(text, start)
        if isinstance(name := call.get("name") or call.get("tool_name"), str):
            yield WrittenCall(name, call.get("arguments") or call.get("parameters") or {})


def _names_and_objects(text: str, functions: Functions) -> Iterator[WrittenCall]:
    end = 0
    while named := _NAME_BEFORE_JSON.search(text, end):
        arguments, end = json.JSONDecoder().raw_decode(text, text.index("{", named.end()))
        yield WrittenCall(next(filter(None, named.groups())), arguments)


def _tags(text: str, functions: Functions) -> Iterator[WrittenCall]:
    for name, inside in _TAGGED_CALL.findall(text):
        pairs = [(key, value) for _, key, value in _TAGGED_ARGUMENT.findall(inside)]
        yield WrittenCall(name, _typed(pairs, functions.get(name)))


def _keys_and_values(text: str, functions: Functions) -> Iterator[WrittenCall]:
    for name, inside in _KEYED_CALL.findall(text):
        yield WrittenCall(name, _typed(_KEYED_ARGUMENT.findall(inside), functions.get(name)))


def _gemma(text: str, functions: Functions) -> Iterator[WrittenCall]:
    """It is JSON, but with bare keys, and strings that are not escaped."""
    for name, inside in _GEMMA_CALL.findall(text):
        parts = inside.split(_GEMMA_QUOTE)
        parts[::2] = [_BARE_KEY.sub(r'"\1":', each) for each in parts[::2]]
        parts[1::2] = map(json.dumps, parts[1::2])
        yield WrittenCall(name, json.loads("".join(parts)))


def _python(text: str, functions: Functions) -> Iterator[WrittenCall]:
    """Parsed, and never run."""
    for inside in _PYTHON_CALLS.findall(text):
        listed = ast.parse(inside.strip(), mode="eval").body
        for call in listed.elts if isinstance(listed, ast.List) else [listed]:
            if isinstance(call, ast.Call):
                arguments = {each.arg: _literal(each.value) for each in call.keywords}
                yield WrittenCall(ast.unparse(call.func).replace(" ", ""), arguments)


def _literal(node: ast.expr) -> object:
    match node:
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List() | ast.Tuple():
            return list(map(_literal, node.elts))
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {str(_literal(key)): _literal(value) for key, value in pairs if key}
    return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))


def _typed(pairs: list[tuple[str, str]], function: Function | None) -> Json:
    """Values are bare text there, so only the schema tells "1" from 1."""
    properties = (function.parameters or {}).get("properties") if function else None
    arguments = {}
    for name, value in pairs:
        schema = properties.get(name) if isinstance(properties, dict) else None
        is_text = isinstance(schema, dict) and schema.get("type") == "string"
        try:
            arguments[name] = value if is_text else json.loads(value)
        except (ValueError, RecursionError):
            arguments[name] = value
    return arguments


# Objects come first, as their strings may quote any other format.
_READERS: tuple[Callable[[str, Functions], Iterator[WrittenCall]], ...] = (
    _objects,
    _gemma,
    _python,
    _keys_and_values,
    _names_and_objects,
    _tags,
)
