"""The reference workload's wait on the examined endpoint, part by part."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.finding import Claim
from ttft.diagnose.fit import is_beyond
from ttft.diagnose.ledger import Ledger, Origin
from ttft.diagnose.probes.answer import Holding
from ttft.diagnose.probes.evidence import Probed
from ttft.diagnose.probes.floor import Floor, Witness, is_material, read_floor
from ttft.diagnose.probes.own import OwnRequest
from ttft.diagnose.probes.samples import Timing, prompt_tokens
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.record.run import Step
from ttft.servers.remedy import Advice, Remedy
from ttft.units import duration

# What was measured may be this many times the fit's figure, and still count as prefill.
_MOST_PREFILL_OVER_FIT = 1.5
# A prompt has the reference's length if it is within this share of it, and these tokens.
_SAME_LENGTH_SHARE = 0.02
_SAME_LENGTH_TOKENS = 8
_ANSWER_REACH = 1.25  # An answer tells of one that is up to this many times as long.
_GATEWAY_ORIGINS = {Witness.NEXT_HOP: Origin.MEASURED, Witness.HEADER: Origin.REPORTED}


@dataclass(slots=True)
class Price:
    """A request on a fresh connection, as after a pause: SDKs drop idle ones within seconds."""

    seen: Probed
    miss_share: float  # How often its shared prefix is computed again.
    alone_ms: float  # From sending to the first token computed, with nobody else there.
    is_measured: bool
    reported_prefill_ms: float | None

    @property
    def floor(self) -> Floor:
        return read_floor(self.seen)

    @property
    def own(self) -> OwnRequest | None:
        """The user's own request, where it stands for the reference."""
        return self.seen.own if self.seen.examination.is_own_reference else None

    @property
    def extrapolated_from(self) -> str | None:
        """What was measured, if the reference lies well beyond it."""
        seen, buffering = self.seen, self.seen.buffering
        if self.own:
            return None
        if not self.is_measured and is_beyond(seen.fit, seen.reference.input_tokens):
            return f"prompts of up to {seen.fit.longest_prompt_tokens:,} tokens"
        is_longer = seen.reference.output_tokens > _ANSWER_REACH * buffering.answer_tokens
        if self.held_back.ms and buffering.kind is Holding.WHOLE and is_longer:
            return f"answers of {buffering.answer_tokens:,} tokens"
        return None

    @property
    def traits_ms(self) -> float:
        """What the traits of the user's request cost. Where their costs overlap, the largest."""
        if (own := self.seen.own) is None:
            return 0.0
        costs_ms = [t.cost.ms for t in own.features if t.is_in_headline and t.cost.is_significant]
        fits = sum(costs_ms) <= own.wait_ms - self.alone_ms
        return sum(costs_ms) if fits else max(costs_ms, default=0.0)

    @property
    def gateway(self) -> Timing:
        """On the reference's prompt, as far as one that long was tried."""
        hop = self.seen.hop
        return hop.on_long if hop and hop.grows_with_length else self.floor.gateway

    def _within_own(self, timing: Timing, taken_ms: float = 0.0) -> Timing:
        """No more than the user's own request was seen to have room for."""
        if self.own is None:
            return timing
        room_ms = max(self.own.wait_ms - self.alone_ms - self.traits_ms - taken_ms, 0.0)
        return Timing(min(timing.ms, room_ms), timing.error_ms)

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
        measured_share = self.prefill_ms / max(self.modelled_prefill_ms, 1e-9)
        return saving.scaled(min(measured_share, _MOST_PREFILL_OVER_FIT))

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
        if self.own and self.own.thinking_ms:
            return self._within_own(Timing(self.own.thinking_ms))
        return self._within_own(self.seen.thinking.delay.scaled(self.seen.decode_slowdown))

    @property
    def held_back(self) -> Timing:
        buffering = self.seen.buffering
        held = buffering.held
        if buffering.kind is not Holding.TIMER:
            held = self._within_own(held.scaled(self.seen.decode_slowdown), self.thinking.ms)
        return held if is_material(held, self.seen.reference.target_ms) else Timing()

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
        seen, floor, route, own = self.seen, self.floor, self.seen.route, self.own
        fresh_ms = route.new_connection.ms if route.new_connection else 0.0
        # The burst's queue already holds part of such a wait.
        blocked_ms = max(self.behind_long_prompt.ms - self.queue.ms, 0.0)
        after_ms = self.traits_ms + self.thinking.ms + max(self.held_back.ms - floor.timer_ms, 0.0)
        alone_ms = own.wait_ms if own else self.alone_ms + after_ms
        ledger = Ledger.of(fresh_ms + self.queue.ms + blocked_ms + alone_ms)

        is_all_handshake = route.new_connection == route.handshake
        connection_origin = Origin.MEASURED if is_all_handshake else Origin.INFERRED
        ledger.claim("connection", connection_origin, fresh_ms if route.handshake else None)
        ledger.claim("reused connection", Origin.INFERRED, floor.reused_connection.ms or None)
        ledger.claim(
            "round trip", Origin.MEASURED, seen.round_trip_ms if route.round_trip else None
        )
        if floor.gateway_witness:
            origin = _GATEWAY_ORIGINS.get(floor.gateway_witness, Origin.INFERRED)
            ledger.claim("gateway", origin, self.gateway.ms or None)
        ledger.claim("queue", Origin.INFERRED, self.queue.ms or None)
        ledger.claim("behind long prompt", Origin.INFERRED, blocked_ms or None)
        ledger.claim("model load", Origin.REPORTED, floor.load.ms or None)
        ledger.claim("request features", Origin.MEASURED, self.traits_ms or None)

        # What comes after prefill is kept for its own phases.
        later_ms = self.thinking.ms + self.held_back.ms

        def claim_before_output(name: str, origin: Origin, claimed_ms: float) -> None:
            ledger.claim(name, origin, min(claimed_ms, float(ledger.left_ms[0]) - later_ms))

        reported_ms = own.reported_prefill_ms if own else self.reported_prefill_ms
        # A server's own prefill time covers some of what the fit books as fixed.
        floor_ms = min(
            seen.fit.a_ms, (own.wait_ms if own else self.alone_ms) - (reported_ms or 0.0)
        )
        named = (floor.gateway, floor.reused_connection, floor.load)
        floor_ms -= seen.round_trip_ms + floor.timer_ms + sum(part.ms for part in named)
        claim_before_output("server floor", Origin.INFERRED, floor_ms)
        if reported_ms is None:
            claim_before_output("prefill", Origin.INFERRED, self.modelled_prefill_ms)
        else:
            claim_before_output("prefill", Origin.REPORTED, reported_ms)
        ledger.claim("thinking", Origin.INFERRED, self.thinking.ms or None)
        ledger.claim("held back", Origin.INFERRED, self.held_back.ms or None)
        return ledger


def price(evidence: Probed) -> Price:
    """From the cache probe's requests where they had the reference's shape, else from the fit."""
    reference, cache, samples = evidence.reference, evidence.cache, evidence.samples
    if not cache.exists or reference.shared_tokens <= cache.too_short_tokens:
        miss_share = 1.0
    else:
        miss_share = cache.miss_share if cache.is_intermittent else 0.0
    slack_tokens = _SAME_LENGTH_SHARE * reference.input_tokens + _SAME_LENGTH_TOKENS
    alike = [
        record
        for record in samples.of(Step.CACHE_REPEAT)
        if record.planned_cached_tokens == reference.shared_tokens
        and abs(prompt_tokens(record) - reference.input_tokens) <= slack_tokens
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
