"""The reference workload's wait on the examined endpoint, part by part."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.finding import Claim
from ttft.diagnose.ledger import Ledger, Origin
from ttft.diagnose.probes.evidence import Probed
from ttft.diagnose.probes.samples import Timing, prompt_tokens
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.record.run import Step
from ttft.servers.remedy import Advice, Remedy
from ttft.units import duration


@dataclass(slots=True)
class Price:
    """A request on a fresh connection, as after a pause: SDKs drop idle ones within seconds."""

    seen: Probed
    miss_share: float  # How often its shared prefix is computed again.
    alone_ms: float  # From sending to the first token computed, with nobody else there.
    is_measured: bool
    reported_prefill_ms: float | None

    @property
    def modelled_prefill_ms(self) -> float:
        return _modelled_prefill_ms(self.seen, self.miss_share)

    @property
    def prefill_ms(self) -> float:
        return max(self.alone_ms - self.seen.fit.a_ms, 0.0)

    def prefill_saving(self, to_tokens: float, from_tokens: float) -> Timing:
        """What skipping a stretch of the prompt saves: the fit's share of what was measured."""
        fitted = self.seen.fitted
        saving = Timing(
            fitted.fit.prefill_ms(to_tokens, from_tokens),
            fitted.prefill_error_ms(to_tokens, from_tokens),
        )
        return saving.scaled(min(self.prefill_ms / max(self.modelled_prefill_ms, 1e-9), 1.5))

    def queue_wait(self, concurrency: int, slots: int | None) -> Timing:
        """The mean wait, beyond that alone, of this many requests that arrive together."""
        bursts, reference = self.seen.concurrency, self.seen.reference
        wave = min(concurrency, slots or concurrency)
        burst_prefill_ms = self.seen.fit.prefill_ms(bursts.burst_tokens)
        turn_ms = max(bursts.turn_ms + self.prefill_ms - burst_prefill_ms, 0.0)
        limit = bursts.parallel_prefills or wave
        if wave in bursts.extra_wait:
            wait = bursts.extra_wait[wave].scaled(
                turn_ms / bursts.turn_ms if bursts.turn_ms else 1.0
            )
        else:
            wait = Timing(turn_ms * statistics.fmean(rank // limit for rank in range(wave)))
        # Without a slot, a request also sits through the answers of those ahead.
        batch = max((size for size in bursts.itl_ms_by_batch if size <= wave), default=0)
        itl_ms = bursts.itl_ms_by_batch.get(batch, self.seen.samples.itl_ms or 0.0)
        wave_ms = max(turn_ms, self.prefill_ms) * -(-wave // limit)
        # Each sequence of a batch attends to its own prompt.
        itl_ms += wave * (self.seen.samples.itl_ms or 0.0) * (self.seen.decode_slowdown - 1)
        wave_ms += (reference.output_tokens - 1) * itl_ms + self.thinking.ms
        waves_ahead = statistics.fmean(rank // wave for rank in range(concurrency))
        return Timing(max(wait.ms, 0.0) + waves_ahead * wave_ms, wait.error_ms)

    @property
    def thinking(self) -> Timing:
        return self.seen.thinking.delay.scaled(self.seen.decode_slowdown)

    @property
    def held_back(self) -> Timing:
        held = self.seen.buffering.held.scaled(self.seen.decode_slowdown)
        return held if held.is_significant else Timing()

    @property
    def slots(self) -> int | None:
        return self.seen.concurrency.slots or self.seen.info.server.slots

    @property
    def queue(self) -> Timing:
        wait = self.queue_wait(self.seen.reference.concurrency, self.slots)
        return wait if wait.ms > wait.error_ms else Timing()

    @property
    def behind_long_prompt(self) -> Timing:
        """The wait just behind a reference prompt that missed the cache. None is ahead of a lone
        user.
        """
        seen, reference = self.seen.interference, self.seen.reference
        if reference.concurrency == 1 or not seen.blocks:
            return Timing()
        long_ms = self.seen.fit.ttft_ms(reference.input_tokens) - self.seen.round_trip_ms
        return Timing((seen.blocked_share or 0.0) * long_ms, seen.short_delay.error_ms)

    @property
    def missed_prefix(self) -> Timing:
        return self.prefill_saving(self.seen.reference.shared_tokens, 0).scaled(self.miss_share)

    def by_alternatives(self, evidence: str, remedies: list[Remedy]) -> Claim:
        """Priced by the first other model or device that helps, if the user named the hardware."""
        gains_ms = {}
        for each in self.seen.examination.alternatives:
            gain_ms = self.prefill_ms - (each.prefill_ms or self.prefill_ms * (each.share or 0))
            if gain_ms >= MIN_GAIN_MS:
                gains_ms[each.text] = gain_ms
        if not gains_ms:
            return Claim(evidence, remedies)
        choices = (f"{name} (saves about {duration(ms)})" for name, ms in gains_ms.items())
        advice = Advice(f"Use {', or '.join(choices)}.")
        return Claim(evidence, [advice, *remedies], gain_ms=next(iter(gains_ms.values())))

    def ledger(self) -> Ledger:
        seen = self.seen
        handshake_ms = seen.handshake.ms if seen.handshake else None
        # The burst's queue already holds part of such a wait.
        blocked_ms = max(self.behind_long_prompt.ms - self.queue.ms, 0.0)
        before_ms = (handshake_ms or 0.0) + self.queue.ms + blocked_ms
        ledger = Ledger.of(before_ms + self.alone_ms)
        ledger.claim("connection", Origin.MEASURED, handshake_ms)
        ledger.claim("round trip", Origin.MEASURED, seen.round_trip_ms if seen.round_trip else None)
        ledger.claim("queue", Origin.INFERRED, self.queue.ms or None)
        ledger.claim("behind long prompt", Origin.INFERRED, blocked_ms or None)
        # A server's own prefill time covers some of what the fit books as fixed.
        floor_ms = min(seen.fit.a_ms, self.alone_ms - (self.reported_prefill_ms or 0.0))
        ledger.claim("server floor", Origin.INFERRED, floor_ms - seen.round_trip_ms)
        if self.reported_prefill_ms is None:
            ledger.claim("prefill", Origin.INFERRED, self.modelled_prefill_ms)
        else:
            ledger.claim("prefill", Origin.REPORTED, self.reported_prefill_ms)
        ledger.extend("thinking", Origin.INFERRED, self.thinking.ms)
        ledger.extend("held back", Origin.INFERRED, self.held_back.ms)
        return ledger


def price(evidence: Probed) -> Price:
    """From the cache probe's requests where they had the reference's shape, else from the fit."""
    reference, cache, samples = evidence.reference, evidence.cache, evidence.samples
    if not cache.exists or reference.shared_tokens <= cache.too_short_tokens:
        miss_share = 1.0
    else:
        miss_share = cache.miss_share if cache.is_intermittent else 0.0
    alike = [
        record
        for record in samples.of(Step.CACHE_REPEAT)
        if record.planned_cached_tokens == reference.shared_tokens
        and abs(prompt_tokens(record) - reference.input_tokens) <= 0.02 * reference.input_tokens + 8
    ]
    if not alike:
        alone_ms = evidence.fit.a_ms + _modelled_prefill_ms(evidence, miss_share)
        return Price(evidence, miss_share, alone_ms, False, None)
    if miss_share > 0 and cache.is_intermittent and cache.prefix_tokens == reference.shared_tokens:
        hit_ms, miss_ms = map(statistics.median, (cache.hits_ms, cache.misses_ms))
        return Price(evidence, miss_share, hit_ms + miss_share * (miss_ms - hit_ms), True, None)
    reported_ms = [r.server.prefill_ms for r in alike if r.server and r.server.prefill_ms]
    alone_ms = statistics.median(map(samples.wait_ms, alike))
    return Price(
        evidence,
        miss_share,
        alone_ms,
        True,
        statistics.median(reported_ms) if reported_ms else None,
    )


def _modelled_prefill_ms(evidence: Probed, miss_share: float) -> float:
    fit, reference = evidence.fit, evidence.reference
    own_ms = fit.prefill_ms(reference.input_tokens, reference.shared_tokens)
    return own_ms + miss_share * fit.prefill_ms(reference.shared_tokens)
