"""The router and the admission queue, over plain numbers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttft.schedule.admission import Admission
from ttft.schedule.policy import MIN_PATIENCE_S, Routing
from ttft.schedule.replica import Outline, Replica, Sharing, Ticket
from ttft.schedule.router import Router


def ticket(*keys, at_s=0.0, priority=0):
    """Each key stands for 500 tokens."""
    return Ticket(Outline(list(keys), [500.0 * n for n in range(1, len(keys) + 1)]), at_s, priority)


def fleet(count, max_in_flight=None, sharing=Sharing.IN_FLIGHT):
    router = Router([Replica() for _ in range(count)], Routing.FIRST_TOKEN)
    for replica in router.replicas:
        replica.sharing = sharing
    return Admission(router, max_in_flight, 1000)


def send(admission, *keys, at_s=0.0):
    admission.add(own := ticket(*keys, at_s=at_s))
    admission.release(at_s)
    return own


def finish(admission, own, after_s=0.1, cached_share=None):
    admission.router.on_first_token(own, own.started_s + after_s)
    admission.end(own, own.started_s + after_s, True, cached_share)


def test_a_prefix_keeps_its_replica_until_the_work_there_outweighs_it():
    admission = fleet(2)
    first = send(admission, "a", "b")
    assert send(admission, "a", "b", 1).replica is first.replica
    send(admission, "a", "b", *range(2, 9))
    assert send(admission, "a", "b", 9).replica is not first.replica


def test_the_rate_is_learnt_and_a_slow_replica_is_shunned_for_a_while():
    admission, places = fleet(2), []
    slow = admission.router.replicas[0]
    for number in range(200):
        own = send(admission, *[number] * (1 + number % 4), at_s=number)
        finish(admission, own, own.outline.tokens * (0.0008 if own.replica is slow else 0.0002))
        places.append(own.replica is slow)
    assert 0 < sum(places[50:]) < 20
    assert admission.router.learner.token_ms == pytest.approx(0.2, rel=0.3)


def test_a_reported_miss_forgets_what_is_older():
    admission = fleet(1)
    for key in "abc":
        finish(admission, send(admission, key))
    finish(admission, send(admission, "b"), cached_share=0.0)
    (replica,) = admission.router.replicas
    assert [replica.match(ticket(key).outline)[0] for key in "abc"] == [0, 500, 500]


def test_a_long_prompt_is_overtaken_until_it_is_overdue():
    admission = fleet(1, max_in_flight=1)
    running, long, now_s = send(admission, 0), send(admission, *"long"), 0
    while long.replica is None:
        short = send(admission, now_s := now_s + 1, at_s=now_s)
        finish(admission, running)
        (running,) = admission.release(now_s)
        assert running is (short if now_s < MIN_PATIENCE_S else long)


def test_a_follower_waits_for_the_leaders_slot_but_not_longer_than_that_is_worth():
    admission = fleet(1, 4, Sharing.AT_THE_END)
    leader, follower, stranger = (send(admission, *keys) for keys in ("ab1", "ab2", "z"))
    assert stranger.replica and not follower.replica
    admission.router.on_first_token(leader, 1.0)
    assert admission.release(1.0) == [] and admission.recheck_s == pytest.approx(1 + 2 / 3)
    assert admission.release(1.7) == [follower]
    finish(admission, leader, 2.0)
    assert send(admission, *"ab3", at_s=2.0).replica  # The leader's slot is free and has it.


@given(
    st.sampled_from(Sharing),
    st.lists(st.tuples(st.text("abc", max_size=4), st.integers(-1, 1), st.integers(0, 3))),
)
def test_every_request_is_released_and_no_replica_is_overfilled(sharing, events):
    admission, running, now_s = fleet(2, 2, sharing), [], 0.0
    for keys, priority, happening in events:
        admission.add(ticket(*keys, at_s=(now_s := now_s + 0.1), priority=priority))
        admission.router.replicas[0].is_up = happening != 0
        if running and happening > 1:
            admission.end(running.pop(0), now_s, happening == 2, 0.5)
        running += admission.release(now_s)
        assert all(len(replica.tickets) <= 2 for replica in admission.router.replicas)
    while admission.waiting or running:
        if running:
            finish(admission, running.pop())
        else:
            now_s = admission.recheck_s if admission.recheck_s < 1e9 else now_s
        running += admission.release(now_s)
        assert running or not admission.waiting or admission.recheck_s < 1e9
