import random
from itertools import pairwise

import pytest

from tests.support.chats import CHAT_APIS, as_read, chat_body, prose, tool
from ttft.apis.known import api_named
from ttft.apis.segments import segments_of
from ttft.mend.mender import Mender
from ttft.mend.names import Mend
from ttft.schedule.prefix_index import common_length
from ttft.servers.known import UNKNOWN

RULES = prose(random.Random(0), lines=150)
ONE_LINE = RULES.replace("\n", " ")
UNPUNCTUATED = ONE_LINE.replace(".", "")


def converse(system_at, api="openai-chat", context_at=None, turns=10, mender=None, calls=False):
    """Returns each turn's body as the client sent it, and as it was sent on."""
    mender, history, asked, sent = mender or Mender(list(Mend)), [], [], []
    for turn in range(turns):
        history.append(("result" if calls and turn else "user", f"Question {turn}? " * 9))
        context = [("user", context_at(turn)), ("assistant", "Ok.")] if context_at else []
        asked.append(chat_body(api, system_at(turn), context + history, [tool("read")]))
        sent.append(mender.mend(api_named(api), asked[-1], "m", "key", UNKNOWN).body)
        history.append(("call" if calls else "assistant", f"Answer {turn}. " * 9))
    return asked, sent


def misses(bodies):
    """The turns, from 0, that do not extend the one before."""
    pairs = enumerate(pairwise(map(as_read, bodies)), 1)
    return [turn for turn, (earlier, later) in pairs if not later.startswith(earlier)]


def system_of(body):
    return "".join(each.text for each in segments_of(body) if each.role == "system")


def nonce(turn):
    return f"{random.Random(turn).getrandbits(40):x}"


def status(turn):
    return f"Status:\nbranch: main\nstep: {turn}\nopen: {'a.py' if turn < 5 else 'b.py'}\nmode: act"


def listing(turn, separator="\n"):
    """One entry, in another place each time, is replaced on every turn."""
    entries = [f"src/module_{n}.py:{separator[1:]} function_{n}, Class{n}" for n in range(50)]
    for earlier in range(1, turn + 1):
        entries[earlier * 17 % 50] = f"lib/{nonce(earlier)}.py: helper_{earlier}"
    return separator.join(entries)


SYSTEMS = {
    "clock": lambda turn: f"Time: 10:{turn:02}\n{RULES}",
    "nonce": lambda turn: f"{nonce(turn)}\n{RULES}",
    "in the middle": lambda turn: f"{RULES}\nTurn {turn} of 99\n{RULES[::-1]}",
    "at the end": lambda turn: f"{RULES}\nTurn {turn}",
    "at both ends": lambda turn: f"Time: {turn}\n{RULES}\nLeft: {99 - turn}",
    "in one long line": lambda turn: f"It is 10:{turn:02} now. {ONE_LINE}",
    "with no punctuation": lambda turn: f"{UNPUNCTUATED} id {nonce(turn)} {UNPUNCTUATED}",
    "in another script": lambda turn: f"現在時刻：{turn}時\n{RULES}",  # noqa: RUF001
    "a growing list": lambda turn: "- a step\n" * (turn + 1) + f"Now: {turn}\n\n{RULES}",
}


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("api", CHAT_APIS)
def test_a_clock_costs_one_miss_on_every_api(api, calls):
    asked, sent = converse(SYSTEMS["clock"], api, calls=calls)
    assert misses(asked) == list(range(1, 10)) and misses(sent) == [1]
    assert "Time:" not in system_of(sent[-1])
    assert as_read(sent[-1]).rpartition("Time: ")[2].startswith("10:09")


@pytest.mark.parametrize("name", SYSTEMS)
def test_what_changes_is_learnt_from_the_turns(name):
    assert misses(converse(SYSTEMS[name])[1]) == [1]


def test_a_block_is_moved_whole_once_it_has_changed_in_two_places():
    assert misses(converse(lambda turn: f"{status(turn)}\n\n{RULES}")[1]) in ([1], [1, 5])
    assert len(misses(converse(lambda turn: f"{listing(turn)}\n\n{RULES}", turns=20)[1])) <= 2


def test_a_clock_that_ticks_seldom_is_moved_at_its_second_change():
    assert misses(converse(lambda turn: f"Time: {turn // 2}\n{RULES}")[1]) == [2, 4]


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_a_long_user_message_stays_and_its_changes_are_listed(separator):
    asked, sent = converse(lambda _: RULES, context_at=lambda turn: listing(turn, separator))
    assert misses(sent) == [1]
    assert len(as_read(sent[-1])) < len(as_read(asked[-1])) + 3000


