"""The model is loaded again, as another model or another option came between."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.cold import reported_loading_ms
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic import mend_offers
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.effects import Distinction
from ttft.diagnose.traffic.misses import Miss
from ttft.mend.names import Mend
from ttft.mend.steady_options import STEADIED_OPTION
from ttft.record.table import Column, Mask
from ttft.servers.remedy import Advice, Lever, Remedy, ThroughProxy
from ttft.units import duration


def loading_ms(traffic: Traffic) -> Column:
    """With the prefill that a load's empty cache forces."""
    return reported_loading_ms(traffic.table) + traffic.missed_ms(Miss.LOADED)


def is_provoked(traffic: Traffic) -> Mask:
    neighbours = traffic.neighbours
    return ~(neighbours.changed_options.among([None]) & neighbours.other_model.among([None]))


def _in_probes(price: Price) -> Iterator[Claim]:
    own = price.seen.own
    if own and own.changing_options and own.reload_ms:
        name = " and ".join(own.changing_options)
        text = (
            f"Your requests differ in {name}. Each change made the server load the model again, "
            f"for {duration(own.reload_ms)} by its own report."
        )
        remedies: list[Remedy] = [_hold_steady(name)]
        if name == STEADIED_OPTION:
            url = price.seen.info.url
            remedies.append(ThroughProxy(Mend.STEADY_OPTIONS.value, own.reload_ms, url))
        yield Claim(text, remedies, gain_ms=own.reload_ms, why="option", where=name)


def _hold_steady(option: str | None) -> Advice:
    return Advice(
        f"Send one {option} on every request, large enough for all, or leave it out and set it "
        "on the server."
    )


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    options, models = traffic.neighbours.changed_options, traffic.neighbours.other_model
    has_changed, loads_ms = ~options.among([None]), loading_ms(traffic)

    costs_ms = traffic.gathered(lambda at: at.effect_ms(Distinction.AFTER_OPTION))
    if met := traffic.affected_by(costs_ms + np.where(has_changed, loads_ms, 0)):
        name = options.where(met.rows).commonest()
        text = (
            f"{met.who} ask for a different {name} than the one before, so the server must load "
            f"the model again and lose its cache. That typically takes {met.usual}."
        )
        summary = f"The server loads the model again each time {name} changes"
        remedies = [_hold_steady(name), *mend_offers.for_changed_option(traffic, met)]
        yield met.claim(text, remedies, why="option", where=name, summary=summary)

    costs_ms = traffic.gathered(lambda at: at.effect_ms(Distinction.AFTER_MODEL))
    is_swapped = is_provoked(traffic) & ~has_changed
    if met := traffic.affected_by(costs_ms + np.where(is_swapped, loads_ms, 0)):
        name = models.where(met.rows).commonest()
        text = (
            f"{met.who} come after a call to another model, {name}, so the server must load "
            f"their model again. That typically takes {met.usual}."
        )
        advice = "Keep both models loaded, serve them apart, or use one model for both jobs."
        remedies = remedies_for(traffic.server, Lever.SEVERAL_MODELS, own=advice)
        summary = "The server keeps swapping one model for another"
        yield met.claim(text, remedies, why="other-model", where=name, summary=summary)


CAUSE = Cause(
    "model-reload",
    in_probes=_in_probes,
    in_traffic=_in_traffic,
    is_waste=True,
    summary="The server keeps loading the model again",
)
