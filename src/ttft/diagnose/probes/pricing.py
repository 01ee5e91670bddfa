"""The reference workload's wait on the examined endpoint, part by part."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.breakdown import Phase, Source, balance
from ttft.diagnose.probes.evidence import Evidence
from ttft.diagnose.probes.samples import Estimate, prompt_tokens
from ttft.record.run import Step


@dataclass(slots=True)
class Price:
    """A request on a fresh connection, as after a pause: SDKs drop idle ones within seconds."""

    evidence: Evidence
    miss_share: float  # How often its shared prefix is computed again.
    alone_ms: float  # From sending to the first token computed, with nobody else there.
    is_measured: bool
    reported_prefill_ms: float | None

    @property
    def modelled_prefill_ms(self) -> float:
        return _modelled_prefill_ms(self.evidence, self.miss_share)

    @property
    def prefill_ms(self) -> float:
        return max(self.alone_ms - self.evidence.fit.a_ms, 0.0)

    def prefill_saving(self, to_tokens: float, from_tokens: float) -> Estimate:
        """What skipping a stretch of the prompt saves: the fit's share of what was measured."""
        fitted = self.evidence.fitted
        saving = Estimate(
            fitted.fit.prefill_ms(to_tokens, from_tokens),
            fitted.prefill_error_ms(to_tokens, from_tokens),
        )
        return saving.scaled(min(self.prefill_ms / max(self.modelled_prefill_ms, 1e-9), 1.5))

    def queue_wait(self, concurrency: int, slots: int | None) -> Estimate:
        """The mean wait, beyond that alone, of this many requests that arrive together."""
        seen, reference = self.evidence.concurrency, self.evidence.reference
        wave = min(concurrency, slots or concurrency)
        burst_prefill_ms = self.evidence.fit.prefill_ms(seen.burst_tokens)
        turn_ms = max(seen.turn_ms + self.prefill_ms - burst_prefill_ms, 0.0)
        limit = seen.parallel_prefills or wave
        if wave in seen.extra_wait:
            wait = seen.extra_wait[wave].scaled(turn_ms / seen.turn_ms if seen.turn_ms else 1.0)
        else:
            wait = Estimate(turn_ms * statistics.fmean(rank // limit for rank in range(wave)))
        # Without a slot, a request also sits through the answers of those ahead.
        batch = max((size for size in seen.itl_ms_by_batch if size <= wave), default=0)
        itl_ms = seen.itl_ms_by_batch.get(batch, self.evidence.samples.itl_ms or 0.0)
        wave_ms = max(turn_ms, self.prefill_ms) * -(-wave // limit)
        # Each sequence of a batch attends to its own prompt.
        itl_ms += wave * (self.evidence.samples.itl_ms or 0.0) * (self.evidence.decode_slowdown - 1)
        wave_ms += (reference.output_tokens - 1) * itl_ms + self.thinking.ms
        waves_ahead = statistics.fmean(rank // wave for rank in range(concurrency))
        return Estimate(max(wait.ms, 0.0) + waves_ahead * wave_ms, wait.error_ms)

    @property
    def thinking(self) -> Estimate:
        return self.evidence.thinking.delay.scaled(self.evidence.decode_slowdown)

    @property
    def held_back(self) -> Estimate:
        held = self.evidence.buffering.held.scaled(self.evidence.decode_slowdown)
        return held if held.is_significant else Estimate()

    @property
    def slots(self) -> int | None:
        return self.evidence.concurrency.slots or self.evidence.info.server.slots

    @property
    def queue(self) -> Estimate:
        wait = self.queue_wait(self.evidence.reference.concurrency, self.slots)
        return wait if wait.ms > wait.error_ms else Estimate()

    @property
    def behind_long_prompt(self) -> Estimate:
        """The wait just behind a reference prompt that missed the cache. None is ahead of a lone
        user.
        """
        seen, reference = self.evidence.interference, self.evidence.reference
        if reference.concurrency == 1 or not seen.blocks:
            return Estimate()
        long_ms = self.evidence.fit.ttft_ms(reference.input_tokens) - self.evidence.round_trip_ms
        return Estimate((seen.blocked_share or 0.0) * long_ms, seen.short_delay.error_ms)

    def phases(self) -> list[Phase]:
        evidence = self.evidence
        handshake_ms = evidence.handshake.ms if evidence.handshake else None
        queue_ms = self.queue.ms or None
        # The burst's queue already holds part of such a wait.
        blocked_ms = max(self.behind_long_prompt.ms - self.queue.ms, 0.0) or None
        prefill = (self.reported_prefill_ms, Source.REPORTED)
        if self.reported_prefill_ms is None:
            prefill = (self.modelled_prefill_ms, Source.INFERRED)
        # A server's own prefill time covers some of what the fit books as fixed.
        floor_ms = min(evidence.fit.a_ms, self.alone_ms - (self.reported_prefill_ms or 0.0))
        claims = [
            ("connection", handshake_ms, Source.MEASURED),
            (
                "round trip",
                evidence.round_trip_ms if evidence.round_trip else None,
                Source.MEASURED,
            ),
            ("queue", queue_ms, Source.INFERRED),
            ("behind long prompt", blocked_ms, Source.INFERRED),
            ("server floor", floor_ms - evidence.round_trip_ms, Source.INFERRED),
        ]
        *alone, unexplained = balance(
            self.alone_ms + sum(filter(None, (handshake_ms, queue_ms, blocked_ms))),
            [*claims, ("prefill", *prefill)],
        )
        later = (("thinking", self.thinking.ms), ("held back", self.held_back.ms))
        return [
            *alone,
            *(Phase(name, round(ms, 3), Source.INFERRED) for name, ms in later if ms),
            unexplained,
        ]


def price(evidence: Evidence) -> Price:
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


def _modelled_prefill_ms(evidence: Evidence, miss_share: float) -> float:
    fit, reference = evidence.fit, evidence.reference
    own_ms = fit.prefill_ms(reference.input_tokens, reference.shared_tokens)
    return own_ms + miss_share * fit.prefill_ms(reference.shared_tokens)
