"""Whether one run's TTFT differs from another's by more than their noise."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ttft.diagnose.figures import finite, series_of, warm
from ttft.diagnose.summary import Summary
from ttft.record.percentiles import PERCENTILES, Series, samples_needed, wilson_interval
from ttft.units import duration

# The 5% chance of a false verdict is shared out, so that the intervals hold all together.
_CONFIDENCE = {"p50": 0.96, "p90": 0.997, "p95": 0.997, "p99": 0.997}
_FAILURES_CRITICAL = 2.58
# Two runs of one set-up differ by this much, however many requests they hold.
_LEAST_CHANGE, _LEAST_CHANGE_MS = 0.02, 0.5
# An interval that only just leaves out 0 does so in half of all runs. With twice the requests, it
# does in about four of five.
_POWER_FACTOR = 2
_LEAST_FOR_AN_INTERVAL = 30
_SAME_LENGTH_SHARE, _SAME_LENGTH_TOKENS = 0.1, 2
_PAIRED_COMPONENTS = 8
_UNTIMED_MARGIN = 0.01  # So few could not move even p99.
_FAR_REQUESTS, _FAR_FACTOR = 6, 5
WHOLE_FALL = -0.9999  # Only a failure, which is infinitely slow, gives a fall of 100%.
_LOG_OF_TINY = math.log(1e-6)


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    SAME = "not distinguishable"


@dataclass(frozen=True, slots=True)
class Change:
    """Shares are relative to before: 0.2 is 20% slower. Infinity stands for unbounded."""

    before_ms: float
    after_ms: float
    share: float
    low_share: float
    high_share: float
    is_supported: bool
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class Settling:
    """The size of run that would likely show a change, which these runs were too short for."""

    percentile: str
    change_share: float  # As seen, or else the least that counts.
    requests: int  # On each side.
    more_requests: int  # Than the shorter run had. 0 if these would have shown it.


@dataclass(frozen=True, slots=True)
class Comparison:
    before: Summary
    after: Summary
    changes: dict[str, dict[str, Change]]  # By metric, then percentile.
    verdict: Verdict
    reason: str
    warnings: list[str]
    settling: Settling | None  # If they are not distinguishable.

    @property
    def unanswered_sides(self) -> list[str]:
        sides = {"before": self.before.figures, "after": self.after.figures}
        return [name for name, side in sides.items() if side.failed == side.requests]

    def violations(self, tolerated_share: float) -> list[str]:
        """For a gate: shown to be worse, and by more than is tolerated; or failing more."""
        found = [
            f"TTFT {name} is {f'{change.share:.0%} ' if math.isfinite(change.share) else ''}worse"
            for name, change in self.changes["ttft"].items()
            if change.verdict is Verdict.WORSE and change.share > tolerated_share
        ]
        before, after = _failed_share(self.before), _failed_share(self.after)
        if after > before or after == 1:
            found.append(f"{after:.1%} of requests failed, against {before:.1%} before")
        before, after = _untimed_share(self.before), _untimed_share(self.after)
        if after > before + _UNTIMED_MARGIN:
            found.append(f"{after:.1%} of requests have no TTFT, against {before:.1%} before")
        if self.after.info and not self.after.info.is_complete:
            found.append("the later run did not finish")
        guesses = dict.fromkeys([*self.before.guesses, *self.after.guesses])
        found += (guess.violation for guess in guesses if guess.bears_on_ttft)
        return found

    def to_json(self) -> dict[str, object]:
        sides = {"before": self.before, "after": self.after}
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "to_settle": self.settling,
            **{
                f"{metric}_ms": {name: _to_json(change) for name, change in changes.items()}
                for metric, changes in self.changes.items()
            },
            **{
                name: {
                    "requests": s.figures.requests,
                    "failed": s.figures.failed,
                    "without_first_token": s.figures.without_first_token,
                }
                for name, s in sides.items()
            },
            "warnings": self.warnings,
        }


def _to_json(change: Change) -> dict[str, object]:
    return {
        "before": finite(change.before_ms),
        "after": finite(change.after_ms),
        "change_ms": finite(change.after_ms - change.before_ms),
        "change_percent": finite(100 * change.share, 2),
        "interval_percent": [finite(100 * change.low_share, 2), finite(100 * change.high_share, 2)],
        "supported": change.is_supported,
        "verdict": change.verdict,
    }


def compare(before: Summary, after: Summary) -> Comparison:
    is_paired = bool(before.info and after.info and before.info.interleaved_with == after.info.id)
    first, second = warm(before.table), warm(after.table)
    changes = {
        metric: compare_series(series_of(first, metric), series_of(second, metric), is_paired)
        for metric in ("ttft", "ttfv", "tpot", "e2e")
    }
    verdict, name = overall_verdict(changes["ttft"])
    change = changes["ttft"][name]
    reason = f"TTFT {name} went from {duration(change.before_ms)} to {duration(change.after_ms)}"
    shares = f"from {_untimed_share(before):.1%} to {_untimed_share(after):.1%}"
    if _is_commoner(_untimed_share, after, before):
        verdict, reason = Verdict.WORSE, f"requests with no first token went {shares}"
    elif before.figures.without_first_token or after.figures.without_first_token:
        reason += f", leaving out the requests with no first token, which went {shares}"
    if _is_commoner(_failed_share, after, before):
        verdict = Verdict.WORSE
        reason = f"failures went from {_failed_share(before):.1%} to {_failed_share(after):.1%}"
    for caveat in dict.fromkeys([*before.caveats, *after.caveats]):
        reason += f". {caveat.removesuffix('.')}"
    settling = None
    if verdict is Verdict.SAME:
        settling = _settling(changes["ttft"], series_of(first, "ttft"), series_of(second, "ttft"))
    return Comparison(before, after, changes, verdict, reason, _warnings(before, after), settling)


def _settling(changes: dict[str, Change], before: Series, after: Series) -> Settling | None:
    """For the change that is nearest to being shown, or else for the least that counts at p50."""
    median = changes["p50"]
    if not math.isfinite(median.share):
        return None
    shorter = min(len(before), len(after))
    # Two runs of this length would be as certain as these two are.
    size = statistics.harmonic_mean([len(before), len(after)])

    def settling_of(name: str, share: float, margin: float) -> Settling:
        """An interval narrows with the root of the number of requests."""
        if math.isfinite(margin):
            needed = _POWER_FACTOR * size * (margin / math.log1p(share)) ** 2
        else:
            needed = max(_POWER_FACTOR * size, _LEAST_FOR_AN_INTERVAL)
        requests = math.ceil(max(needed, samples_needed(PERCENTILES[name])))
        return Settling(name, round(share, 4), requests, max(requests - shorter, 0))

    seen = [
        settling_of(name, change.share, _margin(change))
        for name, change in changes.items()
        if _matters(change.before_ms, change.after_ms)
        and (name == "p50" or math.isfinite(_margin(change)))
    ]
    if seen:
        return min(seen, key=lambda settling: settling.requests)
    least_share = max(_LEAST_CHANGE, _LEAST_CHANGE_MS / math.exp(_log(median.before_ms)))
    return settling_of("p50", least_share, _margin(median))


def _margin(change: Change) -> float:
    """The side of its interval that faces no change, on a log scale. Infinite if it has no end."""
    end_share = change.low_share if change.share > 0 else change.high_share
    if not all(WHOLE_FALL < share < math.inf for share in (change.share, end_share)):
        return math.inf
    return abs(math.log1p(change.share) - math.log1p(end_share))


def _matters(before_ms: float, after_ms: float) -> bool:
    is_large = abs(_log(after_ms) - _log(before_ms)) > _LEAST_CHANGE
    return is_large and abs(after_ms - before_ms) > _LEAST_CHANGE_MS


def overall_verdict(changes: dict[str, Change]) -> tuple[Verdict, str]:
    """Worse at any percentile is worse. Also returns the percentile that decided it."""
    for verdict in (Verdict.WORSE, Verdict.BETTER):
        for name, change in changes.items():
            if change.verdict is verdict:
                return verdict, name
    return Verdict.SAME, "p50"


def compare_series(before: Series, after: Series, is_paired: bool = False) -> dict[str, Change]:
    return {name: _change(before, after, name, is_paired) for name in PERCENTILES}


def _change(before: Series, after: Series, name: str, is_paired: bool) -> Change:
    """Joins the two percentiles' own intervals on a log scale (Zou and Donner, 2008)."""
    share = PERCENTILES[name]
    before_ms, after_ms = before.quantile(share), after.quantile(share)
    (before_low, before_high), (after_low, after_high) = (
        map(_log, series.interval(share, _CONFIDENCE[name])) for series in (before, after)
    )
    centre = _log(after_ms) - _log(before_ms)
    if math.isfinite(centre):
        together = _drift_correlation(before, after, share) if is_paired else 0.0
        low = centre - _joined(_log(after_ms) - after_low, before_high - _log(before_ms), together)
        high = centre + _joined(after_high - _log(after_ms), _log(before_ms) - before_low, together)
    else:
        low, high = after_low - before_high, after_high - before_low
    is_supported = before.supports(share) and after.supports(share)
    verdict = Verdict.SAME
    if is_supported and _matters(before_ms, after_ms) and (low > 0 or high < 0):
        verdict = Verdict.WORSE if low > 0 else Verdict.BETTER
    elif name == "p50" and _matters(before_ms, after_ms) and _are_far_apart(before, after):
        verdict = Verdict.WORSE if after_ms > before_ms else Verdict.BETTER
    change, low, high = map(math.expm1, (centre, low, high))
    return Change(before_ms, after_ms, change, low, high, is_supported, verdict)


