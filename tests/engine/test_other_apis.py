"""The official clients of Responses, Messages and Ollama's API, against `ttft serve`."""

import json
import time
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import anthropic
import httpx
import ollama
import openai
import pytest

from tests.support.processes import served
from tests.support.tiny_models import TEMPLATE

RULES, QUESTION = "Answer in one short sentence.", "What is the capital of France?"
USER = {"role": "user", "content": QUESTION}
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Of a city.", "parameters": PLACE}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "weather", "description": "Of a city.", "input_schema": PLACE}
CALL = '{"name":"weather","arguments":{"city":"Oslo","input":"a"}}'
SCRIPT = ["<think>", "hmm", "</think>", "Wait.", "<tool_call>", CALL, "</tool_call>"]
ARGUMENTS = {"city": "Oslo", "input": "a"}


class Clients(NamedTuple):
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    ollama: ollama.Client
    http: httpx.Client


@contextmanager
def clients_of(*arguments):
    with served(*arguments) as server, ExitStack() as stack:
        each = (
            openai.OpenAI(base_url=server.url, api_key="none", max_retries=0),
            anthropic.Anthropic(base_url=server.root, api_key="none", max_retries=0),
            ollama.Client(server.root),
            httpx.Client(base_url=server.root),
        )
        yield Clients(*(stack.enter_context(closing(client)) for client in each))


@pytest.fixture(scope="module")
def real(demo_gguf):
    with clients_of(demo_gguf, "--context", 1024, "--allow-origin", "HTTP://App.test:80/") as each:
        yield each


@pytest.fixture(scope="module")
def reciting(tiny_gguf):
    with clients_of(tiny_gguf(script=SCRIPT)) as each:
        yield each


def by_chat(clients, messages, tools):
    answer = clients.openai.chat.completions.create(
        model="m", messages=messages, tools=tools, temperature=0, max_tokens=16
    )
    usage = answer.usage
    return answer.choices[0].message.content, usage.prompt_tokens, usage.completion_tokens


def by_responses(clients, is_stream, **fields):
    fields |= {"model": "m", "temperature": 0, "max_output_tokens": 16}
    if is_stream:
        *events, last = clients.openai.responses.create(**fields, stream=True)
        answer = last.response
        deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
        assert "".join(deltas) == answer.output_text
    else:
        answer = clients.openai.responses.create(**fields)
    assert answer.usage.input_tokens_details.cached_tokens == answer.usage.input_tokens - 1
    return answer.output_text, answer.usage.input_tokens, answer.usage.output_tokens


def message_of(clients, is_stream, **fields):
    fields = {"model": "m", "max_tokens": 16, "extra_body": {"temperature": 0}} | fields
    if not is_stream:
        return clients.anthropic.messages.create(**fields)
    with clients.anthropic.messages.stream(**fields) as stream:
        return stream.get_final_message()


def by_messages(clients, is_stream, **fields):
    answer = message_of(clients, is_stream, **fields)
    usage = answer.usage
    assert usage.input_tokens == 1
    counted = clients.anthropic.messages.count_tokens(model="m", **fields).input_tokens
    assert counted == usage.cache_read_input_tokens + 1
    return answer.content[0].text, counted, usage.output_tokens


def by_ollama(ask, is_stream, **fields):
    answer = ask("m", **fields, stream=is_stream, options={"temperature": 0, "num_predict": 16})
    *_, last = lines = list(answer) if is_stream else [answer]
    text = "".join(
        each.get("response") or each.get("message", {}).get("content", "") for each in lines
    )
    assert last.done and last.prompt_eval_duration < last.total_duration
    return text, last.prompt_eval_count, last.eval_count


@pytest.mark.parametrize("is_stream", [False, True])
def test_every_api_gives_the_same_greedy_answer_and_counts(real, is_stream):
    messages = [{"role": "system", "content": RULES}, USER]
    by_chat(real, messages, [])
    expected = by_chat(real, messages, [])
    assert "Paris" in expected[0]
    assert by_responses(real, is_stream, instructions=RULES, input=QUESTION) == expected
    assert by_messages(real, is_stream, system=RULES, messages=[USER]) == expected
    assert by_ollama(real.ollama.chat, is_stream, messages=messages) == expected
    assert by_ollama(real.ollama.generate, is_stream, system=RULES, prompt=QUESTION) == expected


