"""The model had to load, or to warm up, before it could answer."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes import model_reload
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.record.run import ServerFacts
from ttft.record.table import Column
from ttft.servers.remedy import Advice, Lever, Remedy, RequestField
from ttft.servers.server import Server
from ttft.units import duration

_KEEP_AWAKE = Advice(
    "Send a tiny request more often than that, or turn off the GPU's power saving. On a Mac, "
    "update the server: macOS takes back an idle GPU's memory, which newer llama.cpp prevents."
)


def _remedies(server: Server, facts: ServerFacts | None = None) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.KEEP_LOADED,
        own="Keep the model loaded, and send a warm-up request before users arrive.",
        hosted="Send a tiny request ahead of the user's, or choose an always-on model.",
        facts=facts,
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    if price.floor.load.ms:
        text = f"The server reports {duration(price.floor.load.ms)} of loading on every request."
        yield price.floor.load.claim(text, _remedies(seen.server, seen.facts), why="every-request")
    spikes = seen.samples.spikes
    if spikes.is_first_time_only:
        lengths = ", ".join(str(spike.tokens) for spike in sorted(spikes.extras_ms))
        text = (
            f"The first prompt of a new length waits about {duration(spikes.usual_extra_ms)} "
            f"longer than later ones as long (seen at {lengths} tokens). An engine does "
            "that when it compiles or tunes kernels for each new shape."
        )
        advice = Advice(
            "Before users arrive, warm the server up with prompts of all lengths, or compile its "
            "kernels ahead. Keep its compile cache across restarts."
        )
        yield Claim(text, [advice], gain_ms=spikes.usual_extra_ms, why="new-lengths")
    if seen.cold_start is None:
        return
    warm_ms, facts = seen.samples.tiny_wait_ms, seen.info.server
    text = (
        f"The first request took {duration(warm_ms + seen.cold_start.ms)}, "
        f"later ones {duration(warm_ms)}."
    )
    if facts.was_loaded is False:
        text += " The model was not loaded."
    if facts.unloads_after_s is not None:
        text += f" It unloads again after {facts.unloads_after_s / 60:.3g} idle minutes."
    claim = seen.cold_start.claim(text, _remedies(seen.server, facts))
    claim.unless = [model_reload.CAUSE.name]  # That is the same load, and it comes again.
    yield claim


def costs_ms(traffic: Traffic) -> Column:
    loading_ms = np.where(model_reload.is_provoked(traffic), 0, model_reload.loading_ms(traffic))
    return loading_ms + traffic.gathered(lambda at: at.time.cold_ms)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if not (met := traffic.affected_by(costs_ms(traffic))):
        return
    pause_ms = min(at.time.cold_after_ms for at in traffic.servers)
    after = f" after {duration(pause_ms)} or more of idleness" if np.isfinite(pause_ms) else ""
    text = f"{met.who} find the server cold{after}, which typically adds {met.usual}."
    remedies, summary = _remedies(traffic.server), None
    if met.table.has_feature("short-keep-alive").mean() > 0.5:
        text += " The requests themselves ask for the model to be unloaded soon."
        remedies = [RequestField("keep_alive", None), *remedies]
    elif not met.median("load_ms") and met.median("cached_tokens") > met.median("input_tokens") / 2:
        text += " Their prompts were still cached, so the model stayed loaded and the device slept."
        remedies, summary = [_KEEP_AWAKE], "The device goes to sleep between requests"
    elif met.median("load_ms") and not met.table.labels("api").commonest():
        text += (
            " These records don't tell the requests' options, and a changing num_ctx or a call to "
            "another model forces a load too: record again with `ttft proxy` to see."
        )
    yield met.claim(text, remedies, summary=summary)


CAUSE = Cause(
    "cold-start",
    _in_probes,
    _in_traffic,
    is_waste=True,
    is_beside_the_reference=True,
    summary="The model has to load or warm up first",
)
