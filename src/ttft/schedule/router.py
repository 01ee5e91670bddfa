"""Choosing the replica at which a request should get its first token soonest."""

from collections.abc import Sequence
from typing import NamedTuple

from ttft.schedule.policy import Routing
from ttft.schedule.replica import WORTH_SHARING_TOKENS, Replica, Ticket
from ttft.schedule.wait import WaitLearner

# Predictions this close are a tie, which goes by what is best for later requests.
_TIE = 1.2
# However good its cache, a replica takes no more than twice the idlest one's requests, and these.
_SPARE_REQUESTS = 16
_RECENT_REQUESTS = 2000


class _Offer(NamedTuple):
    replica: Replica
    wait_ms: float
    matched_tokens: float


class Router:
    """Call `choose`, `begin`, `on_first_token` if there is one, and `end`."""

    def __init__(self, replicas: Sequence[Replica], routing: Routing) -> None:
        self.replicas = replicas
        self.learner = WaitLearner()
        self._routing = routing
        self._next_in_turn = 0

    @property
    def minds_caches(self) -> bool:
        return self._routing is Routing.FIRST_TOKEN

    def usable(self, ticket: Ticket) -> list[Replica]:
        """If all are down, any may be back."""
        untried = [replica for replica in self.replicas if replica not in ticket.avoids]
        return [replica for replica in untried if replica.is_up] or untried

    def choose(self, ticket: Ticket, among: Sequence[Replica], now_s: float) -> Replica:
        if len(among) == 1:
            return among[0]
        if not self.minds_caches:
            order = [*self.replicas[self._next_in_turn :], *self.replicas]
            return next(replica for replica in order if replica in among)
        most = 2 * min(len(replica.tickets) for replica in among) + _SPARE_REQUESTS
        offers = [self._offer(ticket, each, now_s) for each in among if len(each.tickets) <= most]
        best_ms = min(offer.wait_ms for offer in offers)
        tied = [offer for offer in offers if offer.wait_ms <= _TIE * best_ms]
        # A prefix stays where it is, and a new one goes where it will evict the least.
        enough = max(offer.matched_tokens for offer in tied) - WORTH_SHARING_TOKENS
        return min(
            (offer.replica for offer in tied if offer.matched_tokens > enough),
            key=lambda replica: (bool(replica.tickets), replica.recent_new_tokens),
        )

    def begin(self, ticket: Ticket, replica: Replica, now_s: float) -> None:
        ticket.replica = replica
        ticket.started_s = now_s
        ticket.matched_tokens, number = replica.match(ticket.outline)
        ticket.matched_number = None if number in replica.numbers_in_flight else number
        ticket.situation = replica.situation(ticket.outline, ticket.matched_tokens, now_s)
        if not ticket.is_streamed:
            ticket.prefilled_s = now_s + self.learner.wait_ms(ticket.situation) / 1000
        replica.take(ticket)
        for each in self.replicas:
            each.recent_new_tokens *= 1 - 1 / _RECENT_REQUESTS
        replica.recent_new_tokens += ticket.outline.tokens - ticket.matched_tokens + 1
        self._next_in_turn = self.replicas.index(replica) + 1

    def on_first_token(self, ticket: Ticket, now_s: float) -> None:
        ticket.prefilled_s = now_s

    def end(
        self, ticket: Ticket, now_s: float, was_answered: bool, cached_share: float | None
    ) -> None:
        """`cached_share` is what the replica reported, of the prompt."""
        replica = ticket.replica
        assert replica
        number = replica.release(ticket)
        if not was_answered:
            replica.forget(number)
            return
        situation = ticket.situation
        if cached_share is not None:
            replica.observe_cache(ticket, cached_share * ticket.outline.tokens)
            uncached = (1 - cached_share) * ticket.outline.tokens
            situation = situation._replace(uncached_tokens=uncached)
        if ticket.is_streamed and ticket.prefilled_s <= now_s:
            waited_ms = (ticket.prefilled_s - ticket.started_s) * 1000
            self.learner.observe(situation, waited_ms)
            replica.observe_pace(waited_ms / max(self.learner.wait_ms(situation), 0.1), now_s)

    def prefill_ms(self, replica: Replica, tokens: float, now_s: float) -> float:
        return replica.pace(now_s) * self.learner.token_ms * tokens

    def _offer(self, ticket: Ticket, replica: Replica, now_s: float) -> _Offer:
        matched_tokens, _ = replica.match(ticket.outline)
        wait_ms = self.learner.wait_ms(replica.situation(ticket.outline, matched_tokens, now_s))
        return _Offer(replica, replica.pace(now_s) * wait_ms, matched_tokens)