def test_a_call_and_its_result_are_the_same_prompt_in_every_api(real):
    arguments, result = {"city": "Paris"}, "Rain, and 9 degrees."
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    called = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }
    messages = [USER, called, {"role": "tool", "tool_call_id": "a", "content": result}]
    by_chat(real, messages, [CHAT_TOOL])
    _, prompt_tokens, _ = by_chat(real, messages, [CHAT_TOOL])
    items = [
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": result},
    ]
    tools = [RESPONSES_TOOL, {"type": "web_search"}]
    assert by_responses(real, False, input=[USER, *items], tools=tools)[1] == prompt_tokens
    used = {"type": "tool_use", "id": "a", "name": "weather", "input": arguments}
    given = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": result}],
    }
    turns = [USER, {"role": "assistant", "content": [used]}, {"role": "user", "content": [given]}]
    assert by_messages(real, False, messages=turns, tools=[ANTHROPIC_TOOL])[1] == prompt_tokens
    called["tool_calls"] = [{"function": {"name": "weather", "arguments": arguments}}]
    body = {"messages": messages, "tools": [CHAT_TOOL], "stream": False}
    answer = real.http.post("/api/chat", json=body | {"options": {"num_predict": 1}}).json()
    assert answer["prompt_eval_cached_count"] + 1 == answer["prompt_eval_count"] == prompt_tokens


def test_a_schema_is_enforced_in_every_api(real):
    wanted = {"type": "json_schema", "schema": PLACE}
    texts = [
        real.openai.responses.create(
            model="m", input=QUESTION, text={"format": wanted | {"name": "place"}}
        ).output_text,
        message_of(real, False, messages=[USER], output_config={"format": wanted}).content[0].text,
        real.ollama.chat("m", [USER], format=PLACE).message.content,
    ]
    assert {json.loads(text)["city"] for text in texts} <= {"Paris", "Oslo"}


@pytest.mark.parametrize(
    "field",
    [
        {"type": "array", "items": {"enum": ["a"]}, "maxItems": 1, "uniqueItems": True},
        {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": False},
        {"type": "string", "format": "path", "maxLength": 4},
        {"oneOf": [{"type": "string", "maxLength": 2}, {"type": "string", "maxLength": 3}]},
    ],
)
def test_what_no_grammar_can_enforce_is_refused_only_in_a_strict_schema(real, field):
    schema = {"type": "object", "properties": {"field": field}, "required": ["field"]}
    answer = real.ollama.chat("m", [USER], format=schema, options={"temperature": 0})
    assert list(json.loads(answer.message.content)) == ["field"]
    strict = {"type": "json_schema", "name": "any", "schema": schema, "strict": True}
    with pytest.raises(openai.BadRequestError, match=r"can't be enforced: (?!at )"):
        real.openai.responses.create(model="m", input=QUESTION, text={"format": strict})


def test_a_tool_whose_schema_cannot_be_enforced_is_named(real):
    schema = {"type": "object", "properties": {"key": {"type": "string", "pattern": "(?=a)a"}}}
    tools = [ANTHROPIC_TOOL, {"name": "unlock", "input_schema": schema}]
    with pytest.raises(anthropic.BadRequestError, match=r"look-ahead.*parameters of unlock"):
        message_of(real, False, messages=[USER], tools=tools, tool_choice={"type": "any"})


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_call_that_is_cut_short_is_an_incomplete_item(real, is_stream):
    fields = {"tools": [RESPONSES_TOOL], "tool_choice": "required", "max_output_tokens": 12}
    answer = real.openai.responses.create(model="m", input=QUESTION, stream=is_stream, **fields)
    if is_stream:
        items = [each.item for each in answer if each.type == "response.output_item.done"]
    else:
        items = answer.output
    assert [(each.type, each.status) for each in items] == [("function_call", "incomplete")]


def test_responses_takes_allowed_tools_and_a_history_with_a_search(real):
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES_TOOL]}
    tools = [{"type": "function", "name": "other"}, RESPONSES_TOOL]
    fields = {"model": "m", "input": [searched, USER], "tools": tools, "tool_choice": allowed}
    answer = real.openai.responses.create(**fields)
    assert answer.output[0].name == "weather"
    counted = real.openai.responses.input_tokens.count(**fields)
    assert counted.input_tokens == answer.usage.input_tokens


