from ttft.schedule.policy import Routing
from ttft.schedule.pools import Pools
from ttft.schedule.replica import Outline, Replica, Ticket


def ticket(*blocks):
    return Ticket(Outline(list(blocks), [100.0 * (n + 1) for n in range(len(blocks))]), 0.0)


def pools():
    prefill, *decoders = Replica(), Replica(), Replica()
    return Pools([prefill], decoders, Routing.FIRST_TOKEN), prefill, decoders


def test_short_and_mostly_cached_prompts_skip_the_hop():
    fleet, prefill, decoders = pools()
    assert fleet.begin(ticket(*range(10)), 0) is prefill and fleet.hands_over(prefill)
    home = fleet.take_over(ticket(*range(10)), 0)
    assert fleet.begin(ticket(*range(13)), 0) is home and not fleet.hands_over(home)
    assert fleet.begin(ticket(*range(5), *range(20, 25)), 0) is prefill
    assert fleet.begin(ticket(99), 0) in decoders


def test_answers_go_to_the_idlest_decoder():
    fleet, _, decoders = pools()
    assert {fleet.take_over(ticket(1, 2), 0) for _ in range(2)} == set(decoders)


def test_either_pool_stands_in_for_the_other():
    fleet, prefill, decoders = pools()
    prefill.is_up = False
    assert fleet.begin(ticket(1, 2, 3), 0) in decoders
    prefill.is_up, decoders[0].is_up, decoders[1].is_up = True, False, False
    assert fleet.begin(ticket(9), 0) is prefill and not fleet.hands_over(prefill)
