import json
import random

import pytest

from tests.support.chats import CHAT_APIS, chat_body, tool
from ttft.mend.order import KnownOrder, tool_names


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    if isinstance(value, list):
        return [shuffled(item, rng) for item in rng.sample(value, len(value))]
    return value


def with_tools(names, api="openai-chat"):
    return chat_body(api, "Be brief.", [("user", "Hi")], map(tool, names))


@pytest.mark.parametrize("api", CHAT_APIS)
def test_tools_and_their_keys_keep_the_first_order(api):
    order, rng, first = KnownOrder(), random.Random(0), with_tools("abcdefgh", api)
    assert order.mended("", first) is None
    for _ in range(10):
        mended = order.mended("", first | {"tools": shuffled(first["tools"], rng)})
        assert json.dumps(mended) == json.dumps(first)


def test_a_new_tool_among_shuffled_ones_comes_last():
    order = KnownOrder()
    order.mended("", with_tools("abcd"))
    assert tool_names(order.mended("", with_tools("dxcba"))) == list("abcdx")


def test_an_agent_and_its_helper_each_keep_their_own_tools():
    order = KnownOrder()
    assert not any(order.mended("", with_tools(names)) for names in ["abcdef", "acdf"] * 3)


def test_the_order_of_values_is_content():
    def with_choices(*choices):
        return {"tools": [{"name": "pick", "parameters": {"enum": choices, "default": choices[0]}}]}

    order = KnownOrder()
    order.mended("", json.loads(json.dumps(with_choices(1, 0))))
    assert order.mended("", json.loads(json.dumps(with_choices(False, True)))) is None


def test_another_schema_or_another_caller_keeps_its_own_order():
    def with_schema(*keys):
        return {"format": {"type": "object", "properties": {key: {} for key in keys}}}

    order = KnownOrder()
    order.mended("", with_schema("answer", "reason"))
    assert order.mended("", with_schema("reason", "answer", "doubt")) is None
    assert order.mended("another", with_schema("reason", "answer")) is None
    mended = order.mended("", with_schema("reason", "answer"))
    assert list(mended["format"]["properties"]) == ["answer", "reason"]
