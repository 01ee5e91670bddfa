import json

import pytest

from ttft.engine.chat.answer import AnswerParser, joined
from ttft.engine.chat.requests import Function, nesting

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = {"functions": [Function("weather", parameters=SCHEMA)]}
CALL = '{"name": "weather", "arguments": {"city": "1", "days": 2}}'
XML = "<function=weather><parameter=city>\n1\n</parameter><parameter=days>2</parameter></function>"
UNKNOWN = '<tool_call>{"name": "rm"}</tool_call>'


@pytest.mark.parametrize(
    ("text", "options", "thought", "content", "calls"),
    [
        ("a <think> b < c", {}, None, "a <think> b < c", 0),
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
    ],
)
def test_an_answer_reads_the_same_however_it_is_split(text, options, thought, content, calls):
    for pieces in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        parser = AnswerParser(**options)
        deltas = [delta for piece in pieces for delta in parser.feed(piece)]
        message = joined(deltas + parser.feed("", is_last=True))
        assert (message.get("reasoning_content"), message["content"]) == (thought, content)
        found = [call["function"] for call in message.get("tool_calls", [])]
        decoded = [{**call, "arguments": json.loads(call["arguments"])} for call in found]
        assert decoded == [json.loads(CALL)] * calls


def test_plain_text_is_not_held_back():
    assert AnswerParser(**TOOLS).feed("Hi") == [{"content": "Hi"}]


def test_nesting_ignores_brackets_in_text():
    assert nesting(json.dumps({"a": [['\\"[[[', "\\", "{{{{"], {}]}).encode()) == 3
