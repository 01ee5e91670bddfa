"""Something holds the stream back, so the first token waits for later ones."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.answer import Holding
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.record.table import Table
from ttft.servers.known import server_named
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.units import duration

_ASK_FOR_A_STREAM = Advice("Ask for a stream, if the client does not.")
_TOOL_CALLS = Advice(
    "These requests offer tools, and some servers hold an answer until they have parsed a whole "
    "call: if only such answers come whole, use a server or version that streams calls."
)
_DO_NOT_COMPRESS = Advice(
    "Stop the proxy or middleware from compressing text/event-stream, or send "
    "`Accept-Encoding: identity`."
)
_PASS_TOKENS_ON = Advice(
    "Pass each token on as it comes: return a streaming response, and keep compression and "
    "body-reading middleware off this route."
)
_SUSPECTS = {
    Holding.WHOLE: (
        "an output guardrail or filter that reads the whole answer first, a gateway that calls "
        "the model without streaming, or a proxy that buffers responses"
    ),
    Holding.BLOCKS: (
        "a content filter or guardrail that checks output a block at a time (choose its "
        "asynchronous mode), or a proxy's buffer"
    ),
    Holding.TIMER: (
        "an output batcher or flush interval, in the server or a gateway, and set it to 0 or "
        "have it pass the first token at once"
    ),
}
_WHICH_HOP = "`--behind URL` tells which hop holds the stream."


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, buffering = price.seen, price.seen.buffering
    if buffering.kind is None or not price.held_back.ms:
        return
    tokens = buffering.first_clump_tokens
    match buffering.kind:
        case Holding.WHOLE:
            text = (
                f"All {tokens} tokens of an answer arrived at once: the first waits for the last."
            )
        case Holding.BLOCKS:
            text = (
                f"Output comes in blocks of about {tokens} tokens: the first waits for its block."
            )
        case Holding.TIMER:
            text = (
                f"Tokens come in groups, every {duration(buffering.period_ms)} or so, and a timer "
                f"holds the first for about {duration(price.held_back.ms)}."
            )
    gateway, streams_behind = seen.gateway, seen.hop.streams_live if seen.hop else None
    suspects = _SUSPECTS[buffering.kind]
    if streams_behind is not None:
        text += " The next hop streams live." if streams_behind else " The next hop holds it too."
    if buffering.by_compressor:
        text += " Without gzip the same answer streamed."
    remedies: list[Remedy] = []
    if gateway and streams_behind is not False and not seen.server.is_hosted:
        remedies += gateway.remedies(Lever.STREAM_THROUGH)
    if buffering.by_compressor:
        remedies = remedies or [_DO_NOT_COMPRESS]
    elif streams_behind:
        remedies = remedies or [Advice(f"In this hop, look for {suspects}.")]
    else:
        # A gateway that signs the answer may only be passing on what was held behind it.
        note = "" if seen.hop or seen.server.is_hosted else _WHICH_HOP
        remedies.append(Advice(f"Look for {suspects}.", note=note))
    yield Claim(text, remedies, gain_ms=price.held_back.ms, why=buffering.kind.value)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if traffic.hides_decoding and np.median(traffic.wait_ms) > traffic.target_ms:
        text = (
            "Answers arrive in one piece, so the first token waits for the last. To see what "
            "that costs, pass the `--profile` that `ttft doctor` writes."
        )
        yield Claim(text, _whole_answer_remedies(traffic, traffic.table))
    held_ms = traffic.ledger.spent_ms("held back")
    met = traffic.affected_by(np.where(traffic.is_side_request, 0, held_ms))
    if met is None:
        return
    if met.median("held_ms") > 0:
        text = f"{met.who} have their first token held in the application, typically {met.usual}."
        yield met.claim(text, [_PASS_TOKENS_ON], why="application")
    elif met.median("later_gap_ms") > 0:
        text = (
            f"{met.who} get their answer in blocks of about {met.median('tokens_with_first'):.0f} "
            f"tokens. The first token typically waits {met.usual} for its block to fill."
        )
        yield met.claim(text, _holder_remedies(traffic), why="blocks")
    else:
        text = f"{met.who} get their answer in one piece, after typically {met.usual} of decoding."
        yield met.claim(text, _whole_answer_remedies(traffic, met.table), why="whole")


def _holder_remedies(traffic: Traffic) -> list[Remedy]:
    gateway = server_named(traffic.table.labels("gateway").commonest())
    return gateway.remedies(Lever.STREAM_THROUGH) or remedies_for(
        traffic.server,
        own="Find what holds the stream: a content filter or guardrail that reads the output, a "
        "proxy that buffers or compresses, or the server's own stream interval. "
        "`ttft doctor URL --behind ENGINE` shows which hop it is.",
        hosted="Choose the provider's asynchronous content filter if it has one, and turn off "
        "output guardrails and buffering in any gateway of yours.",
    )


def _whole_answer_remedies(traffic: Traffic, table: Table) -> list[Remedy]:
    remedies = [_ASK_FOR_A_STREAM, *_holder_remedies(traffic)]
    if table.has_feature("tools").mean() > 0.5:
        remedies.insert(1, _TOOL_CALLS)
    return remedies


CAUSE = Cause(
    "buffering", _in_probes, _in_traffic, is_waste=True, summary="Something holds the stream back"
)