def test_a_document_of_text_is_read_as_text(real):
    def count(*blocks):
        messages = [{"role": "user", "content": blocks}]
        return real.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens

    text = {"type": "text", "text": QUESTION}
    as_text = count({"type": "text", "text": "Atlas"}, text)
    for source in ({"type": "text", "data": QUESTION}, {"type": "content", "content": [text]}):
        assert count({"type": "document", "title": "Atlas", "source": source}) == as_text
    assert count({"type": "search_result", "title": "Atlas", "content": [text]}) == as_text
    with pytest.raises(anthropic.BadRequestError, match="document"):
        count({"type": "document", "source": {"type": "base64", "data": "JVBERi0="}})


def test_the_terminal_is_told_once_that_a_prompt_was_too_long(tiny_gguf):
    with served(tiny_gguf(), "--context", 64) as server:
        for _ in range(2):
            httpx.post(f"{server.root}/api/generate", json={"prompt": "word " * 100})
    assert "".join(server.said).count("raise --context") == 1


def test_a_demanded_call_is_made(real):
    choice = {"type": "tool", "name": "weather"}
    fields = {"messages": [USER], "tools": [ANTHROPIC_TOOL], "max_tokens": 40}
    assert message_of(real, True, **fields, tool_choice=choice).content[0].input["city"]
    choice = {"type": "function", "name": "weather"}
    fields = {"model": "m", "input": QUESTION, "tools": [RESPONSES_TOOL], "tool_choice": choice}
    with real.openai.responses.stream(**fields) as stream:
        assert json.loads(stream.get_final_response().output[0].arguments)["city"]