def _are_far_apart(first: Series, second: Series) -> bool:
    """A short run that drifts has no interval, but no drift opens such a gap."""
    if min(len(first), len(second)) < _FAR_REQUESTS:
        return False
    quick, slow = sorted((first, second), key=lambda series: series.quantile(0.5))
    return slow.quantile(0.25) > _FAR_FACTOR * quick.quantile(0.75)


def _log(ms: float) -> float:
    return _LOG_OF_TINY if ms <= 0 else math.log(ms)


def _joined(first: float, second: float, correlation: float) -> float:
    if math.isinf(first + second):
        return math.inf
    return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0.0))


def _drift_correlation(before: Series, after: Series, share: float) -> float:
    """How far interleaved runs drifted together. Taken low, since chance also correlates."""
    if min(len(before), len(after)) < 4 * _PAIRED_COMPONENTS:
        return 0.0
    first, second = (series.components(share, _PAIRED_COMPONENTS) for series in (before, after))
    size = float(np.linalg.norm(first) * np.linalg.norm(second))
    correlation = min(max(float(first @ second) / size, 0.0), 0.999) if size else 0.0
    return max(math.tanh(math.atanh(correlation) - 1 / math.sqrt(_PAIRED_COMPONENTS - 2)), 0.0)


def _failed_share(summary: Summary) -> float:
    return summary.figures.failed / summary.figures.requests if summary.figures.requests else 1.0


