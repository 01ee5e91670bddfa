"""Time that no cause has evidence for, with its suspects and the way to settle them."""

import shlex
from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes import contention
from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet, Means
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.at_server import AtServer
from ttft.diagnose.traffic.books import Traffic
from ttft.record.stats import Floats
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.units import duration

SPIKES = "spikes"
_VARYING_SHARE = 0.15  # Of a tiny prompt's wait, as its standard deviation.
_LEAST_FLOOR_SHARE = 1 / 3
_LEAST_OWN_SHARE = 0.4  # Of the wait of the user's request, whose length is only an estimate.


def _fixed_ms(at: AtServer, allowed_ms: float) -> Floats | float:
    """What a request takes with no queue, beyond its tokens' part, if that is much."""
    prompts = at.prompts
    if at.visits.tells_prefill and prompts.is_priced:
        return 0.0
    tokens = prompts.missed + prompts.stranded
    if prompts.is_priced:
        tokens = tokens + prompts.attached + prompts.new
    return np.maximum(at.time.prefill_ms - tokens * prompts.token_ms - allowed_ms, 0)


def _unpriced_opening_ms(at: AtServer) -> Floats:
    """A first turn is due its reading, even where nothing shows what a token costs."""
    priced_ms = at.prompts.new * at.prompts.token_ms if at.prompts.is_priced else 0.0
    return np.maximum(at.opening_ms - priced_ms, 0)


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, floor = price.seen, price.floor
    allowed_ms = seen.reference.target_ms / 2
    ledger = price.ledger()
    # Beside a far greater cause, a floor near the target is no lead.
    stands_out = floor.rest_ms > min(
        _LEAST_FLOOR_SHARE * ledger.wait_ms[0], 2 * seen.reference.target_ms
    )
    if floor.is_large and stands_out and not (floor.is_inside_server or floor.is_before_engine):
        waits_ms = list(map(seen.samples.wait_ms, seen.samples.tiny))
        varies = seen.samples.noise_ms > _VARYING_SHARE * seen.samples.tiny_wait_ms
        text = f"Even a tiny prompt waits {duration(floor.rest_ms)} that no probe explains"
        if varies:
            text += (
                f", and its wait varies from {duration(min(waits_ms))} to {duration(max(waits_ms))}"
            )
        text += f". Suspects: {'; '.join(_suspects_of_floor(price, varies))}."
        ways = _ways_to_split_floor(price, varies)
        gain_ms = floor.rest_ms - allowed_ms
        yield Claim(text, ways, gain_ms=gain_ms, why="floor", unless=[contention.CAUSE.name])
    left_ms = float(ledger.left_ms[0])
    if price.own and left_ms > max(allowed_ms, _LEAST_OWN_SHARE * price.own.wait_ms):
        text = (
            f"Your request takes {duration(left_ms)} longer than other text of its length, and no "
            "one trait was shown to cost that. Suspects: a trait that noise left undecided; a "
            "filter or router that reads the text; a prefix of yours that is not cached."
        )
        advice = Advice(
            "Record your traffic with `ttft proxy --keep-prompts`, and run `ttft diagnose` on it."
        )
        yield Claim(text, [advice], gain_ms=left_ms, why="own-request")
    spikes = seen.samples.spikes
    if spikes.is_telling and not spikes.is_first_time_only:
        text = (
            f"{len(spikes.extras_ms)} of {len(spikes.samples)} lone requests waited about "
            f"{duration(spikes.usual_extra_ms)} longer than others of their length. Suspects: "
            "others' requests or jobs; a model or replica that had to load or warm up; a retry "
            "in a gateway."
        )
        advice = Advice(
            "Run the doctor again: a warm-up does not come back. If they do, record your traffic "
            "with `ttft proxy`, and run `ttft diagnose` on it."
        )
        yield Claim(text, [advice], gain_ms=spikes.usual_extra_ms, why=SPIKES)


def _may_think_unseen(price: Price) -> bool:
    seen = price.seen
    if seen.examination.engine_ms is not None:
        return False
    return not (seen.thinking.tokens or seen.samples.reported_ms(lambda told: told.prefill_ms))


def _suspects_of_floor(price: Price, varies: bool) -> Iterator[str]:
    seen = price.seen
    if varies and _may_think_unseen(price):
        yield "thinking that is neither shown nor counted"
    tells_prefill = seen.samples.reported_ms(lambda told: told.prefill_ms)
    if tells_prefill:
        yield "the server's front end, as its own prefill figure leaves this time out"
    if seen.hop is None:
        yield "a gateway, guardrail or filter before the model"
    if not tells_prefill:
        yield "the server's front end, or the model's first step"
    if not seen.samples.reported_ms(lambda told: told.queue_ms):
        yield "a queue of others' requests"
    if not varies and _may_think_unseen(price):
        yield "thinking that is neither shown nor counted"


