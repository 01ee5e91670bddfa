import json
import random

import anthropic
import httpx
import openai
import pytest

from tests.support.chats import CHAT_APIS, as_read, chat_body, path_of, prose, tool
from tests.support.scripted import chat_stream, posted, scripted
from ttft.mend.names import Mend
from ttft.schedule.prefix_index import common_length

RULES = prose(random.Random(0), lines=150)
CHAT = "/v1/chat/completions"
ALL = frozenset(Mend) - {Mend.WARM_AHEAD}  # Its own requests would be in the way here.


def caching():
    """Holds the last prompt, at four characters a token."""
    last = ""

    def answer(request):
        nonlocal last
        text = as_read(request.body)
        details, last = {"cached_tokens": common_length(last, text) // 4}, text
        return chat_stream(prompt_tokens=len(text) // 4, prompt_tokens_details=details)

    return answer


def bodies(system_at, api="openai-chat", turns=6, tools_at=lambda turn: ()):
    history = []
    for turn in range(turns):
        history.append(("user", f"Question {turn}"))
        yield chat_body(api, system_at(turn), history, tools_at(turn)) | {"stream": True}
        history.append(("assistant", "Hi"))


def clock(turn):
    return f"Time: 10:{turn:02}\n{RULES}"


@pytest.fixture
def behind(stack, proxy):
    def start(answer, path=CHAT, mends=ALL, **settings):
        url, seen = stack.enter_context(scripted({path: answer}))
        running = proxy(url, mends=mends, **settings)
        return running, seen, stack.enter_context(httpx.Client(base_url=running.url))

    return start


def spared(record):
    return {each.name: each.spared_tokens for each in record.mends}


def test_a_real_client_gets_its_cache_back_and_the_records_say_so(behind):
    running, _, _ = behind(caching(), keeps_prompts=True)
    tools = [tool(name) for name in ("read", "write", "list")]
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="k") as client:
        for body in bodies(clock, tools_at=lambda turn: tools[turn % 3 :] + tools[: turn % 3]):
            assert next(iter(client.chat.completions.create(**body))).choices[0].delta.content
    first, _, *later = running.records(6)
    assert first.mends == []
    for record in later:
        assert record.input_tokens - record.cached_tokens < 30
        assert sum(spared(record).values()) == pytest.approx(record.cached_tokens, rel=0.05)
        assert record.body["messages"][0]["content"].startswith("Time:")  # The client's own.
    assert spared(later[0]).keys() == {"order", "changing-text"}
    assert spared(later[0])["order"] == pytest.approx(len(json.dumps(tools)) / 4, rel=0.15)


@pytest.mark.parametrize("api", CHAT_APIS)
def test_a_healthy_conversation_is_sent_on_byte_for_byte(behind, api):
    _, seen, client = behind(chat_stream(), path_of(api))
    sent = [json.dumps(body, indent=3) for body in bodies(lambda _: RULES, api)]
    for text in sent:
        client.post(path_of(api), content=text)
    assert [int(each.headers["content-length"]) for each in seen] == list(map(len, sent))


def test_each_mend_can_be_chosen_alone(behind):
    _, seen, client = behind(caching(), mends=frozenset([Mend.ORDER]))
    for body in (asked := list(bodies(clock))):
        client.post(CHAT, json=body)
    assert posted(seen) == asked


@pytest.mark.parametrize("header", ["authorization", "x-goog-api-key", "x-openwebui-user-id"])
def test_nothing_learnt_of_one_caller_is_used_for_another(behind, header):
    _, seen, client = behind(caching())
    *earlier, last = bodies(clock)
    for body in earlier:
        client.post(CHAT, json=body, headers={header: "one"})
    client.post(CHAT, json=last, headers={header: "another"})
    assert posted(seen)[-2] != earlier[-1] and posted(seen)[-1] == last


def test_what_could_not_be_written_out_again_passes_as_it_is(behind):
    _, seen, client = behind(caching())
    for body in (asked := list(bodies(clock))):
        client.post(CHAT, content=json.dumps(body | {"top_p": float("inf")}))
        client.post(CHAT, json=body, headers={"x-amz-date": "20260101T000000Z"})
    assert [each["messages"] for each in posted(seen)[::2]] == [b["messages"] for b in asked]
    assert posted(seen)[1::2] == asked


def test_a_refused_mend_costs_the_client_nothing_and_turns_itself_off(behind):
    def strict(request):
        return (400, {}, {"error": "no"}) if "[Part" in as_read(request.body) else chat_stream()

    running, seen, client = behind(strict)
    assert {client.post(CHAT, json=body).status_code for body in bodies(clock)} == {200}
    assert [record.retries for record in running.records(6)] == [0, 1, 1, 0, 0, 0]
    assert len(seen) == 8 and "changing-text is off" in running.said[0]


def test_a_mend_that_spares_nothing_turns_itself_off(behind):
    uncached = chat_stream(prompt_tokens=3000, prompt_tokens_details={"cached_tokens": 0})
    running, seen, client = behind(uncached)
    for body in (asked := list(bodies(clock, turns=8))):
        client.post(CHAT, json=body)
    assert posted(seen)[5] != asked[5] and posted(seen)[6:] == asked[6:]
    assert not any(any(spared(record).values()) for record in running.records(8))
    assert "spares the upstream nothing" in running.said[0]


def test_ollamas_context_only_grows_and_in_large_steps(behind):
    done = 200, {"Content-Type": "application/x-ndjson"}, b'{"response": "Hi", "done": true}\n'
    _, seen, client = behind(done, "/api/chat")
    for tokens in (4096, 4096, 4200, 2048, 4400, None, 20_000, 4096):
        body = chat_body("ollama", "Be brief.", [("user", "Hi")])
        client.post("/api/chat", json=body | {"options": {"num_ctx": tokens} if tokens else {}})
    sent = [body["options"]["num_ctx"] for body in posted(seen)]
    assert sent == [4096, 4096, 8192, 8192, 8192, 8192, 20_000, 20_000]


def test_claude_gets_breakpoints_unless_the_client_set_its_own(behind):
    message = {"type": "message", "role": "assistant", "content": [], "usage": {}}
    running, seen, _ = behind((200, {}, message), "/v1/messages")
    *_, body = bodies(lambda _: RULES, "anthropic", turns=3)
    body |= {"model": "claude-sonnet-5-5", "stream": False}
    with anthropic.Anthropic(base_url=running.url, api_key="k") as client:
        client.messages.create(**body)
        client.messages.create(**body, extra_body={"cache_control": {"type": "ephemeral"}})
        client.messages.create(**body | {"model": "a-local-model"})
    marked, own, local = posted(seen)
    assert [json.dumps(each).count("cache_control") for each in (marked, own, local)] == [3, 1, 0]
    assert as_read(marked) == as_read(body)
    assert marked["messages"][-1]["content"][-1]["cache_control"] == {"type": "ephemeral"}


def test_gpt_gets_one_cache_key_for_an_opening_once_it_has_missed(behind):
    uncached = chat_stream(prompt_tokens=3000, prompt_tokens_details={"cached_tokens": 0})
    _, seen, client = behind(uncached)
    for body in bodies(lambda _: RULES, turns=4):
        client.post(CHAT, json=body | {"model": "gpt-5.1"})
    keys = [body.get("prompt_cache_key") for body in posted(seen)]
    assert keys[:2] == [None, None] and keys[2] == keys[3] is not None
