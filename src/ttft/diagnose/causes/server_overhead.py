"""Time inside the server, but outside the queue and the prefill that it reports."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.at_server import AtServer
from ttft.diagnose.traffic.books import Traffic
from ttft.record.stats import Floats
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration


def remedies(server: Server) -> list[Remedy]:
    advice = (
        "Look at the server's front end (templating, tokenising, loading images) and at any "
        "gateway before it, and see that they have a core to spare. `ttft doctor URL --behind "
        "ENGINE` tells a gateway's part from the engine's."
    )
    return remedies_for(server, Lever.LESS_OVERHEAD, own=advice)


def _in_probes(price: Price) -> Iterator[Claim]:
    floor = price.floor
    if floor.is_large and floor.is_inside_server:
        text = (
            f"By its own clock, the server spends {duration(floor.inside_server_ms)} on a tiny "
            "prompt outside its queue, prefill and decoding."
        )
        yield Claim(text, remedies(price.seen.server), gain_ms=floor.inside_server_ms)
    elif floor.is_large and floor.is_before_engine:
        text = (
            f"A tiny prompt waits {duration(price.seen.samples.tiny_wait_ms)}, yet the server's "
            f"metrics show {duration(price.seen.examination.engine_ms or 0.0)} of queue and "
            "prefill. The rest is spent in its front end, or in a gateway before it."
        )
        blocking = Advice(
            "See what the front end does on each request (`py-spy dump` shows it). It may wait on "
            "the network, as for a chat template from a model hub: serve from a local folder or "
            "with HF_HUB_OFFLINE=1, and try a newer release. `--behind` tells a gateway's part."
        )
        settings = price.seen.server.remedies(Lever.LESS_OVERHEAD)
        yield Claim(text, [blocking, *settings], gain_ms=floor.before_engine_ms)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if not (met := traffic.affected_by(traffic.ledger.spent_ms("server overhead", "tokenise"))):
        return
    at = traffic.busiest
    figures = "queue and prefill figures" if at.visits.tells_queue else "prefill figure"
    text = (
        f"{met.who} typically spend {met.usual} inside the server, or in a gateway before it, "
        f"outside its own {figures}. It is not the network, which was measured apart."
    )
    if met.median("tokenize_ms") > met.usual_ms / 2:
        text = f"{met.who} typically spend {met.usual} being tokenised, as the server reports."
    elif traffic.gathered(_behind_a_step_ms).sum() > met.costs_ms.sum() / 2:
        text += (
            " Most came while another prompt was being prefilled: an engine takes in requests only "
            "between its steps, and reports that wait nowhere."
        )
        advice = "Make the engine's steps shorter, with a smaller budget of tokens for each."
        shorter_steps = remedies_for(at.server, Lever.SHORT_PROMPTS_FIRST, own=advice)
        yield met.claim(text, shorter_steps, why="between-steps")
        return
    yield met.claim(text, remedies(at.server))


def _behind_a_step_ms(at: AtServer) -> Floats | float:
    timeline = at.visits.timeline
    if timeline is None or not timeline.has_none_ahead.any():
        return 0.0
    alone_ms = np.median(at.time.overhead_ms[timeline.has_none_ahead])
    return np.where(timeline.has_none_ahead, 0, np.maximum(at.time.overhead_ms - alone_ms, 0))


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    outside = "in the server, outside its own queue and prefill figures"
    if outlier := fleet.outlier_in(Differs.OVERHEAD):
        text = f"It spends {duration(outlier.own.overhead_ms)} {outside}."
        yield outlier.claim(text, remedies(fleet.server))
    if fleet.shows_overhead:
        overhead_ms = fleet.usual.overhead_ms
        text = f"The mean request spends {duration(overhead_ms)} {outside}."
        yield Claim(text, remedies(fleet.server), gain_ms=fleet.usual_share * overhead_ms)


CAUSE = Cause(
    "server-overhead",
    in_metrics=_in_metrics,
    in_probes=_in_probes,
    in_traffic=_in_traffic,
    summary="The server spends time outside the model",
)
