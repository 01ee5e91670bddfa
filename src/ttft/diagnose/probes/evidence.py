"""All that the probes showed, gathered from a run's records."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.fit import Fitted, fit_with_uncertainty
from ttft.diagnose.probes.answer import (
    Buffering,
    Thinking,
    read_buffering,
    read_decode_slowdown,
    read_thinking,
)
from ttft.diagnose.probes.cache import Cache, read_cache
from ttft.diagnose.probes.concurrency import Concurrency, read_concurrency
from ttft.diagnose.probes.hop import Hop, read_hop
from ttft.diagnose.probes.interference import Interference, read_interference
from ttft.diagnose.probes.own import OwnRequest, read_own
from ttft.diagnose.probes.route import Route, read_route
from ttft.diagnose.probes.samples import Samples, Timing, prompt_tokens, was_truncated
from ttft.record.profile import PrefillFit, Profile
from ttft.record.record import Record
from ttft.record.run import UNRECOGNISED, Examination, Reference, RunInfo, ServerFacts, Step
from ttft.record.stats import Interval
from ttft.servers.known import gateway_named, server_named
from ttft.servers.server import Server

_LEAST_RATE_TOKENS = 512
# A slope is decided if the low end of its interval is this share of it, and this long.
_DECIDED_SLOPE_SHARE = 1 / 3
_LEAST_SLOPE_MS = 1.0
_LONGER_TIMES = 3
_RATES_FOR_A_RANGE = 5  # The range of so many holds their median 94 times in 100.
# A first request is cold if it is this many times the noise slower, and this many times as far
# from the usual as a slow warm one. If the server reports a load, less will do.
_COLD_NOISES = 6
_COLD_SLOW_ONES = 3
_REPORTED_COLD_NOISES = 3
_MANY_WARM = 8
_LONGEST_HICCUP_MS = 300  # Any one request may meet a pause this long, on a healthy host.


@dataclass(slots=True)
class Probed:
    info: RunInfo
    examination: Examination
    reference: Reference  # Shrunk to fit the context, where the one asked for did not.
    samples: Samples
    fitted: Fitted
    cold_start: Timing | None
    route: Route
    truncated: Record | None
    decode_slowdown: float
    buffering: Buffering
    thinking: Thinking
    cache: Cache
    concurrency: Concurrency
    interference: Interference
    own: OwnRequest | None
    hop: Hop | None

    @property
    def server(self) -> Server:
        """The one that runs the model, as far as that is known."""
        return server_named(self.facts.kind)

    @property
    def facts(self) -> ServerFacts:
        behind = self.examination.next_hop
        return behind.server if behind and behind.server.kind != UNRECOGNISED else self.info.server

    @property
    def gateway(self) -> Server | None:
        """One that signed its answers."""
        named = (record.traits.gateway for record in self.samples.tiny if record.traits)
        if name := next(filter(None, named), None):
            return server_named(name)
        return gateway_named(self.info.server.server_header)

    @property
    def fit(self) -> PrefillFit:
        return self.fitted.fit

    @property
    def round_trip_ms(self) -> float:
        """No more than a whole tiny request took, however slow the page that was timed."""
        round_trip = self.route.round_trip
        return min(round_trip.ms, self.fit.a_ms) if round_trip else 0.0

    @property
    def rate_tokens(self) -> int:
        return rate_tokens(self.fit, self.reference)

    def prefill_rate(self) -> tuple[float, Interval] | None:
        return prefill_rate(self.fitted, self.reference) or _reported_rate(self.samples)

    def profile(self) -> Profile:
        rate, rate_interval = self.prefill_rate() or (None, None)
        facts, itl_ms = self.info.server, self.samples.itl_ms
        slowdown_ms = round((itl_ms or 0.0) * (self.decode_slowdown - 1), 2)
        ladder, bare = self.samples.of(Step.LADDER), self.samples.of(Step.NO_SYSTEM_PROMPT)
        handshake, interference = self.route.new_connection, self.interference
        return Profile(
            server=str(facts.kind),
            model=self.info.model,
            context_tokens=facts.context_tokens,
            round_trip_ms=round(self.round_trip_ms, 3) if self.route.round_trip else None,
            handshake_ms=round(handshake.ms, 3) if handshake else None,
            floor_ms=round(self.fit.a_ms, 3) if self.samples.of(Step.FLOOR) else None,
            prefill_tokens_per_s=rate,
            prefill_tokens_per_s_interval=rate_interval,
            prefill_fit=self.fit if ladder else None,
            prefix_cache=self.cache.exists,
            shares_prefix_in_flight=self.cache.shared_in_flight,
            parallel_prefills=self.concurrency.parallel_prefills,
            slots=self.concurrency.slots or facts.slots,
            head_of_line_share=None if interference.is_undecided else interference.blocked_share,
            itl_ms=None if itl_ms is None else round(itl_ms, 3),
            itl_ms_by_batch=self.concurrency.itl_ms_by_batch,
            itl_ms_per_context_token=slowdown_ms / self.reference.input_tokens or None,
            stalls_streams=self.interference.stalls_streams,
            template_tokens=bare[-1].cached_tokens if bare else None,
            outside_engine_ms=self._outside_engine_ms(),
        )

    def _outside_engine_ms(self) -> float | None:
        rests_ms = [
            self.samples.wait_ms(record) - record.server.prefill_ms
            for record in self.samples.tiny
            if record.server and record.server.prefill_ms
        ]
        return round(max(statistics.median(rests_ms), 0.0), 3) if rests_ms else None


def rate_tokens(fit: PrefillFit, reference: Reference) -> int:
    """The length at which the rate is stated: the reference's, if a prompt that long was sent."""
    return min(max(reference.input_tokens, _LEAST_RATE_TOKENS), fit.longest_prompt_tokens)