def test_each_api_tells_why_an_answer_ended(real):
    stopped = message_of(real, True, messages=[USER], stop_sequences=["France"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "France")
    assert message_of(real, False, messages=[USER], max_tokens=1).stop_reason == "max_tokens"
    cut = real.openai.responses.create(model="m", input=QUESTION, max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    raw = real.ollama.generate("m", "1, 2, 3,", raw=True, options={"num_predict": 1})
    assert raw.done_reason == "length" and raw.prompt_eval_count < 10


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_thought_a_text_and_a_call_in_messages(reciting, is_stream):
    answer = message_of(reciting, is_stream, messages=[USER], tools=[ANTHROPIC_TOOL])
    thought, text, call = answer.content
    assert (thought.thinking, text.text, call.input) == ("hmm", "Wait.", ARGUMENTS)
    assert answer.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    turns = [USER, {"role": "assistant", "content": answer.content}]
    assert message_of(reciting, False, messages=[*turns, {"role": "user", "content": [result]}])


@pytest.mark.parametrize("tool", [RESPONSES_TOOL, {"type": "custom", "name": "weather"}])
def test_a_thought_a_text_and_a_call_in_responses(reciting, tool):
    with reciting.openai.responses.stream(model="m", input=QUESTION, tools=[tool]) as stream:
        numbers = [event.sequence_number for event in stream]
        answer = stream.get_final_response()
    thought, _, call = answer.output
    assert numbers == list(range(len(numbers)))
    assert (thought.content[0].text, answer.output_text, call.name) == ("hmm", "Wait.", "weather")
    assert (
        call.input == "a" if tool["type"] == "custom" else json.loads(call.arguments) == ARGUMENTS
    )
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Rain."}
    items = [USER, *(each.model_dump() for each in answer.output), result]
    assert reciting.openai.responses.create(model="m", input=items).status == "completed"


def test_a_thought_a_text_and_a_call_in_ollamas_api(reciting):
    whole = reciting.ollama.chat("m", [USER], tools=[CHAT_TOOL]).message
    assert (whole.thinking, whole.content) == ("hmm", "Wait.")
    lines = [
        each.message for each in reciting.ollama.chat("m", [USER], tools=[CHAT_TOOL], stream=True)
    ]
    calls = [call for each in lines for call in each.tool_calls or ()]
    assert calls == whole.tool_calls and calls[0].function.arguments == ARGUMENTS


def test_the_model_is_listed_and_described(real):
    (listed,), (loaded,) = real.ollama.list().models, real.ollama.ps().models
    shown = real.ollama.show(listed.model)
    assert listed.model == loaded.model == real.anthropic.models.list().data[0].display_name
    assert (listed.details.parameter_size, listed.details.quantization_level) == ("135M", "Q8_0")
    assert shown.modelinfo["llama.context_length"] == 1024 and "tools" in shown.capabilities
    assert real.ollama.generate("m").done_reason == "load"
    assert real.ollama.generate("m", keep_alive=0).done_reason == "unload"
    assert real.http.get("/api/version").json()["version"]


def test_each_api_refuses_in_its_own_way(real):
    with pytest.raises(openai.BadRequestError, match="keeps no responses") as refusal:
        real.openai.responses.create(model="m", input="Go on.", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        message_of(real, True, messages=[{"role": "user", "content": "word " * 1100}])
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(ollama.ResponseError, match=r"^context is not supported"):
        real.ollama.generate("m", "Go on.", context=[1, 2])


ODD_VALUES = (1, "a", [1], [{"type": 1}], [{"type": ["a"], "role": {}}], {"type": {}}, [[]], True)
BODIES = {
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": [USER], "max_tokens": 1},
    "/api/chat": {"messages": [USER], "options": {"num_predict": 1}},
    "/api/generate": {"prompt": "a", "options": {"num_predict": 1}},
}
FIELDS = (
    *("input", "instructions", "messages", "system", "prompt", "tools", "tool_choice", "text"),
    *("reasoning", "thinking", "think", "format", "options", "output_config", "stop_sequences"),
)


@pytest.mark.parametrize("path", BODIES)
def test_no_shape_of_a_field_is_a_fault_of_the_server(reciting, path):
    for name in FIELDS:
        for value in ODD_VALUES:
            answer = reciting.http.post(path, json=BODIES[path] | {name: value})
            assert answer.status_code in (200, 400), (name, value)


def test_only_named_origins_get_cors(real, reciting):
    def allowed(clients, origin):
        asked = {"access-control-request-method": "POST", "origin": origin}
        asked["access-control-request-headers"] = "authorization, anthropic-version"
        answer = clients.http.options("/v1/messages", headers=asked)
        return answer.headers.get("access-control-allow-origin")

    assert allowed(real, "http://app.test") == "http://app.test"
    assert allowed(real, "http://other.test") is allowed(reciting, "http://app.test") is None


def test_mends_need_no_proxy(tiny_gguf, tmp_path, rows):
    """The template puts a thought before each answer, and drops it from the history."""
    script = [f"w{number}" for number in range(40)]
    model, out = tiny_gguf(script=script, template=TEMPLATE + "<think></think>"), tmp_path / "out"
    with clients_of(model, "--mend", "--out", out) as clients:
        history = []
        for turn in range(4):
            history.append({"role": "user", "content": f"Question {turn}?"})
            system = f"It is 10:0{turn}.\n" + "Keep to the rules of the house.\n" * 30
            answer = message_of(clients, True, system=system, messages=history, max_tokens=50)
            history.append({"role": "assistant", "content": answer.content[0].text})
            time.sleep(0.5)
    assert answer.usage.input_tokens < 90 < 800 < answer.usage.cache_read_input_tokens
    last = rows(out)[-1]
    assert last["spared:changing-text"] > 500 and last["spared:warm-ahead"] >= 40
