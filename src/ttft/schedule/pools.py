"""Choosing among engines, some of which may be kept for long prompts."""

from collections.abc import Sequence

from ttft.schedule.policy import Routing
from ttft.schedule.replica import Replica, Ticket
from ttft.schedule.router import Router

# So few new tokens fit in about one step, and hold up no answer for longer than that.
SHORT_TOKENS = 128
MOSTLY_CACHED_SHARE = 0.75


class Pools:
    """Without prefill workers, the decoders are plain replicas. Any engine can do either job."""

    def __init__(
        self, prefillers: Sequence[Replica], decoders: Sequence[Replica], routing: Routing
    ) -> None:
        self._prefill = Router(prefillers, routing)
        self._decode = Router(decoders, routing)
        self._prefillers = set(prefillers)

    def begin(self, ticket: Ticket, now_s: float) -> Replica:
        """Where the prompt is computed. Needs an engine that is up."""
        prefillers, decoders = _up(self._prefill), _up(self._decode)
        replica = self._decode.choose(ticket, decoders, now_s) if decoders else None
        if replica is None or (prefillers and not _skips_the_hop(ticket, replica)):
            replica = self._prefill.choose(ticket, prefillers, now_s)
        self._router(replica).begin(ticket, replica, now_s)
        return replica

    def hands_over(self, replica: Replica) -> bool:
        return replica in self._prefillers and bool(_up(self._decode))

    def take_over(self, ticket: Ticket, now_s: float) -> Replica:
        """Where an answer that comes with its state goes on: no cache matters, only the load."""
        among = _up(self._decode) or _up(self._prefill)
        replica = min(among, key=lambda each: (len(each.tickets), each.recent_new_tokens))
        ticket.is_streamed = False  # So that its wait teaches the router nothing about prefill.
        self._router(replica).begin(ticket, replica, now_s)
        self.on_first_token(ticket, now_s)
        return replica

    def on_first_token(self, ticket: Ticket, now_s: float) -> None:
        self._router(ticket.replica).on_first_token(ticket, now_s)

    def end(
        self, ticket: Ticket, now_s: float, was_answered: bool, cached_share: float | None
    ) -> None:
        self._router(ticket.replica).end(ticket, now_s, was_answered, cached_share)

    def _router(self, replica: Replica | None) -> Router:
        return self._prefill if replica in self._prefillers else self._decode


def worker_names(prefillers: int, decoders: int) -> list[str]:
    kinds = (("prefill", prefillers), ("decode" if prefillers else "replica", decoders))
    return [f"{kind}-{number + 1}" for kind, count in kinds for number in range(count)]


def _up(router: Router) -> list[Replica]:
    return [replica for replica in router.replicas if replica.is_up]


def _skips_the_hop(ticket: Ticket, decoder: Replica) -> bool:
    tokens = ticket.outline.tokens
    cached_tokens = decoder.trust * decoder.match(ticket.outline)[0]
    return tokens - cached_tokens <= SHORT_TOKENS or cached_tokens >= MOSTLY_CACHED_SHARE * tokens