def prefill_rate(fitted: Fitted, reference: Reference) -> tuple[float, Interval] | None:
    """Tokens a second and their interval. None if noise hides the slope."""
    tokens = rate_tokens(fitted.fit, reference)
    prefill_ms = fitted.fit.prefill_ms(tokens)
    low_ms, high_ms = fitted.prefill_interval_ms(tokens)
    if low_ms < max(_DECIDED_SLOPE_SHARE * prefill_ms, _LEAST_SLOPE_MS):
        return None
    rate, slowest, fastest = (round(1000 * tokens / ms, 1) for ms in (prefill_ms, high_ms, low_ms))
    return rate, (slowest, fastest)


def _reported_rate(samples: Samples) -> tuple[float, Interval] | None:
    """By the server's own clock, where it shows longer prompts to cost more than any tiny one.

    The interval is the range of all rates, tiny prompts' too, which errs on the wide side.
    """

    def timed(*steps: Step) -> list[tuple[int, float]]:
        return [
            (record.input_tokens - (record.cached_tokens or 0), record.server.prefill_ms)
            for record in samples.of(*steps)
            if record.input_tokens and record.server and record.server.prefill_ms
        ]

    tiny = timed(Step.FLOOR, Step.FRESH_CONNECTION)
    least_tokens = _LONGER_TIMES * max((tokens for tokens, _ in tiny), default=0)
    longer = [each for each in timed(Step.LADDER, Step.CACHE_PRIME) if each[0] >= least_tokens]
    if not (tiny and longer) or len(tiny + longer) < _RATES_FOR_A_RANGE:
        return None
    if statistics.median(ms for _, ms in longer) <= max(ms for _, ms in tiny):
        return None
    rates = [round(1000 * tokens / ms, 1) for tokens, ms in tiny + longer]
    return statistics.median(rates[len(tiny) :]), (min(rates), max(rates))


def gather(info: RunInfo, records: list[Record]) -> Probed | None:
    """None if no request succeeded."""
    examination, samples = info.examination, Samples(records)
    if examination is None or not samples.tiny:
        return None
    fitted = fit_with_uncertainty(samples.uncached(), samples.hits())
    reference = examination.reference.within(examination.prompt_limit_tokens)
    route = read_route(samples, examination)
    concurrency = read_concurrency(samples, fitted.fit, (route.round_trip or Timing()).ms)
    return Probed(
        info=info,
        examination=examination,
        reference=reference,
        samples=samples,
        fitted=fitted,
        cold_start=_cold_start(samples, fitted.fit),
        route=route,
        truncated=max(filter(was_truncated, records), key=prompt_tokens, default=None),
        decode_slowdown=read_decode_slowdown(samples, reference),
        buffering=read_buffering(samples, reference),
        thinking=read_thinking(samples),
        cache=read_cache(samples, fitted.fit, concurrency.parallel_prefills),
        concurrency=concurrency,
        interference=read_interference(samples),
        own=read_own(samples, examination.variants),
        hop=read_hop(samples, fitted.fit, examination.next_hop),
    )


def _cold_start(samples: Samples, fit: PrefillFit) -> Timing | None:
    """One sample against many, so it must stand well clear of anything that a warm one did."""
    firsts, warm = samples.of(Step.FIRST), samples.of(Step.FLOOR, Step.FRESH_CONNECTION)
    if not firsts or not warm:
        return None
    first = firsts[0]
    # A chat template's own prefix is cached from the second request on. That is no model load.
    template_tokens = max((warm[0].cached_tokens or 0) - (first.cached_tokens or 0), 0)
    extra_ms = samples.wait_ms(first) - samples.tiny_wait_ms - fit.prefill_ms(template_tokens)
    warm_extras_ms = sorted(samples.wait_ms(record) - samples.tiny_wait_ms for record in warm)
    first_load_ms, warm_load_ms = ((r.server and r.server.load_ms) or 0.0 for r in (first, warm[0]))
    if first_load_ms - warm_load_ms > max(extra_ms / 2, 0):  # The server owns up.
        return Timing(extra_ms, _REPORTED_COLD_NOISES * samples.noise_ms)
    # The second slowest, as a second replica or runner may have started cold too.
    slow_ms = warm_extras_ms[-2:][0]
    noise_ms = max(_COLD_NOISES * samples.noise_ms, _COLD_SLOW_ONES * slow_ms)
    # Few warm requests may be alike by luck.
    least_ms = samples.tiny_wait_ms / 2 if len(warm) >= _MANY_WARM else samples.tiny_wait_ms
    return Timing(extra_ms, max(noise_ms, least_ms, _LONGEST_HICCUP_MS))
