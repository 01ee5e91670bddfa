"""Turns: their conversations, their tokens and their reasons, from records alone."""

import gzip
import json
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from tests.support.bodies import prose
from tests.support.known_cache import body_of
from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.known import APIS
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.explain import explain_turns
from ttft.diagnose.turns.recent import RecentTurns
from ttft.diagnose.verdicts.turns import diagnose_turns
from ttft.inputs.sources import load
from ttft.record.record import Failure, FailureKind, Record, ServerTimings
from ttft.servers.describing import describe

FIELD = Path(__file__).with_name("field")
CHAT = next(api for api in APIS if api.name == "openai-chat")
DRAW = random.Random(2)
SYSTEM, STOCK = prose(DRAW, 4000), "Done. Is there anything else that I can do for you today?"
TOOLS = {"read": prose(DRAW, 800)}
REORDERED = "the tools came in another order"


class Session:
    """Requests a few seconds apart, each answered quickly, unless told otherwise."""

    def __init__(self):
        self.records, self._fingerprinter = [], Fingerprinter()

    def send(self, said, system=SYSTEM, tools=TOOLS, headers=None, last_role="user", **fields):
        number = len(self.records)
        usual = {"id": f"r{number}", "due_at": 1.78e9 + 3 * number, "ttft_ms": 50, "e2e_ms": 900}
        record = Record(**usual | fields)
        body = body_of(CHAT.name, system, tools, said)
        body["messages"][-1]["role"] = last_role
        describe(record, CHAT, body, headers or {}, self._fingerprinter)
        self.records.append(record)

    def turns(self, limit=2000):
        recent = RecentTurns(limit)
        for record in self.records:
            recent.add(record)
        return recent.turns()

    def places(self):
        return [(each.kind, each.conversation, each.turn) for each in self.turns()]

    def written(self, path):
        path.write_bytes(msgspec.json.Encoder().encode_lines(self.records))
        return path