def _untimed_share(summary: Summary) -> float:
    """Rows that were left out, and requests with neither a first token nor an error."""
    figures, left_out = summary.figures, sum(summary.skipped.values())
    return (figures.without_first_token + left_out) / max(figures.requests + left_out, 1)


def _is_commoner(share_of: Callable[[Summary], float], first: Summary, second: Summary) -> bool:
    (low, _), (_, high) = (
        wilson_interval(share_of(side), max(side.figures.requests, 1), _FAILURES_CRITICAL)
        for side in (first, second)
    )
    return low > high or share_of(first) == 1 > share_of(second)


def _differing_lengths(before: Summary, after: Summary) -> Iterator[str]:
    for column in ("input_tokens", "output_tokens"):
        first = Series(before.table[column]).quantile(0.5)
        second = Series(after.table[column]).quantile(0.5)
        if abs(first - second) > _SAME_LENGTH_SHARE * first + _SAME_LENGTH_TOKENS:
            yield f"median {column.replace('_', ' ')} {first:,.0f} against {second:,.0f}"


def _warnings(before: Summary, after: Summary) -> list[str]:
    differences = []
    if before.info and after.info:
        first, second = before.info.workload, after.info.workload
        differences += [
            f"{name} {first.get(name, 'unset')} against {second.get(name, 'unset')}"
            for name in {**first, **second}
            if first.get(name) != second.get(name) and name not in ("requests", "duration", "seed")
        ]
    differences = differences or list(_differing_lengths(before, after))
    warnings = [f"The workloads differ: {'; '.join(differences)}."] if differences else []
    for text in dict.fromkeys(before.warnings + after.warnings):
        sides = [
            name for name, side in (("Before", before), ("After", after)) if text in side.warnings
        ]
        warnings.append(f"{sides[0] if len(sides) == 1 else 'Both'}: {text}")
    return warnings
