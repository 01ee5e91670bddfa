"""The server silently cut the prompt to its context."""

from collections.abc import Iterator

from ttft.apis.tokens import BYTES_PER_TOKEN
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.misses import Miss
from ttft.record.run import ServerFacts
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server

_LEAST_CUT_REQUESTS = 2  # One odd count may be a template that drops an old message.
_ROOM_FACTOR = 1.25  # For the answer, and for text that takes more tokens than most.


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    asked, context_tokens = seen.examination.reference, seen.facts.context_tokens
    needed_tokens = asked.input_tokens + asked.output_tokens
    if record := seen.truncated:
        sent_tokens = record.planned_input_tokens or 0
        needed_tokens = max(needed_tokens, sent_tokens)
        text = (
            f"Of a prompt of about {sent_tokens:,} tokens the server read {record.input_tokens:,}, "
            "and gave no error."
        )
    elif seen.server.truncates_silently and context_tokens and asked.input_tokens > context_tokens:
        text = (
            f"{seen.server.name} cuts a prompt to its context of {context_tokens:,} tokens, "
            "without an error."
        )
    else:
        return
    text += " The answer ignores the rest, and a cut that moves defeats the prefix cache."
    yield Claim(text, _remedies(seen.server, needed_tokens, seen.facts))


def _remedies(server: Server, needed_tokens: int, facts: ServerFacts | None = None) -> list[Remedy]:
    power_of_two = 1 << (needed_tokens - 1).bit_length()
    return remedies_for(
        server,
        Lever.CONTEXT,
        power_of_two,
        own=f"Raise the server's context length to {power_of_two} tokens.",
        hosted=f"Choose a model with a context of {power_of_two} tokens, or shorten the prompt.",
        facts=facts,
    )


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    cut = traffic.table.where(traffic.gathered(lambda at: at.was_cut) > 0)
    if len(cut) < _LEAST_CUT_REQUESTS:
        return
    sent_tokens = round(float(cut["prompt_bytes"].max()) / BYTES_PER_TOKEN)
    text = (
        f"In {len(cut):,} of {len(traffic.table):,} requests the server read less than was sent, "
        f"and gave no error. It read at most {cut['input_tokens'].max():,.0f} tokens of prompts as "
        f"long as {sent_tokens:,}. The answer ignores the rest."
    )
    if met := traffic.misses(Miss.TRUNCATED):
        text += f" The cut keeps moving, so the cache misses. That typically costs {met.usual}."
    remedies = _remedies(traffic.server, round(_ROOM_FACTOR * sent_tokens))
    if "num_ctx=" in (cut.labels("options").commonest() or ""):
        remedies = [Advice("The client sets num_ctx, which overrides the server: raise it there.")]
    yield Claim(text, remedies)


CAUSE = Cause(
    "context-truncated",
    _in_probes,
    _in_traffic,
    is_beside_the_reference=True,
    is_gravest=True,
    summary="Long prompts are silently cut",
)
