"""Something holds the stream back, so the first token waits for later ones."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.record.table import Table
from ttft.servers.known import gateway_named, server_named
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server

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


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        own="Turn off response buffering in the proxy or gateway in front of the server "
        "(nginx: proxy_buffering off;).",
        hosted="Turn off response buffering in any gateway of yours, and choose the provider's "
        "asynchronous content filter if it has one.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, buffering = price.seen, price.seen.buffering
    text = (
        f"{buffering.first_clump_tokens} of an answer's {buffering.answer_tokens} tokens arrived "
        "at once, so the first waits for later ones to be generated."
    )
    remedies = _remedies(seen.server)
    if buffering.by_compressor:
        text += " Without gzip the same answer streamed."
        remedies = [_DO_NOT_COMPRESS]
    if not seen.server.is_hosted and (gateway := gateway_named(seen.info.server.server_header)):
        remedies = gateway.remedies(Lever.STREAM_THROUGH) or remedies
    yield price.held_back.claim(text, remedies)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if traffic.hides_decoding and np.median(traffic.wait_ms) > traffic.target_ms:
        text = (
            "Answers arrive in one piece, so the first token waits for the last. A doctor's "
            "--profile would tell what that costs."
        )
        yield Claim(text, _whole_answer_remedies(traffic, traffic.table))
    met = traffic.affected_by(traffic.ledger.spent_ms("held back"))
    if met is None:
        return
    if met.median("held_ms") > 0:
        text = f"{met.who} have their first token held in the application, typically {met.usual}."
        yield met.claim(text, [_PASS_TOKENS_ON], why="application")
    elif met.median("later_gap_ms") > 0:
        text = (
            f"{met.who} get their answer in blocks, of about {met.median('tokens_with_first'):.0f} "
            f"tokens. The first waits typically {met.usual} for its block to fill."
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
        "`ttft doctor URL --behind ENGINE` tells which hop.",
        hosted="Choose the provider's asynchronous content filter if it has one, and turn off "
        "output guardrails and buffering in any gateway of yours.",
    )


def _whole_answer_remedies(traffic: Traffic, table: Table) -> list[Remedy]:
    remedies = [_ASK_FOR_A_STREAM, *_holder_remedies(traffic)]
    if table.has_feature("tools").mean() > 0.5:
        remedies.insert(1, _TOOL_CALLS)
    return remedies


CAUSE = Cause("buffering", _in_probes, _in_traffic, is_waste=True)
