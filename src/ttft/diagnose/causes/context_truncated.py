"""The server silently cut the prompt to its context."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.servers.remedy import Lever


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    asked, context_tokens = seen.examination.reference, seen.info.server.context_tokens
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
    power_of_two = 1 << (needed_tokens - 1).bit_length()
    remedies = remedies_for(
        seen.server,
        Lever.CONTEXT,
        power_of_two,
        own=f"Raise the server's context length to {power_of_two} tokens.",
        hosted=f"Choose a model with a context of {power_of_two} tokens, or shorten the prompt.",
    )
    yield Claim(text, remedies)


CAUSE = Cause("context-truncated", _in_probes, is_beside_the_reference=True)
