import gzip
import json
import random
import uuid

import pytest

import ttft
from tests.support.bodies import chat, conversations, prose

draw = random.Random(0)
SYSTEM, PASSAGES = prose(draw, 6000), [prose(draw, 500) for _ in range(30)]
NAMES = ["Ada", "Bo", "Chidi", "Dara", "Eli", "Fen", "Gus", "Hana"]
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"t{n}", "description": prose(draw, 300), "parameters": {}},
    }
    for n in range(6)
]
LOG = "\n".join(f"2026-03-01 10:00:{n % 60:02} INFO worker-{n} took {n * 7} ms" for n in range(90))
FIRST = "messages[0].content"


@pytest.fixture
def lint(cli, tmp_path):
    def run(bodies, *flags):
        (tmp_path / "bodies.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        return cli("lint", "bodies.jsonl", "--json", *flags).json

    draw.seed(1)
    return run


def found(result):
    return {finding["why"]: finding["where"] for finding in result["findings"]}


def each(make, count=60):
    return lambda: [make(number) for number in range(count)]


def ask():
    return prose(draw, 90)


def evidence(count=4):
    return "\n\n".join(draw.sample(PASSAGES, count))


def shuffled(fields):
    return dict(draw.sample(list(fields.items()), len(fields)))


def stamp(number):
    return f"It is 2026-03-01 10:{number:02}:{draw.randrange(60):02}."


def agent(files, steps=12, prunes_every=None):
    """One task, whose every step reads one of the files."""
    messages = chat(SYSTEM[:1500], ask())["messages"]
    for step in range(1, steps + 1):
        call = {"type": "function", "function": {"name": "read", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": files[step % len(files)]})
        if prunes_every and step % prunes_every == 0:
            for old in [each for each in messages if each["role"] == "tool"][:-3]:
                old["content"] = "(removed)"
        yield {"model": "m", "messages": [dict(each) for each in messages]}


HEALTHY = {
    "files read again": lambda: [
        body for _ in range(5) for body in agent([SYSTEM[::-1], PASSAGES[0]], steps=4)
    ],
    "one prefix": each(lambda n: chat(SYSTEM, ask(), tools=TOOLS)),
    "a timestamp last": each(lambda n: chat(f"{SYSTEM}\n{stamp(n)}", f"{ask()} {uuid.uuid4()}")),
    "evidence last": each(lambda n: chat(f"{SYSTEM}\n\n{evidence()}", ask())),
    "evidence with the question": each(lambda n: chat(SYSTEM, f"{evidence(8)}\n\n{ask()}")),
    "nothing in common": each(lambda n: chat(prose(draw, 2000), ask())),
    "conversations": lambda: conversations(draw, SYSTEM, 8, 8),
    "tenants": lambda: conversations(draw, lambda n: PASSAGES[n % 5] * 3, 15, 4),
    "tenants of one product": each(lambda n: chat(f"Company: {NAMES[n % 6]} Ltd. {SYSTEM}", ask())),
    "history folded now and then": lambda: conversations(
        draw, SYSTEM, 3, 24, lambda h: h[max(len(h) // 10 - 1, 0) * 10 :]
    ),
}
FAULTY = {
    "timestamp": (each(lambda n: chat(f"{stamp(n)} {SYSTEM}", ask())), FIRST),
    "random-id": (
        each(lambda n: chat(f"Request {uuid.UUID(int=draw.getrandbits(128))}\n{SYSTEM}", ask())),
        FIRST,
    ),
    "user-name": (
        each(lambda n: chat(f"You are helping {draw.choice(NAMES)}. {SYSTEM}", ask())),
        FIRST,
    ),
    "tool-order": (each(lambda n: chat(SYSTEM, ask(), tools=draw.sample(TOOLS, 6))), "tools"),
    "key-order": (each(lambda n: chat(SYSTEM, ask(), tools=[shuffled(t) for t in TOOLS])), "tools"),
    "tool-set": (
        each(lambda n: chat(SYSTEM, ask(), tools=sorted(draw.sample(TOOLS, 3), key=str))),
        "tools",
    ),
    "evidence-first": (each(lambda n: chat(f"{evidence()}\n\n{SYSTEM}", ask())), FIRST),
    "sliding-history": (
        lambda: conversations(draw, SYSTEM, 4, 12, lambda h: h[-8:]),
        "messages[1].content",
    ),
    "rewritten-history": (
        lambda: conversations(
            draw,
            SYSTEM,
            4,
            10,
            lambda h: (
                [{"role": "user", "content": f"Summary: {prose(draw, 300)}"}, *h[1:]] * bool(h)
            ),
        ),
        "messages[1].content",
    ),
    "repeated-passages": (
        each(
            lambda n: chat(
                SYSTEM, "\n".join(f"[{i}] {p}" for i, p in enumerate([prose(draw, 900)] * 3))
            )
        ),
        "messages[1].content",
    ),
    "raw-logs": (
        each(lambda n: chat(SYSTEM, f"{ask()}\n{LOG.replace('worker', ask()[:9])}")),
        "messages[1].content",
    ),
    "json-dump": (
        each(
            lambda n: chat(
                SYSTEM, json.dumps([{"id": draw.random(), "v": draw.random()} for _ in range(90)])
            )
        ),
        "messages[1].content",
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_traffic_has_no_finding(lint, name):
    result = lint(HEALTHY[name]())
    assert found(result) == {} and result["cached_share"] == result["cacheable_share"]
    assert sum(result["parts"].values()) == pytest.approx(result["mean_tokens"], abs=3)


@pytest.mark.parametrize("why", FAULTY)
def test_each_fault_is_named_with_its_place(lint, why):
    make, where = FAULTY[why]
    assert found(lint(make())) == {why: where}


def test_pruned_tool_results_are_one_finding(lint):
    (finding,) = lint(agent(PASSAGES, steps=24, prunes_every=6))["findings"]
    assert (finding["why"], finding["requests"]) == ("rewritten-history", 4)
    assert "tool results" in finding["evidence"]


def test_a_value_that_looks_now_one_way_now_another_is_one_finding(lint):
    values = ["4f9a01c2", "10:05", "ab", "77b1e0aa19", "7"]
    (finding,) = lint(chat(f"Mark {n % 2}{values[n % 5]}{n}. {SYSTEM}", ask()) for n in range(40))[
        "findings"
    ]
    assert finding["requests"] == 39


@pytest.mark.parametrize(
    ("provider", "model", "chars", "gap_s", "faults"),
    [
        ("openai", "gpt-5.5", 6000, 900, []),
        ("openai", "gpt-4o", 6000, 900, [("cache-eviction", "expired")]),
        ("anthropic", "claude-haiku-4-5", 6000, 10, [("no-prefix-cache", "under-minimum")]),
        ("anthropic", "claude-sonnet-5-5", 3000, 10, []),
    ],
)
def test_the_rules_go_by_model(lint, provider, model, chars, gap_s, faults):
    system = [{"type": "text", "text": SYSTEM[:chars], "cache_control": {"type": "ephemeral"}}]
    lines = [
        {"timestamp": 1_780_000_000 + gap_s * n, "body": chat(system, ask(), model=model)}
        for n in range(20)
    ]
    findings = lint(lines, "--provider", provider)["findings"]
    assert [(each["cause"], each["why"]) for each in findings] == faults


def test_the_worth_is_what_mending_the_prefix_gains(lint, cli):
    def talk(is_mended):
        draw.seed(2)
        for number, body in enumerate(conversations(draw, SYSTEM[:2000], 4, 8)):
            system, *_, asked = body["messages"]
            now, passages = stamp(number), evidence()
            if is_mended:
                asked["content"] = f"{now} {passages}\n\n{asked['content']}"
            else:
                system["content"] = f"{now} {system['content']}\n\n{passages}"
            yield body

    after, before = lint(talk(True)), lint(talk(False), "--max-tokens", 1200)
    assert found(after) == {}
    assert found(before).keys() >= {"timestamp", "evidence-first", "long-history", "much-evidence"}
    assert before["cacheable_share"] == pytest.approx(after["cached_share"], abs=0.03)
    assert before["prefix_gain_ms"] == pytest.approx(
        before["prefill_ms"] - after["prefill_ms"], rel=0.05
    )
    gated = cli("lint", "bodies.jsonl", "--fail-over", 0)
    assert (
        gated.status == 1
        and "2026-03-01 10:" in gated.out
        and max(map(len, gated.out.splitlines())) <= 80
    )
    assert cli("lint", "bodies.jsonl", "--fail-over", 9000).status == 0


def test_every_api_and_wrapper_reads_alike(lint, cli, tmp_path):
    shapes = {
        "system": lambda s, q: {
            "custom_id": "a",
            "params": {"system": s, "messages": [{"role": "user", "content": q}]},
        },
        "system[0]": lambda s, q: {
            "system": [{"type": "text", "text": s}],
            "messages": [{"role": "user", "content": q}],
        },
        "instructions": lambda s, q: {"method": "POST", "body": {"instructions": s, "input": q}},
        "systemInstruction.parts[0]": lambda s, q: {
            "request": {
                "systemInstruction": {"parts": [{"text": s}]},
                "contents": [{"parts": [{"text": q}]}],
            }
        },
        "prompt": lambda s, q: {"prompt": f"{s}\n\n{q}"},
    }
    for where, shape in shapes.items():
        bodies = [shape(f"{stamp(number)} {SYSTEM}", ask()) for number in range(50)]
        result = lint(bodies)
        assert found(result) == {"timestamp": where}
    text = json.dumps(bodies * 5, indent=1).replace("\n", "\r\n")
    (tmp_path / "array.json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert cli("lint", "array.json.gz", "--json").json["requests"] == 250


def test_each_providers_rules(lint):
    def claude(number, marked=None, gap_s=10, **marker):
        blocks = [{"type": "text", "text": text} for text in (SYSTEM, ask())]
        if marked is not None:
            blocks[marked]["cache_control"] = {"type": "ephemeral", **marker}
        body = {"system": blocks[:1], "messages": [{"role": "user", "content": blocks[1:]}]}
        return {"timestamp": 1_780_000_000 + gap_s * number, "body": body}

    def on_claude(**options):
        return found(
            lint([claude(number, **options) for number in range(20)], "--provider", "anthropic")
        )

    assert on_claude(marked=0) == on_claude(marked=0, gap_s=900, ttl="1h") == {}
    assert on_claude() == {"no-breakpoint": "system[0]"}
    assert on_claude(marked=1) == {"misplaced-breakpoint": "system[0]"}
    assert on_claude(marked=0, gap_s=900) == {"expired": "system[0]"}
    short = [chat(SYSTEM[:3000], ask()) for _ in range(20)]
    assert found(lint(short, "--provider", "openai")) == {"under-minimum": FIRST}
    assert (
        found(lint(short, "--provider", "vllm"))
        == found(lint(short, "--provider", "gemini", "--min-prefix", 9))
        == {}
    )


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_what_a_budget_builds_has_no_finding(lint, api):
    budget, history, bodies = (
        ttft.PromptBudget(SYSTEM, max_tokens=4500, tools=TOOLS, api=api),
        [],
        [],
    )
    for _ in range(40):
        question = ask()
        bodies.append(
            budget.build(question, history=history, evidence=draw.sample(PASSAGES, 4) * 2).request
        )
        history += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": prose(draw, 300)},
        ]
    result = lint(bodies, "--provider", api)
    assert found(result) == {} and result["cached_share"] > 0.65


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": \n{"prompt": "c"}\n', "line 2: not valid JSON"),
        ('{"prompt": "a"}\n\n[1]', "line 3: not a request body"),
        ('[{"prompt": "a"}', "never closed"),
        ('{"type": "request", "version": 1}', "keep_prompts=True"),
        ('{"request_id": "a", "messages": "{}"}', "prompts were not stored"),
        ('{"a":' * 50_000, "nested too deeply"),
    ],
)
def test_a_bad_file_names_the_cause(cli, tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    outcome = cli("lint", "file")
    assert outcome.status == 2 and message in outcome.words


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("qwen3", (), {"timestamp": FIRST}),
        ("qwen3", ("--provider", "ollama"), {"timestamp": FIRST}),
        ("m", ("--provider", "openai"), {}),
        ("claude-sonnet-4-5", (), {}),
    ],
)
def test_a_clock_at_the_end_of_the_system_text_strands_an_open_models_tools(
    lint, model, flags, expected
):
    bodies = [chat(f"{SYSTEM}\n{stamp(n)}", ask(), tools=TOOLS, model=model) for n in range(20)]
    assert found(lint(bodies, *flags)) == expected


@pytest.mark.parametrize(("kept", "expected"), [(10, {"sliding-history": "prompt"}), (99, {})])
def test_a_conversation_in_one_text(lint, kept, expected):
    turns = [f"You: {prose(draw, 200)}\nBot: {prose(draw, 200)}\n" for _ in range(30)]
    prompts = [SYSTEM + "".join(turns[:count][-kept:]) + "You:" for count in range(10, 30)]
    assert found(lint([{"prompt": prompt} for prompt in prompts])) == expected
