"""Something holds the stream back, so the first token waits for later ones."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.known import gateway_named
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server

_ASK_FOR_A_STREAM = Advice("Ask for a stream.")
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
    remedies = [_ASK_FOR_A_STREAM, *_remedies(traffic.server)]
    if traffic.hides_decoding and np.median(traffic.wait_ms) > traffic.target_ms:
        text = (
            "Answers arrive in one piece, so the first token waits for the last. A doctor's "
            "--profile would tell what that costs."
        )
        yield Claim(text, remedies)
    met = traffic.affected_by(traffic.ledger.spent_ms("held back"))
    if met and met.median("held_ms") > 0:
        text = (
            f"{met.who} have their first token held in the application, typically for {met.usual}."
        )
        yield met.claim(text, [_PASS_TOKENS_ON])
    elif met:
        text = f"{met.who} get their answer in one piece, after typically {met.usual} of decoding."
        yield met.claim(text, remedies)


CAUSE = Cause("buffering", _in_probes, _in_traffic, is_waste=True)