def _ways_to_split_floor(price: Price, varies: bool) -> list[Remedy]:
    seen = price.seen
    url = seen.hop.behind.url if seen.hop else seen.info.url
    command = shlex.join(["ttft", "doctor", url])
    if varies and _may_think_unseen(price):
        low_effort = shlex.quote('{"reasoning_effort": "low"}')
        advice = Advice(
            f"Run `{command} --extra-body {low_effort}`.",
            note="If the wait falls, it was thinking. If not, try `--behind`.",
        )
    elif seen.server.is_hosted:
        advice = Advice(
            f"Run `{command} --model ANOTHER`.", note="If it falls, it is this model's."
        )
    else:
        advice = Advice(
            f"Run `{command} --behind URL_OF_THE_NEXT_HOP`.", note="It tells what this hop adds."
        )
    if seen.samples.reported_ms(lambda told: told.prefill_ms):
        return [advice]
    return [advice, *seen.server.remedies(Lever.REPORT_MORE, facts=seen.facts)]


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    varying_ms = traffic.gathered(lambda at: at.time.unexplained_ms)
    fixed_ms = traffic.gathered(lambda at: _fixed_ms(at, traffic.target_ms / 2))
    costs_ms = np.maximum(varying_ms + fixed_ms - traffic.gathered(_unpriced_opening_ms), 0)
    if traffic.hides_decoding or not (met := traffic.affected_by(costs_ms)):
        return
    suspects = list(_suspects(traffic, is_fixed=bool(fixed_ms.sum() > varying_ms.sum())))
    text = (
        f"{met.who} wait about {met.usual} for a reason that these records don't show. "
        f"Suspects: {'; '.join(suspects)}."
    )
    yield met.claim(text, _ways_to_tell(traffic))


def _suspects(traffic: Traffic, is_fixed: bool) -> Iterator[str]:
    at, table = traffic.busiest, traffic.table
    visits, features = at.visits, table.labels("features").commonest()
    if at.time.dies_away:
        yield (
            "a server that had just started, and compiled kernels for each new shape of prompt, as "
            "only early requests are slow (then send it prompts of all lengths before users come)"
        )
    if at.time.needs_company:
        yield "requests that block each other in the server's front end, as lone ones are quick"
    if at.cache.is_assumed.any():
        yield "a prefix cache that misses"
    if visits.tells_prefill:
        yield "the server's front end, or a gateway before it"
    if visits.timeline is None and not (visits.is_shared or visits.is_lone or visits.tells_queue):
        yield "a queue, which only start times would show"
    if not at.prompts.is_priced and not (at.time.baseline and at.time.baseline.has_lengths):
        yield "reading the prompt, whose cost prompts of one length can't show"
    if is_fixed and features:
        yield f"what most requests ask for ({features.replace(',', ', ')})"
    if is_fixed and not visits.tells_prefill:
        yield "thinking that is not shown"
        if np.isnan(table["gateway_ms"]).all():
            yield "a gateway or filter before the model"
        yield "a server that is that slow even on a short prompt"
    if not traffic.neighbours.other_model.among([None]).all():
        yield "a swap of models"
    if not visits.knows_network:
        yield "the network"
    if not is_fixed or visits.is_shared:
        yield "the provider's load" if visits.is_shared else "other jobs or users on that machine"


def _ways_to_tell(traffic: Traffic) -> list[Remedy]:
    at, table = traffic.busiest, traffic.table
    command = ["ttft", "doctor", table.labels("host").commonest() or "URL"]
    if model := table.labels("model").commonest():
        command += ["--model", model]
    note = "It tests the suspects one at a time."
    if table.labels("gateway").commonest():
        command += ["--behind", "URL_OF_THE_NEXT_HOP"]
    if table.labels("features").commonest():
        command += ["--like", "FILE"]
        note += " FILE holds your requests, as `ttft proxy --keep-prompts` records them."
    remedies: list[Remedy] = [Advice(f"Run `{shlex.join(command)}`.", note=note)]
    if np.isnan(table["input_tokens"]).all() and table.labels("api").commonest():
        remedies.append(
            Advice("Record with `ttft proxy --ask-usage`, for the server's own counts.")
        )
    if np.isnan(table["cached_tokens"]).all() or not at.visits.tells_prefill:
        remedies += traffic.server.remedies(Lever.REPORT_MORE)
    return remedies


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if outlier := fleet.outlier_in(Differs.UNKNOWN):
        suspects = "; ".join(_suspects_in_metrics(outlier.own))
        text = f"Its metrics don't show why. Suspects: {suspects}."
        yield outlier.claim(text, [_examine(outlier.url)])
    if fleet.has_slow_prefill and not (fleet.shows_long_prompts or fleet.shows_slow_hardware):
        usual = fleet.usual
        left_ms = usual.prefill_ms or 0.0
        text = (
            f"The mean request spends {duration(left_ms)} "
            f"{'in prefill' if usual.tells_prefill else 'outside any reported queue'}, and the "
            f"metrics don't show why. Suspects: {'; '.join(_suspects_in_metrics(usual))}."
        )
        slow_url = fleet.outlier.url if fleet.outlier else None
        url = next(each.url for each in fleet.replicas if each.url != slow_url)
        gain_ms = fleet.usual_share * (left_ms - fleet.target_ms / 2)
        yield Claim(text, [_examine(url)], gain_ms=gain_ms)


def _suspects_in_metrics(means: Means) -> Iterator[str]:
    if not means.prompt_tokens:
        yield "long prompts"
    if means.hit_share is None:
        yield "a prefix cache that is off, or misses"
    if means.is_busy:
        yield f"steps shared with the {means.running:.0f} requests that run at once"
    if means.queue_ms is None:
        yield "a queue"
    if not means.tells_prefill:
        yield "the server's front end"
    yield "hardware that is slow for the model, or other jobs on it"


def _examine(metrics_url: str) -> Remedy:
    command = shlex.join(["ttft", "doctor", metrics_url.removesuffix("/metrics")])
    return Advice(f"Run `{command}`.", note="It tests the suspects one at a time.")


CAUSE = Cause(
    "unexplained",
    in_metrics=_in_metrics,
    in_probes=_in_probes,
    in_traffic=_in_traffic,
    summary="Some of the wait has no known cause",
)
