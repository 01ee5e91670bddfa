"""The model thinks before it answers: a choice, with a price."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server
from ttft.units import counted

_A_CHOICE = Advice(
    "This is a choice: thinking buys better answers. Turn it down only where a quick start "
    "matters more."
)


def _remedies(server: Server, model: str | None) -> list[Remedy]:
    advice = 'Lower "reasoning_effort", or use a model that does not think.'
    return [_A_CHOICE, *remedies_for(server, Lever.THINKING_OFF, own=advice, model=model or "")]


def _in_probes(price: Price) -> Iterator[Claim]:
    thinking = price.seen.thinking
    text = (
        f"The model thinks{' unseen' if thinking.is_hidden else ''} for "
        f"{'at least' if thinking.is_lower_bound else 'about'} {counted(thinking.tokens, 'token')} "
        "before it answers a simple question; a hard one takes longer."
    )
    yield price.thinking.claim(text, _remedies(price.seen.server, price.seen.info.model))


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("thinking")):
        text = f"{met.who} think before answering, typically for {met.usual}."
        yield met.claim(text, _remedies(traffic.server, traffic.table.labels("model").commonest()))


CAUSE = Cause("reasoning", _in_probes, _in_traffic)