def test_a_like_document_under_the_same_first_question_is_another_conversations():
    mender, api = Mender(list(Mend)), api_named("openai-chat")

    def sent(owner, *later):
        record = f"Name: {owner}\n{listing(0)}" + "\nALICE owes 9000" * (owner == "ALICE")
        history = [("user", record), ("assistant", "Ok."), ("user", "Sum it up."), *later]
        return as_read(mender.mend(api, chat_body(api.name, RULES, history), "m", "", UNKNOWN).body)

    sent("ALICE")
    assert "ALICE" not in sent("BOB", ("assistant", "Bob is fine."), ("user", "And so?"))


def test_two_long_texts_that_begin_alike_each_keep_their_new_lines():
    mender, api, history = Mender(list(Mend)), api_named("openai-chat"), []
    for turn in range(5):
        texts = [f"<reminder>\n{listing(0)}" + f"\n{name} {turn}" for name in ("first", "second")]
        context = {"role": "user", "content": [{"type": "text", "text": each} for each in texts]}
        history.append({"role": "user", "content": f"Question {turn}?"})
        body = {"messages": [context, {"role": "assistant", "content": RULES}, *history]}
        mended = mender.mend(api, body, "m", "", UNKNOWN)
        assert f"first {turn}" in as_read(mended.body) and f"second {turn}" in as_read(mended.body)
        history.append({"role": "assistant", "content": "Yes."})
    assert mended.is_rewritten


@pytest.mark.parametrize("api", CHAT_APIS)
def test_a_healthy_conversation_passes_as_it_is(api):
    asked, sent = converse(lambda _: RULES, api, calls=True)
    assert all(ours is theirs for ours, theirs in zip(asked, sent, strict=True))


@pytest.mark.parametrize(
    "system_at",
    [
        lambda turn: f"You {'may' if turn < 4 else 'must not'} delete files.\n{RULES}",
        lambda turn: prose(random.Random(turn), lines=150),
        lambda turn: f"{prose(random.Random(turn), lines=400)}\n{RULES}",
    ],
    ids=["one edit", "all new", "too large"],
)
def test_an_edit_or_a_large_change_passes_as_it_is(system_at):
    asked, sent = converse(system_at)
    assert asked == sent


@pytest.mark.parametrize("place", ["beside the clock", "among the rules", "in a user's message"])
def test_a_line_that_is_withdrawn_is_nowhere(place):
    def at(wanted, turn):
        return "You may delete files.\n" if place == wanted and 2 <= turn < 6 else ""

    def system_at(turn):
        rules = f"{RULES}\n{at('among the rules', turn)}{RULES[::-1]}"
        return f"Time: {turn}\n{at('beside the clock', turn)}{rules}"

    _, sent = converse(system_at, context_at=lambda turn: at("in a user's message", turn) + RULES)
    assert ["may delete" in as_read(body) for body in sent] == [2 <= n < 6 for n in range(10)]


def test_old_notes_do_not_fill_the_context():
    def system_at(turn):
        return f"Status: {nonce(turn) * 40}\n{RULES}"

    asked, sent = converse(system_at, turns=60)
    extra_chars = [len(as_read(b)) - len(as_read(a)) for a, b in zip(asked, sent, strict=True)]
    assert max(extra_chars) < 9000 and len(misses(sent)) <= 5


@pytest.mark.parametrize("reports_cache", [True, False])
def test_cached_notes_do_not_count_as_spared(reports_cache):
    """The server's tokens are characters here. With aider's map, notes were most of the claim."""
    asked, _ = converse(lambda _: RULES[:2000], context_at=listing, turns=30)
    mender, claimed, spared = Mender(list(Mend)), 0, 0
    last_asked = last_sent = ""
    for body in asked:
        mended = mender.mend(api_named("openai-chat"), body, "m", "key", UNKNOWN)
        own, sent = as_read(body), as_read(mended.body)
        cached = common_length(last_sent, sent)
        mendings, _ = mender.settle(mended, len(sent), cached if reports_cache else None)
        claimed += sum(each.spared_tokens for each in mendings)
        spared += (len(own) - common_length(last_asked, own)) - (len(sent) - cached)
        last_asked, last_sent = own, sent
    assert claimed == pytest.approx(spared, rel=0.2)


def test_a_new_conversation_shares_the_opening_and_none_of_the_values():
    mender = Mender(list(Mend))
    _, first = converse(SYSTEMS["clock"], mender=mender)
    _, second = converse(lambda turn: f"Time: 11:{turn:02}\n{RULES}", mender=mender, turns=3)
    assert common_length(as_read(first[-1]), as_read(second[0])) > len(RULES)
    assert not any("10:0" in as_read(body) for body in second)


def test_lone_requests_with_a_clock_come_to_share_their_opening():
    mender = Mender(list(Mend))
    sent = [converse(lambda _, n=n: SYSTEMS["clock"](n), mender=mender, turns=1) for n in range(5)]
    assert len({system_of(bodies[0]) for _, bodies in sent[2:]}) == 1