@pytest.mark.parametrize("has_clock", [False, True])
def test_interleaved_conversations_of_stock_phrases_stay_apart(has_clock):
    session, talks = Session(), [["Fix the parser."], ["Write the docs."]]
    for step in range(10):
        said = talks[step % 2]
        session.send(said, system=f"It is 12:{step}. {SYSTEM}" if has_clock else SYSTEM)
        said += [STOCK, "continue"]
    assert session.places() == [("turn", 1 + step % 2, 1 + step // 2) for step in range(10)]


def test_two_conversations_may_open_with_the_same_prompt():
    session = Session()
    for said in (["hi"], ["hi"], ["hi", "Hello.", "Tides?"], ["hi", "Hello!", "Ferries?"]):
        session.send(said)
    assert session.places() == [("turn", 1, 1), ("turn", 2, 1), ("turn", 1, 2), ("turn", 2, 2)]


def test_a_reminder_that_moves_to_each_last_message_breaks_nothing():
    session, said = Session(), []
    for step in range(5):
        said.append(prose(DRAW, 80))
        reminded = [*said[:-1], f"{said[-1]} <reminder>Keep it short.</reminder>"]
        session.send(
            reminded, input_tokens=1300 + 60 * step, cached_tokens=step and 1200 + 60 * step
        )
        said.append(prose(DRAW, 150))
    assert session.places() == [("turn", 1, turn) for turn in range(1, 6)]
    assert {(each.recomputed_tokens, each.cause) for each in session.turns()} == {(0, None)}


def test_files_and_a_question_behind_the_history_are_one_conversation_as_with_aider():
    session, history, file = Session(), ["An example.", "Its answer."], prose(DRAW, 3000)
    for step in range(4):
        file += prose(DRAW, 100)
        session.send([*history, file, "I see the files.", f"Task {step}. Follow the rules."])
        history += [f"Task {step}.", prose(DRAW, 100)]
    assert session.places() == [("turn", 1, turn) for turn in range(1, 5)]


def test_a_summary_is_a_side_request_and_the_compacted_conversation_goes_on():
    session, said = Session(), [prose(DRAW, 100)]
    for _ in range(4):
        session.send(said)
        said += [prose(DRAW, 900), prose(DRAW, 100)]
    session.send([*said[:-1], "Sum this up."], system="You write summaries.", tools={})
    session.send([prose(DRAW, 400), *said[-4:]])
    assert session.places()[3:] == [("turn", 1, 4), ("side", 1, 5), ("turn", 1, 5)]


def test_a_recurring_instruction_after_each_turn_is_a_side_request_and_no_branch():
    session, said, suggest = Session(), [prose(DRAW, 100)], prose(DRAW, 400)
    for _ in range(3):
        session.send(said)
        said.append(prose(DRAW, 200))
        session.send([*said, suggest])
        said.append(prose(DRAW, 100))
    assert [kind for kind, *_ in session.places()] == ["turn", "side"] * 3


def test_a_delegated_task_is_a_side_request_however_many_turns_it_has():
    session, main, task = Session(), ["Find the bug."], ["Search for the parser."]
    session.send(main)
    for _ in range(3):
        session.send(task, system=SYSTEM[:900])
        task += [prose(DRAW, 100), prose(DRAW, 500)]
    session.send([*main, "I'll delegate that.", "It is in parser.py."], last_role="tool")
    assert [kind for kind, *_ in session.places()] == ["turn", "side", "side", "side", "turn"]


@pytest.mark.parametrize("tools", [TOOLS, {}])
@pytest.mark.parametrize("system", [SYSTEM[:900], SYSTEM[::-1] * 2])
@pytest.mark.parametrize("other_turns", [1, 2])
def test_another_chat_between_two_turns_is_no_side_request(tools, system, other_turns):
    session = Session()
    session.send(["One."], tools=tools)
    for said in (["Other."], ["Other.", "Yes.", "More."])[:other_turns]:
        session.send(said, system=system, tools=tools)
    session.send(["One.", "Yes.", "Two."], tools=tools)
    session.send(["A third."], system=system[::-1], tools=tools)
    assert {kind for kind, *_ in session.places()} == {"turn"}


@pytest.mark.parametrize(
    ("fields", "kind"),
    [({}, "side"), ({"output_tokens": 300}, "turn"), ({"due_at": 1.78e9 + 40}, "turn")],
)
def test_a_bare_request_is_a_side_request_if_it_comes_at_once_and_wants_little(fields, kind):
    session = Session()
    session.send(["One."], tools={})
    session.send(["One.", "Yes.", "Two."], tools={})
    session.send(["Name this chat."], system="Be brief.", tools={}, **fields)
    assert session.places()[-1][0] == kind


@pytest.mark.parametrize(("model", "new_tokens"), [(None, pytest.approx(100, abs=20)), ("x", None)])
def test_a_failed_turn_is_not_all_new_and_the_next_says_why_it_has_its_number(model, new_tokens):
    session, said = Session(), [prose(DRAW, 100), STOCK]
    session.send(said[:1], input_tokens=1000, cached_tokens=0)
    failure = Failure(FailureKind.SERVER_ERROR, "Out of memory.")
    session.send([*said, prose(DRAW, 420)], ttft_ms=None, failure=failure, model=model)
    session.send([*said, "Are you there?"], input_tokens=1020, cached_tokens=1000)
    _, failed, after = session.turns()
    assert (failed.turn, failed.new_tokens) == (2, new_tokens)
    assert (after.turn, after.why) == (2, "turn 2 again, as its last try got no answer")


@pytest.mark.parametrize(
    ("first_ms", "ended_ms", "cause"), [(5000, 9000, "head-of-line"), (400, 5000, "queueing")]
)
def test_the_second_request_of_all_names_the_one_that_it_waited_for(first_ms, ended_ms, cause):
    session = Session()
    session.send(["A long one."], ttft_ms=first_ms, e2e_ms=ended_ms, input_tokens=40_000)
    timings = ServerTimings(prefill_ms=100)
    fields = {"due_at": 1.78e9 + 0.5, "ttft_ms": 4600, "e2e_ms": 5000, "input_tokens": 1200}
    session.send(["A short one."], system=SYSTEM[::-1], server=timings, **fields)
    first, second = session.turns()
    assert (second.cause, second.waited_for) == (cause, first.id)
    assert second.why == "waited 4.50 s for turn 1 of conversation 1 (40,000 tokens)"


def test_a_slow_turn_with_no_evidence_is_unexplained_and_unknown_is_null():
    session = Session()
    session.send(["One."], ttft_ms=200)
    session.send(["One.", "Yes.", "Two."], ttft_ms=2500, e2e_ms=2900)
    turn = session.turns()[1]
    assert (turn.cause, turn.cached_tokens, turn.recomputed_tokens) == ("unexplained", None, None)
    assert turn.is_estimate


def test_numbers_stay_as_the_window_slides():
    session = Session()
    for talk in range(4):
        session.send([f"Question {talk}."])
        session.send([f"Question {talk}.", "Yes.", "Why?"])
    assert [(each.conversation, each.turn) for each in session.turns(3)] == [(3, 2), (4, 1), (4, 2)]


@pytest.mark.parametrize("name", ["sk-" + "a1" * 12, "two words", "x" * 65, "\x1b[2J", 7, None])
def test_only_a_name_like_an_identifier_is_recorded(name):
    session = Session()
    session.send(["Hi."], tools={name: "Secret words."})
    assert session.records[0].traits.tool_digests.startswith("?:")


# The cause of the turns that have one, words of their reason, and how many there are.
@pytest.mark.parametrize(
    ("name", "cause", "words", "count"),
    [
        ("healthy-llama+conversation", None, "", 0),
        ("healthy-ollama+ollama-chat", None, "", 0),
        ("healthy-llama+reread", None, "", 0),
        ("healthy-llama+nonce", "unstable-prefix", "the system prompt changed", 23),
        ("healthy-llama+tool-order", "unstable-prefix", "another order", 19),
        ("healthy-llama+pruning", "unstable-prefix", "a tool result", 6),
        ("healthy-llama+moving-document", "unstable-prefix", "text moved", 16),
        ("aider-conversation", "unstable-prefix", "messages[5].content", 5),
        ("healthy-ollama+titles", "cache-eviction", "evicted by a side request", 17),
        ("llama-titles", "cache-eviction", "evicted by a side request", 7),
        ("expire+pauses", "cache-eviction", "expired", 8),
        ("ollama-reload+num-ctx", "model-reload", "num_ctx", 15),
        ("ollama-reload+embed-then-chat", "model-reload", "field-embed", 16),
        ("thinking-dropped+conversation", "no-prefix-cache", "old thinking", 23),
        ("hidden-thinking+shorts", "reasoning", "thought for", 50),
        ("rate-limit+conversation", "retries", "(rate-limit) and was sent again", 10),
        ("grammar+schema", "request-feature", "response_format", 40),
        ("cut+ollama-chat", "context-truncated", "cut the prompt", 14),
        ("long-prefill+mixed-lengths", "head-of-line", "for turn 1 of conversation", 33),
    ],
)
def test_turns_and_findings_agree_on_the_fields_cases(name, cause, words, count):
    path = FIELD / f"{name}.jsonl.gz"
    diagnosis = diagnose_turns(load([path]), Assumptions())
    turns, findings = diagnosis.turns, diagnosis.traffic.groups[0].findings
    lines = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    assert Counter(each.id for each in turns) == Counter(x["id"] for x in lines if "id" in x)
    for turn in turns:
        if turn.recomputed_tokens is not None:
            parts = (turn.cached_tokens, turn.recomputed_tokens, turn.new_tokens)
            assert sum(parts) == turn.input_tokens
            assert min(parts) >= 0
    if cause is None:
        assert {(each.cause, each.recomputed_tokens) for each in turns} == {(None, 0)}
    else:
        assert findings[0].cause == cause
        assert sum(each.cause == cause and words in each.why for each in turns) == count


@pytest.mark.parametrize("name", ["llama-titles", "healthy-llama+nonce", "healthy-llama+pruning"])
def test_estimates_come_near_the_counts_that_were_taken_out(name):
    counted = explain_turns(load([FIELD / f"{name}.jsonl.gz"]))
    blind = load([FIELD / f"{name}.jsonl.gz"])
    del blind.table.columns.numbers["cached_tokens"]
    for truth, turn in zip(counted, explain_turns(blind), strict=True):
        assert turn.is_estimate
        error_tokens = abs(turn.recomputed_tokens - truth.recomputed_tokens)
        assert error_tokens <= 0.05 * truth.input_tokens


def test_the_command_keeps_files_apart_and_gives_the_clients_setting_once(cli, tmp_path):
    session, said = Session(), ["One."]
    for step in range(3):
        fields = {"input_tokens": 1300 + 10 * step, "cached_tokens": 0, "ttft_ms": 800}
        session.send(
            said, system=f"{step}. {SYSTEM}", headers={"user-agent": "claude-cli/2"}, **fields
        )
        said += ["Yes.", f"And {step}?"]
    files = [session.written(tmp_path / name) for name in ("a.jsonl", "b.jsonl")]

    turns = cli("diagnose", *files, "--turns", "--json").json["turns"]
    assert sorted((each["conversation"], each["turn"]) for each in turns) == [
        (conversation, turn) for conversation in (1, 2) for turn in (1, 2, 3)
    ]
    assert turns[-1]["new_tokens"] == 10
    assert turns[-1]["recomputed_tokens"] == 1310

    out = cli("diagnose", files[0], "--turns", "--html", tmp_path / "page.html").out
    table = out[out.index("Turn by turn") : out.index("A typical request")]
    assert max(map(len, table.splitlines())) <= 80
    assert table.count("CLAUDE_CODE_ATTRIBUTION_HEADER=0") == 1
    assert "turn 2 of conversation 1: the system prompt changed" in out
    assert "the system prompt changed" in (tmp_path / "page.html").read_text()


def test_requests_that_all_failed_or_have_no_fingerprints_are_listed_too(cli, tmp_path):
    session = Session()
    session.send(["One."], ttft_ms=None, failure=Failure(FailureKind.AUTH, "No key."))
    session.send(["Two."], ttft_ms=None, hung_up=True, waited_ms=7000)
    turns = cli("diagnose", session.written(tmp_path / "a.jsonl"), "--turns", "--json").json[
        "turns"
    ]
    assert [(each["failure"], each["wait_ms"]) for each in turns] == [
        ("auth", None),
        ("abandoned", 7000),
    ]

    (tmp_path / "b.csv").write_text("ttft_ms,region\n120,eu\n9000,us\n")
    turns = cli("diagnose", "b.csv", "--turns", "--by", "region", "--json").json["turns"]
    assert [(each["wait_ms"], each["cause"]) for each in turns] == [
        (120, None),
        (9000, "unexplained"),
    ]
    assert {each[key] for each in turns for key in ("conversation", "new_tokens")} == {None}


@pytest.mark.parametrize("has_clock", [False, True])
def test_a_clock_behind_shuffled_tools_is_named_and_mended_with_them(has_clock, cli, tmp_path):
    session, said = Session(), ["Fix the parser."]
    tools = [(f"tool{number}", prose(DRAW, 800)) for number in range(5)]
    for step in range(8):
        session.send(
            said,
            system=f"It is 12:{step}. {SYSTEM}" if has_clock else SYSTEM,
            tools=dict(tools[step % 5 :] + tools[: step % 5]),
            input_tokens=2100 + 20 * step,
            cached_tokens=0,
            ttft_ms=800,
            server=ServerTimings(prefill_ms=790),
        )
        said += [STOCK, "continue"]
    result = cli("diagnose", session.written(tmp_path / "run.jsonl"), "--turns", "--json").json
    whys = {turn["why"] for turn in result["turns"][1:]}
    assert whys == {f"{'the system prompt changed, and ' if has_clock else ''}{REORDERED}"}
    (offer,) = (each for each in result["findings"][0]["remedies"] if each["kind"] == "mend")
    assert offer.get("other_mends") == (["changing-text"] if has_clock else None)
