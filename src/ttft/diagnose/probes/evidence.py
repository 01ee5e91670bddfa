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
from ttft.diagnose.probes.interference import Interference, read_interference
from ttft.diagnose.probes.samples import Samples, Timing, prompt_tokens, was_truncated
from ttft.record.profile import PrefillFit, Profile
from ttft.record.record import Record
from ttft.record.run import Examination, Reference, RunInfo, Step
from ttft.record.stats import Interval, spread
from ttft.servers.known import server_named
from ttft.servers.server import Server


@dataclass(slots=True)
class Probed:
    info: RunInfo
    examination: Examination
    reference: Reference  # Shrunk to fit the context, where the one asked for did not.
    samples: Samples
    fitted: Fitted
    cold_start: Timing | None
    round_trip: Timing | None
    handshake: Timing | None
    truncated: Record | None
    decode_slowdown: float
    buffering: Buffering
    thinking: Thinking
    cache: Cache
    concurrency: Concurrency
    interference: Interference

    @property
    def server(self) -> Server:
        return server_named(self.info.server.kind)

    @property
    def fit(self) -> PrefillFit:
        return self.fitted.fit

    @property
    def round_trip_ms(self) -> float:
        """No more than a whole tiny request took, however slow the page that was timed."""
        return min(self.round_trip.ms, self.fit.a_ms) if self.round_trip else 0.0

    @property
    def rate_tokens(self) -> int:
        """The length at which the rate is stated: the reference's, if the ladder got near it."""
        return min(max(self.reference.input_tokens, 512), 2 * self.fit.longest_prompt_tokens)

    def prefill_rate(self) -> tuple[float, Interval] | None:
        """Tokens a second and their interval. None if noise hides the slope."""
        tokens = self.rate_tokens
        prefill_ms = self.fit.prefill_ms(tokens)
        low_ms, high_ms = self.fitted.prefill_interval_ms(tokens)
        if low_ms < max(prefill_ms / 3, 1.0):
            return None
        rate, slowest, fastest = (
            round(1000 * tokens / ms, 1) for ms in (prefill_ms, high_ms, low_ms)
        )
        return rate, (slowest, fastest)

    def profile(self) -> Profile:
        rate, rate_interval = self.prefill_rate() or (None, None)
        facts, itl_ms = self.info.server, self.samples.itl_ms
        slowdown_ms = round((itl_ms or 0.0) * (self.decode_slowdown - 1), 2)
        ladder, bare = self.samples.of(Step.LADDER), self.samples.of(Step.NO_SYSTEM_PROMPT)
        return Profile(
            server=str(facts.kind),
            model=self.info.model,
            context_tokens=facts.context_tokens,
            round_trip_ms=round(self.round_trip_ms, 3) if self.round_trip else None,
            handshake_ms=round(self.handshake.ms, 3) if self.handshake else None,
            floor_ms=round(self.fit.a_ms, 3),
            prefill_tokens_per_s=rate,
            prefill_tokens_per_s_interval=rate_interval,
            prefill_fit=self.fit if ladder else None,
            prefix_cache=self.cache.exists,
            shares_prefix_in_flight=self.cache.shared_in_flight,
            parallel_prefills=self.concurrency.parallel_prefills,
            slots=self.concurrency.slots or facts.slots,
            head_of_line_share=self.interference.blocked_share,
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


def gather(info: RunInfo, records: list[Record]) -> Probed | None:
    """None if no request succeeded."""
    examination, samples = info.examination, Samples(records)
    if examination is None or not samples.tiny:
        return None
    fitted = fit_with_uncertainty(samples.uncached(), samples.hits())
    reference = examination.reference.within(examination.prompt_limit_tokens)
    trips_ms = examination.round_trips_ms
    round_trip = Timing(statistics.median(trips_ms), spread(trips_ms)) if trips_ms else None
    concurrency = read_concurrency(samples, fitted.fit, round_trip.ms if round_trip else 0.0)
    return Probed(
        info=info,
        examination=examination,
        reference=reference,
        samples=samples,
        fitted=fitted,
        cold_start=_cold_start(samples, fitted.fit),
        round_trip=round_trip,
        handshake=_handshake(samples),
        truncated=max(filter(was_truncated, records), key=prompt_tokens, default=None),
        decode_slowdown=read_decode_slowdown(samples, reference),
        buffering=read_buffering(samples, reference),
        thinking=read_thinking(samples),
        cache=read_cache(samples, fitted.fit, concurrency.parallel_prefills),
        concurrency=concurrency,
        interference=read_interference(samples),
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
        return Timing(extra_ms, 3 * samples.noise_ms)
    # The second slowest, as a second replica or runner may have started cold too.
    slow_ms = warm_extras_ms[-2:][0]
    return Timing(extra_ms, max(6 * samples.noise_ms, 3 * slow_ms, samples.tiny_wait_ms / 2))


def _handshake(samples: Samples) -> Timing | None:
    """What a fresh connection adds. A proxy may accept at once and pay for it before the answer."""
    fresh = samples.of(Step.FRESH_CONNECTION)
    if not fresh:
        return None
    seen_ms = [record.handshake_ms for record in fresh]
    handshake = Timing(statistics.median(seen_ms), spread(seen_ms))
    if reused := samples.of(Step.FLOOR):
        reused_ms = statistics.median(map(samples.wait_ms, reused))
        unseen = samples.median([samples.wait_ms(record) - reused_ms for record in fresh])
        if unseen.is_significant:
            return Timing(handshake.ms + unseen.ms, handshake.error_ms + unseen.error_ms)
    return handshake
