"""Which causes are worth a finding, and at which percentile to rank them."""

import numpy as np

from ttft.diagnose.finding import Cause, Finding, ranked
from ttft.diagnose.probes.samples import MIN_GAIN_MS
from ttft.diagnose.traffic.evidence import describe, place_of_break, unpriced
from ttft.diagnose.traffic.gains import Gain, Gains
from ttft.diagnose.traffic.ledger import Ledger
from ttft.record.profile import Interval

# The target is for the median. The tail may take this many times as long.
ALLOWANCES = {"p50": 1, "p95": 2, "p99": 3}
_LEAST_SHARES = {"p50": 0.05, "p95": 0.2, "p99": 0.3}
_LEAST_REQUESTS = {"p50": 1, "p95": 20, "p99": 100}
_PREFILL = (Cause.LONG_PROMPT, Cause.SLOW_PREFILL)
# These are waste, where the others are the price of work that someone wanted.
_FAULTS = (
    *(Cause.QUEUEING, Cause.HEAD_OF_LINE, Cause.COLD_START, Cause.CONTENTION, Cause.RETRIES),
    *(Cause.BUFFERING, Cause.CACHE_ROUTING, Cause.NO_PREFIX_CACHE, Cause.UNSTABLE_PREFIX),
)


class TrafficFinding(Finding):
    """`gain_ms` is that at the percentile which ranks the findings."""

    gains_ms: dict[str, float] | None = None
    intervals_ms: dict[str, Interval] | None = None
    group: str | None = None
    where: str | None = None  # In the prompt.


class Pricing:
    def __init__(self, ledger: Ledger, target_ms: float) -> None:
        self._ledger, self._target_ms = ledger, target_ms
        gains = Gains(ledger.wait_ms)
        self.wait_ms = gains.before_ms
        self._gains = {
            cause: gains.of(cost_ms)
            for cause, cost_ms in ledger.causes.items()
            if cost_ms.max() >= MIN_GAIN_MS
        }
        self._shown_at = {
            cause: names
            for cause, by_name in self._gains.items()
            if (
                names := [name for name, gain in by_name.items() if self._counts(cause, name, gain)]
            )
        }

    def misses_target(self, name: str) -> bool:
        has_enough = len(self._ledger.wait_ms) >= _LEAST_REQUESTS[name]
        return has_enough and self.wait_ms[name] > ALLOWANCES[name] * self._target_ms

    def _counts(self, cause: Cause, name: str, gain: Gain) -> bool:
        share = gain.ms / self.wait_ms[name]
        if min(gain.ms, gain.likely_ms) < MIN_GAIN_MS:
            return False
        if self.misses_target(name):
            return share >= _LEAST_SHARES[name]
        # Within the target, only a fault that makes up most of the wait.
        is_noticed = name == "p50" or (name == "p95" and self.wait_ms[name] > self._target_ms)
        return cause in _FAULTS and is_noticed and share >= (0.5 if name == "p50" else 0.7)

    @property
    def percentile(self) -> str:
        """The median, unless the tail is far worse or only it has something to mend."""
        for name in ALLOWANCES:
            shown = [cause for cause, names in self._shown_at.items() if name in names]
            best_ms = max((self._gains[c][name].ms for c in shown if c not in _PREFILL), default=0)
            if best_ms > 0.25 * self.wait_ms[name]:
                return name
        return next((n for n in ALLOWANCES if any(n in s for s in self._shown_at.values())), "p50")

    def findings(self, percentile: str, group: str | None) -> list[TrafficFinding]:
        causes = list(self._shown_at)
        # Both would cure the same milliseconds, so only the one that fits is priced.
        if all(cause in causes for cause in _PREFILL):
            shorter, faster = (self._gains[cause][percentile].ms for cause in _PREFILL)
            causes.remove(_PREFILL[shorter >= faster / 2])
        found = [
            TrafficFinding(
                *(cause, self._gains[cause][percentile].ms),
                *describe(self._ledger, cause, self._target_ms),
                {name: gain.ms for name, gain in self._gains[cause].items()},
                {name: gain.interval_ms for name, gain in self._gains[cause].items()},
                group,
                place_of_break(self._ledger) if cause is Cause.UNSTABLE_PREFIX else None,
            )
            for cause in causes
        ]
        is_held = bool(np.mean(self._ledger.table.flag("buffered")) > 0.5)
        for cause, evidence, fix in unpriced(
            self._ledger, causes, is_held and self.misses_target("p50")
        ):
            found.append(TrafficFinding(cause, None, evidence, fix, group=group))
        if is_held and Cause.BUFFERING not in self._ledger.causes:
            # Decoding hides in the server's time, which therefore can't be laid to anything else.
            is_queue_seen = any(
                self._ledger.table.known(name).any()
                for name in ("queue_ms", "prefill_ms", "admission_ms")
            )
            inferred = (*_PREFILL, Cause.CONTENTION, *[Cause.QUEUEING] * (not is_queue_seen))
            found = [finding for finding in found if finding.cause not in inferred]
        return ranked(found)
