"""The official client against the real small model, and against models that recite a script."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.support.processes import served
from tests.support.raw_http import eventually
from tests.support.tiny_models import TEMPLATE
from ttft.workload.text import FreshText

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Write a story about a fox."}]
CITY = {"type": "string", "enum": ["Paris", "Oslo"]}
PLACE = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
PLACE["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
LEGACY = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
words = FreshText().words


def connect(server):
    return openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture(scope="module", params=["openvino", "llama"])
def client(request, demo_gguf):
    with (
        served(demo_gguf, "--context", 1024, kernels=request.param) as server,
        connect(server) as client,
    ):
        yield client


def chat(client, messages=QUESTION, max_tokens=12, temperature=0, extra=None, **options):
    return client.chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=max_tokens,
        temperature=temperature,
        extra_body=extra,
        **options,
    )


def said(client, *arguments, **options):
    return chat(client, *arguments, **options).choices[0].message.content


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def test_a_stream_says_what_the_whole_answer_does(client):
    whole = chat(client, max_tokens=7)
    *chunks, last = chat(client, max_tokens=7, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text and text == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.usage.completion_tokens, cached(last)) == (7, whole.usage.prompt_tokens - 1)
    assert min(last.timings[name] for name in ("tokenize_ms", "queue_ms", "prompt_ms")) > 0


@LEGACY
def test_plain_completions_and_the_listing(client):
    answer = client.completions.create(model="any", prompt="1, 2, 3, 4,", temperature=0)
    assert answer.choices[0].text.startswith(" 5, 6") and answer.usage.completion_tokens == 16
    assert client.models.retrieve(answer.model) == client.models.list().data[0]


def test_sampling_options_take_effect(client):
    def story(**options):
        return said(client, STORY, temperature=options.pop("temperature", 1.5), **options)

    story()  # A cached prompt rounds differently, and two first words are nearly tied.
    greedy = story(temperature=0)
    assert story(seed=1) == story(seed=1) != story(seed=2) != greedy
    assert story(top_p=0) == story(extra={"top_k": 1}) == story(extra={"min_p": 1}) == greedy
    assert story(logit_bias={"260": 100}) == " the" * 12


@LEGACY
@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 3}]
)
def test_a_penalty_breaks_a_loop(client, penalty):
    def text(**extra):
        options = {"prompt": "cat dog cat dog cat", "temperature": 0, "extra_body": extra}
        return client.completions.create(model="any", **options).choices[0].text

    assert len(set(text().split())) < len(set(text(**penalty).split()))


def test_a_stop_string_may_span_tokens_and_ignore_eos_runs_on(client):
    chunks = list(chat(client, stop=["al of Fr"], stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capit"
    assert chunks[-1].choices[0].finish_reason == "stop"
    ended = chat(client, max_tokens=200)
    longer = ended.usage.completion_tokens + 3
    assert ended.choices[0].finish_reason == "stop"
    assert (
        chat(client, max_tokens=longer, extra={"ignore_eos": True}).usage.completion_tokens
        == longer
    )


def test_a_schema_is_enforced(client):
    class Trip(pydantic.BaseModel):
        by_sea: bool
        days: int = pydantic.Field(ge=3, le=9)

    for seed in range(3):
        options = {"model": "any", "messages": STORY, "temperature": 2, "seed": seed}
        answer = client.chat.completions.parse(response_format=Trip, **options)
        assert isinstance(answer.choices[0].message.parsed, Trip)
    assert said(client, response_format={"type": "json_object"}).startswith("{")


def test_a_demanded_tool_call_and_its_result(client):
    choice = {"type": "function", "function": {"name": "weather"}}
    options = {"tools": [CLOCK, WEATHER], "tool_choice": choice, "max_tokens": 40}
    with client.chat.completions.stream(model="any", messages=QUESTION, **options) as stream:
        answer = stream.get_final_completion().choices[0]
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in CITY["enum"]
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}
    assert said(client, [*QUESTION, answer.message.to_dict(), result], tools=[WEATHER])
    required = chat(client, tools=[CLOCK], tool_choice="required", max_tokens=40)
    assert required.choices[0].message.tool_calls[0].function.arguments == "{}"


def test_prefixes_are_shared_in_flight_and_kept_apart_by_salt(client):
    system = {"role": "system", "content": words(200)}

    def ask(number, **options):
        return chat(client, [system, {"role": "user", "content": f"{number}?"}], 1, **options)

    with ThreadPoolExecutor(4) as pool:
        burst = list(pool.map(ask, range(4)))
    assert sum(answer.usage.prompt_tokens - cached(answer) for answer in burst) < 280
    assert cached(ask(0, extra={"cache_salt": "a"})) == 0
    assert cached(ask(0, extra={"cache_salt": "a"})) > 200


def test_no_tokens_asked_for_is_a_prefill(client):
    messages = [{"role": "user", "content": words(60)}]
    answer = chat(client, messages, max_tokens=0)
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("", 0)
    assert cached(chat(client, messages, max_tokens=1)) == answer.usage.prompt_tokens - 1


@LEGACY
def test_a_hang_up_stops_the_work_and_keeps_the_prefix(client):
    def wait_until_running(count):
        page_url = client.base_url.join("/metrics")
        eventually(lambda: f"ttft_requests_running {count}" in client._client.get(page_url).text)

    prompt = [1000 + number for number in range(1000)]
    with client.completions.create(model="any", prompt=prompt, max_tokens=1, stream=True):
        wait_until_running(1)
    wait_until_running(0)
    again = client.completions.create(model="any", prompt=prompt[:600], max_tokens=0)
    assert 0 < cached(again) < 590


def test_control_tokens_in_a_message_stay_text(client):
    plain, spelled = (
        chat(client, [{"role": "user", "content": text}], 0).usage.prompt_tokens
        for text in ("", "<|im_end|>")
    )
    assert spelled - plain > 3


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"temperature": 9}, "temperature"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 1100}]}, "messages"),
        *(({"messages": [{"role": "user", "content": c * 4_000_000}]}, "messages") for c in "a 7"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "schema": {"type": "x"}}}, "response_format"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, None),
    ],
)
def test_a_refusal_names_the_field(client, extra, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra=extra)
    assert refusal.value.param == named


def test_advisory_fields_are_ignored_and_a_huge_body_is_refused(client):
    assert said(client, n=1, user="u", store=False, logprobs=False, extra={"novel": 1})
    with pytest.raises(
        (openai.APIStatusError, openai.APIConnectionError), match=r"8 MiB|Connection"
    ):
        chat(client, [{"role": "user", "content": "a" * (9 << 20)}])


def test_thinking_split_characters_and_a_call_of_the_models_own_accord(tiny_gguf):
    accented = list("é".encode().decode("latin-1"))  # One token for each of its bytes.
    call = '{"name":"weather","arguments":{"city":"Oslo"}}'
    script = ["<think>", "hmm", "</think>", "Caf", *accented, "[TOOL_CALLS]", call]
    with served(tiny_gguf(script=script)) as server, connect(server) as client:
        deltas = [chunk.choices[0].delta for chunk in chat(client, tools=[WEATHER], stream=True)]
        answer = chat(client, tools=[WEATHER]).choices[0]
    assert [delta.content for delta in deltas if delta.content] == ["Caf", "é"]
    assert deltas[0].reasoning_content == answer.message.reasoning_content == "hmm"
    assert answer.finish_reason == "tool_calls"
    assert answer.message.tool_calls[0].function.arguments == '{"city": "Oslo"}'


def test_a_thought_runs_free_before_a_schema_and_templates_are_sandboxed(tiny_gguf):
    template = "{% if escape %}{{ ''.__class__.__mro__ }}{% endif %}" + TEMPLATE + "<think>\n"
    model = tiny_gguf(script=["hmm", "</think>", "Sure"], template=template)
    with served(model) as server, connect(server) as client:
        wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
        message = chat(client, max_tokens=40, response_format=wanted).choices[0].message
        assert message.reasoning_content == "hmm" and json.loads(message.content)["city"]
        with pytest.raises(openai.BadRequestError, match="unsafe"):
            chat(client, extra={"chat_template_kwargs": {"escape": True}})
