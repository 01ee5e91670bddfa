import asyncio
import json
import random
import threading
import time
from itertools import pairwise
from pathlib import Path

import anthropic
import openai
import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import ttft
from tests.support.bodies import prose
from tests.support.processes import served
from tests.support.replay_stream import load_case, serve
from ttft.engine.settings import DEMO_MODEL
from ttft.engine.weights.pull import pull

draw = random.Random(0)


def tool(name, description="Does it."):
    parameters = {"type": "object", "properties": {"b": {}, "a": {}}}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def exchange(number, chars=200):
    roles = ("user", "assistant")
    return [{"role": role, "content": f"{role} {number} {prose(draw, chars)}"} for role in roles]


def words(text):
    return len(text.split())


def messages_of(kind, text, id):
    call = {"id": id, "type": "function", "function": {"name": "a", "arguments": "{}"}}
    use = {"type": "tool_use", "id": id, "name": "a", "input": {}}
    result = {"type": "tool_result", "tool_use_id": id, "content": text}
    pairs = {
        "openai": [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": text},
        ],
        "anthropic": [
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
    }
    orphans = {"call": pairs["openai"][:1], "result": pairs["anthropic"][1:]}
    return (pairs | orphans).get(kind) or [{"role": kind, "content": text}]


TEXTS = st.builds(
    lambda seed, chars: prose(random.Random(seed), chars) * bool(chars),
    st.integers(0, 9),
    st.integers(0, 400),
)
KINDS = st.sampled_from(
    ["user", "user", "assistant", "system", "openai", "anthropic", "call", "result"]
)
LIMITS = st.none() | st.integers(0, 300)


def check_order(request, api):
    messages = request["messages"]
    body = messages[1:] if messages[0]["role"] == "system" else messages
    assert body[0]["role"] == "user" and body[-1]["role"] == "user"
    assert all(a["role"] != b["role"] or a["role"] == "tool" for a, b in pairwise(body))
    assert {m["role"] for m in body} <= {"user", "assistant", "tool" if api == "openai" else "user"}
    waiting = []
    for message in body:
        blocks = message["content"] if isinstance(message["content"], list) else []
        answered = [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"]
        assert all(b["type"] == "tool_result" for b in blocks[: len(answered)])
        assert all(b["text"].strip() for b in blocks if b["type"] == "text")
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert waiting == answered
            waiting = [
                c["id"]
                for c in (
                    *message.get("tool_calls", ()),
                    *(b for b in blocks if b["type"] == "tool_use"),
                )
            ]
    assert json.dumps(request).count("cache_control") <= 4


@given(
    api=st.sampled_from(["openai", "anthropic"]),
    max_tokens=st.integers(30, 700),
    limits=st.builds(ttft.Limits, tools=LIMITS, tenant=LIMITS, turns=LIMITS, evidence=LIMITS),
    history=st.lists(st.tuples(KINDS, TEXTS), max_size=14),
    evidence=st.lists(TEXTS, max_size=6),
    tenant=TEXTS,
)
def test_a_budget_is_never_exceeded_and_the_order_is_valid(
    api, max_tokens, limits, history, evidence, tenant
):
    def template(messages, tools):  # Costlier than the budget supposes.
        return (
            " ".join(f"< | role | > {m['content']} < end >" for m in messages)
            + " "
            + json.dumps(tools)
        )

    history = [
        m for n, (kind, text) in enumerate(history) for m in messages_of(kind, text, f"c{n}")
    ]
    options = {
        "api": api,
        "max_tokens": max_tokens,
        "limits": limits,
        "tools": [tool("b"), tool("a")],
    }
    budget = ttft.PromptBudget("Be brief.", tokenizer=words, chat_template=template, **options)
    before = json.dumps(history)
    prompt = budget.build("Why so?", history=history, evidence=evidence, tenant=tenant)
    check_order(prompt.request, api)
    sent = json.dumps(prompt.request)
    assert prompt.tokens <= max_tokens and "Be brief." in sent and "Why so?" in sent
    assert json.dumps(history) == before
    parts = [dropped.part for dropped in prompt.dropped]
    assert len(prompt.evidence) + parts.count("evidence") >= len(evidence)
    assert len(prompt.request.get("tools", ())) + parts.count("tools") == 2
    assert tenant in sent or "tenant" in parts
    assert sum(words(each.text) for each in prompt.evidence) <= (limits.evidence or max_tokens)


def test_what_may_not_be_cut_raises_and_says_by_how_much():
    budget = ttft.PromptBudget("one two three", max_tokens=20, tokenizer=words)
    assert budget.build("a " * 5).tokens == 20
    with pytest.raises(ttft.BudgetError, match="7 more than the 20") as error:
        budget.build("a " * 12)
    assert error.value.excess_tokens == 7


def test_it_is_serialised_the_same_whatever_order_it_is_given_in():
    def backwards(value):
        return (
            {k: backwards(value[k]) for k in reversed(value)} if isinstance(value, dict) else value
        )

    first, second = (
        json.dumps(
            ttft.PromptBudget("Hi.", max_tokens=999, tools=tools).build("Q", tenant="Acme").request
        )
        for tools in ([tool("a"), tool("b")], [backwards(tool("b")), backwards(tool("a"))])
    )
    assert first == second and "prompt_cache_key" in first


def test_evidence_goes_by_score_without_duplicates_or_overlaps():
    one, two, three = (prose(draw, 400) for _ in range(3))
    candidates = [
        ttft.Evidence(prose(draw, 400), 0.1),
        ttft.Evidence(f"{one[200:]} {two}", 0.7, "b.md"),
        ttft.Evidence(one.upper().replace(one.upper()[150:165], "changed"), 0.8),
        ttft.Evidence(one, 0.9),
        ttft.Evidence(three, 0.5),
    ]
    limits = ttft.Limits(evidence=words(f"{one} {two} {three}") + 10)
    prompt = ttft.PromptBudget(max_tokens=999, limits=limits, tokenizer=words).build(
        "Q", evidence=candidates
    )
    assert [each.text[-300:] for each in prompt.evidence] == [one[-300:], two[-300:], three[-300:]]
    assert prompt.request["messages"][0]["content"].count(one[250:350]) == 1
    assert [each.why.split()[1] for each in prompt.dropped] == ["near-duplicate", "overlap", "the"]


def test_tools_are_cut_to_the_relevant_ones():
    tools = [tool("getWeather", "The forecast."), tool("mail", "Sends mail."), tool("zone")]
    budget = ttft.PromptBudget(
        max_tokens=999, tools=tools, tokenizer=words, limits=ttft.Limits(tools=25)
    )

    def names(question, **options):
        return [
            each["function"]["name"] for each in budget.build(question, **options).request["tools"]
        ]

    assert (names("Send Ada a mail"), names("How is the weather?")) == (["mail"], ["getWeather"])
    assert names("Send Ada a mail", relevant_tools=["zone"]) == ["zone"]


@pytest.mark.parametrize("is_async", [False, True])
def test_old_turns_are_folded_in_large_steps_off_the_requests_path(is_async):
    def summarize(summary, messages):
        assert threading.current_thread() is not threading.main_thread()
        return " ".join([summary, *(m["content"].split()[1] for m in messages[::2])]).strip()

    async def summarize_later(summary, messages):
        return await asyncio.to_thread(summarize, summary, messages)

    async def talk():
        options = {"tokenizer": words, "summarize": summarize_later if is_async else summarize}
        budget, history = ttft.PromptBudget("Hi.", max_tokens=2000, **options), []
        for number in range(40):
            yield budget.build("Next?", history=history)
            history += exchange(number)
            await asyncio.sleep(0.01)

    async def collect():
        return [prompt async for prompt in talk()]

    prompts = asyncio.run(collect())
    starts = [prompt.request["messages"][:-1] for prompt in prompts]
    assert 3 <= sum(later[: len(earlier)] != earlier for earlier, later in pairwise(starts)) <= 6
    system, *kept = starts[-1]
    folded = system["content"].rpartition("\n")[2].split()
    assert folded + [m["content"].split()[1] for m in kept[::2]] == list(map(str, range(39)))
    assert [each.why for each in prompts[-1].dropped] == ["folded into the summary"] * len(folded)


def test_a_slow_or_failing_summary_holds_up_nothing(caplog):
    release = threading.Event()

    def summarize(*_):
        release.wait(5)
        raise OSError("a secret")

    budget = ttft.PromptBudget(max_tokens=300, summarize=summarize)
    prompt = budget.build("Q", history=[m for number in range(9) for m in exchange(number)])
    assert (
        not release.is_set()
        and "not in the summary yet" in prompt.dropped[0].why
        and prompt.is_estimate
    )
    release.set()
    while not caplog.records:
        time.sleep(0.01)
    assert "secret" not in caplog.text


def test_the_total_may_be_a_ttft_target(cli):
    profile = cli(
        "report", Path(__file__).parents[1] / "record/format-1/doctor.jsonl", "--json"
    ).json["profile"]
    Path("profile.json").write_text(json.dumps(profile))
    a_ms, b, c = list(profile["prefill_fit"].values())[:3]
    tokens = ttft.PromptBudget(ttft_ms=900, profile="profile.json").max_tokens
    assert a_ms + b * tokens + c * tokens**2 == pytest.approx(900, abs=2)
    with pytest.raises(ValueError, match="fixed"):
        ttft.PromptBudget(ttft_ms=1, profile="profile.json")


def test_tiktoken_counts():
    ranks = {bytes([number]): number for number in range(256)}
    encoding = tiktoken.Encoding(
        "bytes", pat_str=r".", mergeable_ranks=ranks, special_tokens={"<|end|>": 256}
    )
    budget = ttft.PromptBudget(
        max_tokens=99, tokenizer=encoding, chat_template="{{ messages[0].content }}<|end|>"
    )
    assert budget.build("abcde").tokens == 6


def test_the_count_is_the_real_servers_and_both_clients_take_the_request():
    tokenizer = Tokenizer.from_file(hf_hub_download(DEMO_MODEL, "tokenizer.json"))
    settings = json.loads(Path(hf_hub_download(DEMO_MODEL, "tokenizer_config.json")).read_text())
    options = {
        "max_tokens": 260,
        "model": "m",
        "tokenizer": tokenizer,
        "chat_template": settings["chat_template"],
    }
    parts = {"history": [*exchange(1, 90), *exchange(2, 90)], "tenant": "Café 潮汐."}
    budget, evidence = (
        ttft.PromptBudget("Be brief.", **options),
        [prose(draw, 300) for _ in range(9)],
    )
    prompt = budget.build("Why?", evidence=evidence, **parts)
    with (
        served(pull(DEMO_MODEL)) as server,
        openai.OpenAI(base_url=server.url, api_key="-") as client,
    ):
        ahead = client.chat.completions.create(**budget.prefix(**parts).request).usage
        usage = client.chat.completions.create(**prompt.request, max_tokens=1).usage
    assert 200 < usage.prompt_tokens == prompt.tokens <= 260 and not prompt.is_estimate
    assert usage.prompt_tokens_details.cached_tokens > ahead.prompt_tokens - 10

    budget = ttft.PromptBudget("Be brief.", api="anthropic", tools=[tool("a")], **options)
    request = budget.build("Why?", steps=messages_of("openai", "Sunny.", "c"), **parts).request
    assert json.dumps(request).count("cache_control") == 4 and request["tools"][0]["input_schema"]
    case = load_case(Path(__file__).parents[1] / "support/streams/anthropic-clean.json")
    with serve(case) as url, anthropic.Anthropic(base_url=url, api_key="-") as client:
        assert list(client.messages.create(**request, max_tokens=9, stream=True))
