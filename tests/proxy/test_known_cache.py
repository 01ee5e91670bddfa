"""Every turn's figures, from the proxy's records, against a server whose cache is known."""

import random

import httpx
import msgspec
import pytest

from tests.support.bodies import prose
from tests.support.known_cache import ANSWER, PATHS, body_of, known_cache
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.recent import RecentTurns

NO_WAIT_IS_SLOW = Assumptions(target_ms=60_000)


def session(api):
    """Each request's body, its kind and turn, the earlier one that it repeats, and its reason."""
    draw = random.Random(1)
    system, said = prose(draw, 6000), [prose(draw, 300)]
    tools = {name: prose(draw, 900) for name in ("read", "task", "write")}

    def go_on(question="continue"):
        said.extend([ANSWER, question])
        return body_of(api, system, tools, said)

    yield body_of(api, system, tools, said), "turn", 1, None, None
    yield go_on("{x:[1,2];}" * 300), "turn", 2, 0, None
    yield go_on(), "turn", 3, 1, None
    yield go_on(), "turn", 4, 2, None
    tools["task"] = "Use sparingly. " + tools["task"]
    yield go_on(), "turn", 5, 3, "tools changed: the description of `task`"
    yield body_of(api, "Name this chat.", {}, [said[0]]), "side", 1, None, None
    yield go_on(), "turn", 6, 4, "evicted by a side request"
    system = "It is 12:01. " + system
    yield go_on(), "turn", 7, 6, "the system prompt changed"
    tools = dict(reversed(tools.items()))
    yield go_on(), "turn", 8, 7, "the tools came in another order"
    tools["search"] = "Finds text."
    yield go_on(), "turn", 9, 8, "tools changed: `search` added"
    yield body_of(api, system, tools, said), "branch", 9, 9, None
    said[-1] = prose(draw, 1500)
    yield body_of(api, system, tools, said), "branch", 9, 8, None
    yield go_on(), "turn", 10, 11, None


@pytest.mark.parametrize(("api", "block_tokens"), [*zip(PATHS, (16, 128, 1, 1, 1), strict=True)])
def test_every_turn_matches_the_servers_own_log(proxy, stack, api, block_tokens):
    url, counts = stack.enter_context(known_cache(block_tokens))
    running, steps = proxy(url), list(session(api))
    live, recent = [], RecentTurns(assumptions=NO_WAIT_IS_SLOW)
    with httpx.Client(base_url=running.url) as client:
        for number, (body, *_) in enumerate(steps, 1):
            client.post(PATHS[api], json=body).raise_for_status()
            recent.add(running.records(number)[-1])
            live += recent.latest()

    turns = recent.turns()
    assert live == turns  # No later record changed a line.
    for turn, (tokens, cached), step in zip(turns, counts, steps, strict=True):
        _, kind, number, repeated, why = step
        recomputed = counts[repeated][0] - cached if why else 0
        assert (turn.kind, turn.turn, turn.conversation) == (kind, number, 1 + (kind == "side"))
        assert (turn.input_tokens, turn.cached_tokens) == (tokens, cached)
        assert turn.recomputed_tokens == recomputed
        assert turn.new_tokens == tokens - cached - recomputed
        assert turn.why.startswith(why) if why else (turn.why, turn.cause) == (None, None)
        assert not turn.is_estimate
    assert (turns[6].cause, turns[6].evicted_by) == ("cache-eviction", turns[5].id)
    assert (turns[4].cause, turns[4].where) == ("unstable-prefix", "tools")
    assert b"sparingly" not in msgspec.json.encode(running.records(len(steps)))
