"""A person's first few requests: the table of turns and the findings name the same causes."""

import pytest

from tests.support.one_slot import OneSlot
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.verdicts.turns import diagnose_turns
from ttft.record.record import Failure, FailureKind


def healthy(server, requests):
    talk = server.talk()
    for _ in range(requests):
        server.send(talk.next_body())


def changed_tool(server, requests):
    talk = server.talk()
    for number in range(requests):
        if number == 3:
            talk.tools["task"] = "Use sparingly. " + talk.tools["task"]
        server.send(talk.next_body())


def title(server, requests):
    talk = server.talk()
    for number in range(requests):
        server.send(server.title() if number == 2 else talk.next_body())


def title_first(server, requests):
    """The first turn is sent with the request for a title, and waits for its answer."""
    talk = server.talk()
    server.send(server.title(), answer_ms=6000)
    for number in range(requests - 1):
        server.send(talk.next_body(), at_once=number == 0)


def queued(server, requests):
    """A second person, with the same instructions, asks while the first is being answered."""
    talk, other = server.talk(), server.talk()
    other.system, other.tools = talk.system, talk.tools
    for _ in range(requests - 1):
        server.send(talk.next_body(), answer_ms=4000)
    server.send(other.next_body(), at_once=True)


def behind_a_long_one(server, requests):
    talk = server.talk()
    for _ in range(requests - 2):
        server.send(talk.next_body())
    server.send(talk.next_body(40_000), answer_ms=300)
    server.send(server.talk(system_chars=500, has_tools=False).next_body(), at_once=True)


def alternating(server, requests):
    talks = server.talk(), server.talk()
    for number in range(requests):
        server.send(talks[number % 2].next_body())


def one_after_another(server, requests):
    for number in range(requests):
        if number % 2 == 0:
            talk = server.talk(system_chars=12_000 + 3000 * number)
        server.send(talk.next_body())


def diagnosed(session, requests, tells=("cached",), **traits):
    server = OneSlot(tells, seed=requests, **traits)
    session(server, requests)
    diagnosis = diagnose_turns(server.loaded(), Assumptions())
    return diagnosis.turns, diagnosis.traffic.groups[0], diagnosis.warnings


@pytest.mark.parametrize("tells", [("cached", "prefill"), ("cached",), ()], ids=str)
@pytest.mark.parametrize(
    ("session", "fault"),
    [
        (healthy, None),
        (one_after_another, None),
        (changed_tool, "unstable-prefix"),
        (title, "cache-eviction"),
        (alternating, "cache-eviction"),
        (title_first, "queueing"),
        (queued, "queueing"),
        (behind_a_long_one, "head-of-line"),
    ],
)
def test_the_table_and_the_findings_name_the_same_fault(session, fault, tells):
    due = {None, "long-prompt", "slow-prefill"}
    for requests in (4, 5, 8, 12):
        turns, group, _ = diagnosed(session, requests, tells)
        found = {finding.cause for finding in group.findings} - due
        assert {turn.cause for turn in turns} - due == found
        # With no count and no hit, prompts of one length may not show that they missed.
        cannot_tell = session is alternating and not tells and found == {"unexplained"}
        assert found == {fault} - due or cannot_tell


def test_on_a_slow_server_one_eviction_is_priced_where_it_shows():
    _, group, _ = diagnosed(title, 6, token_ms=8)
    eviction = next(each for each in group.findings if each.cause == "cache-eviction")
    assert (group.percentile, eviction.gain_ms > 1000) == ("p95", True)


def test_an_eviction_within_the_target_is_told_too():
    turns, group, _ = diagnosed(title, 8, token_ms=0.06)
    assert max(turn.wait_ms for turn in turns) < 300
    assert [each.cause for each in group.findings] == ["cache-eviction"]


def test_in_a_long_session_one_eviction_is_a_warning():
    _, group, warnings = diagnosed(title, 90)
    assert not group.findings
    assert any(each.startswith("1 request met cache-eviction") for each in warnings)


def test_a_cache_is_off_only_if_a_turn_missed_it_straight_after_its_last():
    _, group, _ = diagnosed(healthy, 6, has_cache=False)
    assert group.findings[0].cause == "no-prefix-cache"

    _, group, _ = diagnosed(alternating, 6, has_cache=False)
    assert group.findings[0].cause == "cache-eviction"
    assert "more slots" in group.findings[0].fix
    assert "may also be off" in group.findings[0].evidence


@pytest.mark.parametrize("requests", [1, 2, 3, 8])
@pytest.mark.parametrize(("token_ms", "cause"), [(0.3, None), (1, "long-prompt")])
def test_a_cold_first_turn_says_so_and_is_no_finding(requests, token_ms, cause):
    turns, group, _ = diagnosed(healthy, requests, token_ms=token_ms)
    assert turns[0].cause == cause
    assert turns[0].why.startswith("a first turn, with nothing cached yet")
    assert not group.findings
    assert "no single cause" not in group.verdict


@pytest.mark.parametrize("stalled", [[0], [3], range(6)], ids=str)
def test_a_stall_does_not_pass_for_the_reading_of_a_first_turn_or_for_a_queue(stalled):
    def stalling(server, requests):
        talk = server.talk()
        for number in range(requests):
            server.send(talk.next_body(), stall_ms=9000 if number in stalled else 0)

    turns, _, _ = diagnosed(stalling, 6, token_ms=0.1)
    assert {turns[number].cause for number in stalled} <= {"unexplained", "cold-start"}


def test_a_fifth_failed_misses_the_target_however_few_the_requests():
    def failing(server, requests):
        healthy(server, requests)
        last = server.records[-1]
        last.ttft_ms = last.ttfv_ms = None
        last.failure = Failure(FailureKind.SERVER_ERROR, "Out of memory.")

    _, group, warnings = diagnosed(failing, 5, token_ms=0.01)
    assert group.meets_target is False
    assert "With only 4 answered requests, the tail is uncertain." in warnings
