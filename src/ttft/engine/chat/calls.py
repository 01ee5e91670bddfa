"""The ways in which models write a call of a tool."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import msgspec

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
_PYTHON_WORD = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.:-])(?P<name>[A-Za-z_][\w.:-]*)(?=\s*[=(])""",
    re.DOTALL,
)
_WORDS = {"true": True, "false": False, "null": None}
_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
_UNREADABLE = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError)

Functions = Mapping[str, Function]


class WrittenCall(NamedTuple):
    name: str
    arguments: object


def read_calls(text: str, functions: Functions) -> list[WrittenCall]:
    """Those that are whole, and of a function that there is. The text begins with a call's mark."""
    for reader in _READERS:
        calls = []
        try:
            with warnings.catch_warnings(action="ignore"):  # Of odd escapes in Python's strings.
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
            arguments = call.get("arguments") or call.get("parameters") or {}
            yield WrittenCall(
                name, json.loads(arguments) if isinstance(arguments, str) else arguments
            )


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
    """Parsed, and never run. Names need not be Python's, and a string may span lines."""
    for inside in _PYTHON_CALLS.findall(text):
        names: list[str] = []
        source = _PYTHON_WORD.sub(partial(_as_python, names), inside.strip())
        listed = ast.parse(source, mode="eval").body
        for call in listed.elts if isinstance(listed, ast.List) else [listed]:
            if isinstance(call, ast.Call):
                arguments = {names[int(str(k.arg)[1:])]: _literal(k.value) for k in call.keywords}
                yield WrittenCall(names[int(ast.unparse(call.func)[1:])], arguments)


def _as_python(names: list[str], word: re.Match[str]) -> str:
    if word["name"] is None:
        return word[0].replace("\n", "\\n").replace("\r", "\\r")
    names.append(word["name"])
    return f"_{len(names) - 1}"


def _literal(node: ast.expr) -> object:
    match node:
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
        case ast.List() | ast.Tuple():
            return list(map(_literal, node.elts))
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {str(_literal(key)): _literal(value) for key, value in pairs if key}
    return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))


def _typed(pairs: list[tuple[str, str]], function: Function | None) -> Json:
    """Values are bare text there, so only the schema tells "1" from 1."""
    properties = (function.parameters or {}).get("properties") if function else None
    schemas = properties if isinstance(properties, dict) else {}
    return {name: _value(text, _types_of(schemas.get(name))) for name, text in pairs}


def _value(text: str, types: set[str]) -> object:
    """Templates write it as JSON, or as Python prints it."""
    try:
        value = msgspec.json.decode(text)
    except _UNREADABLE:
        try:
            value = _literal(ast.parse(text.strip(), mode="eval").body)
        except _UNREADABLE:
            return text
    if "string" in types:
        return value if not isinstance(value, str) and types & _TYPES[type(value)] else text
    return value


def _types_of(schema: object) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type")
    types = {
        each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
    }
    if any(isinstance(each, str) for each in _listed(schema.get("enum"))):
        types.add("string")
    choices = (*_listed(schema.get("anyOf")), *_listed(schema.get("oneOf")))
    return types.union(*map(_types_of, choices))


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []


# Objects come first, as their strings may quote any other format.
_READERS: tuple[Callable[[str, Functions], Iterator[WrittenCall]], ...] = (
    _objects,
    _gemma,
    _python,
    _keys_and_values,
    _names_and_objects,
    _tags,
)
