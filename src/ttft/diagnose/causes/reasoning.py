"""The model thinks before it answers: a choice, with a price."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.known import UNKNOWN, server_of_model
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server
from ttft.units import counted, duration

_A_CHOICE = Advice(
    "This is a choice: thinking buys better answers. Turn it down only where a quick start "
    "matters more."
)


def _remedies(server: Server, model: str | None) -> list[Remedy]:
    advice = 'Lower "reasoning_effort", or use a model that does not think.'
    return [_A_CHOICE, *remedies_for(server, Lever.THINKING_OFF, own=advice, model=model or "")]


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, thinking, gain = price.seen, price.seen.thinking, price.thinking
    sentences = []
    if price.own and price.own.thinking_ms:
        unseen = "" if price.own.open_thinking_ms else " unseen"
        sentences.append(f"On your request the model thinks{unseen} for {duration(gain.ms)}.")
    elif thinking.tokens:
        sentences.append(
            f"The model thinks{' unseen' if thinking.is_hidden else ''} for "
            f"{'at least' if thinking.is_lower_bound else 'about'} "
            f"{counted(thinking.tokens, 'token')} before it answers a simple question; a hard one "
            "takes longer."
        )
    if less := seen.own and seen.own.less_thinking:
        sentences.append(
            f"With thinking turned down, a request of yours takes {duration(less.without_ms)} "
            f"instead of {duration(less.with_ms)}."
        )
        gain = less.cost
    maker = server_of_model(seen.info.model or "") if seen.server is UNKNOWN else None
    yield gain.claim(" ".join(sentences), _remedies(maker or seen.server, seen.info.model))


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("thinking")):
        text = f"{met.who} think before answering, typically for {met.usual}."
        yield met.claim(text, _remedies(traffic.server, traffic.table.labels("model").commonest()))


CAUSE = Cause("reasoning", _in_probes, _in_traffic, summary="The model thinks before it answers")
