import json

import pytest

from ttft.apis.openai_chat import ChatServing
from ttft.apis.serving import AnswerPiece, Ending, PieceKind
from ttft.engine.chat.answer import AnswerParser
from ttft.engine.chat.harmony import HarmonyParser
from ttft.engine.chat.requests import Function, nesting
from ttft.record.record import ServerTimings

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = {"functions": [Function("weather", parameters=SCHEMA)]}
CALL = '{"name": "weather", "arguments": {"city": "1", "days": 2}}'
XML = "<function=weather><parameter=city>\n1\n</parameter><parameter=days>2</parameter></function>"
UNKNOWN = '<tool_call>{"name": "rm"}</tool_call>'
ARGUMENTS = '{"city": "1", "days": 2}'
KEYED = "<arg_key>city</arg_key><arg_value>1</arg_value><arg_key>days</arg_key><arg_value>2"
GEMMA = '<|tool_call>call:weather{city:<|"|>1<|"|>,days:2}<tool_call|>'
PYTHON = "weather(city='1', days=2)"
KIMI = f"functions.weather:0<|tool_call_argument_begin|>{ARGUMENTS}"
HARMONY = {"harmony": True}
ANALYSIS = "<|channel|>analysis<|message|>x<|end|><|start|>assistant"


def read(pieces, harmony=False, **options):
    parser, serving = (
        (HarmonyParser if harmony else AnswerParser)(**options),
        ChatServing({}, "", "", 0),
    )
    for piece in [*(p for text in pieces for p in parser.feed(text)), *parser.feed("", True)]:
        serving.take(piece)
    return serving.whole(Ending("stop", 0, 0, 0, ServerTimings()))["choices"][0]["message"]


@pytest.mark.parametrize(
    ("text", "options", "thought", "content", "calls"),
    [
        ("a <think> b < c", {}, None, "a <think> b < c", 0),
        ("\n<think>hm</think>\nYes", {"may_think": True}, "hm", "Yes", 0),
        ("\n <b>Yes", {"may_think": True}, None, "\n <b>Yes", 0),
        (f"\n{CALL}", {"may_think": True, **TOOLS}, None, None, 1),
        ("<think>\nhm </t</think>\n\nYes <", {}, "hm </t", "Yes <", 0),
        ("hm</think>Yes", {"in_thought": True}, "hm", "Yes", 0),
        ("<think>cut short</thi", {}, "cut short</thi", "", 0),
        (f"<tool_call>{CALL}</tool_call>", {}, None, f"<tool_call>{CALL}</tool_call>", 0),
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>", TOOLS, None, "Let me see.", 1),
        (f"<think>x</think><tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", TOOLS, "x", None, 2),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", TOOLS, None, None, 2),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", TOOLS | {"is_single": True}, None, None, 1),
        (CALL.replace("arguments", "parameters"), TOOLS, None, None, 1),
        (f"<tool_call>\n{XML}\n</tool_call>", TOOLS, None, None, 1),
        ('{"name": "Ada"}', TOOLS, None, '{"name": "Ada"}', 0),
        (UNKNOWN, TOOLS, None, UNKNOWN, 0),
        ('<tool_call>{"name": "wea', TOOLS, None, '<tool_call>{"name": "wea', 0),
        (CALL, TOOLS | {"is_json": True}, None, CALL, 0),
        (f"x</think>{CALL[:-1]}", TOOLS | {"must_call": True, "in_thought": True}, "x", None, 1),
        (f"<|channel>thought\nx<channel|>{GEMMA}{GEMMA}", TOOLS, "x", None, 2),
        ("<|channel>thought\nx<channel|>Yes", {}, "x", "Yes", 0),
        (f"<|tool_call_start|>[{PYTHON}, {PYTHON}]<|tool_call_end|>So.", TOOLS, None, "So.", 2),
        (f"[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{ARGUMENTS}" * 2, TOOLS, None, None, 2),
        (f"[THINK]x[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}", TOOLS, "x", None, 1),
        (f"<tool_call>weather\n{KEYED}</arg_value></tool_call>" * 2, TOOLS, None, None, 2),
        (f"<|tool_calls_section_begin|>{KIMI}{KIMI}", TOOLS, None, None, 2),
        (f"{ANALYSIS}<|channel|>final<|message|>a < b", HARMONY, "x", "a < b", 0),
        ("<|channel|>analysis<|message|>cut", HARMONY, "cut", "", 0),
        (' to=functions.weather<|message|>{"ci', TOOLS | HARMONY, None, '{"ci', 0),
        (json.dumps({"name": "weather", "arguments": ARGUMENTS}), TOOLS, None, None, 1),
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.weather json<|message|>{ARGUMENTS}",
            TOOLS | HARMONY,
            "x",
            None,
            1,
        ),
    ],
)
def test_an_answer_reads_the_same_however_it_is_split(text, options, thought, content, calls):
    for pieces in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        message = read(pieces, **options)
        assert (message.get("reasoning_content"), message["content"]) == (thought, content)
        found = [call["function"] for call in message.get("tool_calls", [])]
        decoded = [{**call, "arguments": json.loads(call["arguments"])} for call in found]
        assert decoded == [json.loads(CALL)] * calls


def test_plain_text_is_not_held_back():
    assert AnswerParser(**TOOLS).feed("Hi") == [AnswerPiece(PieceKind.TEXT, "Hi")]


@pytest.mark.parametrize(
    "text",
    [
        '<|tool_call>call:weather{city:<|"|>a:{"b",\n<|"|>,days:[{n:true},null]}<tool_call|>',
        """<|tool_call_start|>[weather(city='a:{"b",\\n', days=[{"n": true}, None])]""",
    ],
)
def test_nested_arguments_keep_their_values(text):
    (call,) = read([text], **TOOLS)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {
        "city": 'a:{"b",\n',
        "days": [{"n": True}, None],
    }


def arguments_of(text, name="weather", **schemas):
    (call,) = read([text], functions=[Function(name, parameters={"properties": schemas})])[
        "tool_calls"
    ]
    return json.loads(call["function"]["arguments"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "string"}, '"1"', '"1"'),
        ({"type": ["string", "null"]}, "1.10", "1.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_bare_value_takes_the_type_of_its_schema(schema, text, value):
    call = f"<function=weather><parameter=a>\n{text}\n</parameter></function>"
    assert arguments_of(call, a=schema) == {"a": value}


def test_a_call_in_python_may_have_any_names_and_line_breaks():
    call = "<|tool_call_start|>[get-time(from='a\nb(c=1)', file-path=-1)]<|tool_call_end|>"
    assert arguments_of(call, "get-time") == {"from": "a\nb(c=1)", "file-path": -1}


def test_an_argument_may_quote_the_closing_mark():
    call = '<tool_call>{"name": "weather", "arguments": {"a": "</tool_call>"}}</tool_call>'
    assert arguments_of(call) == {"a": "</tool_call>"}


def test_a_python_call_is_never_run():
    text = "<|tool_call_start|>[weather(city=print('a'))]<|tool_call_end|>"
    assert read([text], **TOOLS) == {"role": "assistant", "content": text}


def test_nesting_ignores_brackets_in_text():
    assert nesting(json.dumps({"a": [['\\"[[[', "\\", "{{{{"], {}]}).encode()) == 3
