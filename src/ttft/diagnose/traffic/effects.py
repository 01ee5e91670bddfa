"""Traits that separate slow requests from quick ones by more than chance, or than their lengths."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.traffic.baseline import learn_baseline
from ttft.diagnose.traffic.neighbours import Neighbours
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.stats import Floats, chance_of_greater, evenly
from ttft.record.table import Mask, Table

_SAMPLE = 2000
_MAX_EFFECTS = 3
_OF_OTHER_CAUSES = ("cache-off", "short-keep-alive")
_LEAST_EACH_WAY = 3
_SEPARATES = 0.8  # One with the trait must be slower than one without this often...
_CRITICAL_Z = 2.6  # ...and Mann and Whitney's test must put chance under about 1 in 200.
_LEAST_GAP_SHARE = 0.3
_ALIKE_FACTOR = 2.5  # Prompts further apart in length differ in more than a fit can allow for.
_MOST_COST_FACTOR = 2  # Of the usual gap. Beyond it, a request was slow for another reason too.


class Distinction(Enum):
    FEATURE = auto()
    BESIDE = auto()  # A request with the feature was in flight.
    AFTER_OPTION = auto()
    AFTER_MODEL = auto()
    UNCACHED = auto()  # By the file's own column.


@dataclass(frozen=True, slots=True)
class _Candidate:
    trait: Distinction
    name: str
    has: Mask
    lacks: Mask  # Those to compare with.


@dataclass(frozen=True, slots=True)
class Effect:
    trait: Distinction
    name: str
    costs_ms: Floats
    requests: int
    with_ms: float  # The median of those that have it.
    without_ms: float  # What they would take without.


def find_effects(
    table: Table,
    neighbours: Neighbours,
    timeline: Timeline | None,
    took_ms: Floats,
    tokens: Floats,
    cached: Floats,
) -> list[Effect]:
    """The costliest first; each later one is of the time that the earlier left."""
    candidates = [
        each
        for each in _candidates(table, neighbours, timeline)
        if min(each.has.sum(), each.lacks.sum()) >= _LEAST_EACH_WAY
    ]
    prefill_ms = table["prefill_ms"].astype(float)
    effects: list[Effect] = []
    while len(effects) < _MAX_EFFECTS:
        found = (_effect_of(each, took_ms, prefill_ms, tokens, cached) for each in candidates)
        best = max(filter(None, found), key=lambda effect: effect.costs_ms.sum(), default=None)
        if best is None:
            break
        effects.append(best)
        took_ms = took_ms - best.costs_ms
        candidates = [c for c in candidates if (c.trait, c.name) != (best.trait, best.name)]
    return effects


def _candidates(
    table: Table, neighbours: Neighbours, timeline: Timeline | None
) -> Iterator[_Candidate]:
    for trait, labels in (
        (Distinction.AFTER_OPTION, neighbours.changed_options),
        (Distinction.AFTER_MODEL, neighbours.other_model),
    ):
        if (has := ~labels.among([None])).any():
            yield _Candidate(trait, labels.where(has).commonest() or "", has, ~has)
    if (is_uncached := table["cache_hit"] == 0).any():
        yield _Candidate(Distinction.UNCACHED, "", is_uncached, table.flag("cache_hit"))

    by_rows: dict[bytes, tuple[list[str], Mask]] = {}
    for feature in sorted(set(",".join(filter(None, table.labels("features").names)).split(","))):
        if not feature or feature in _OF_OTHER_CAUSES:
            continue
        has = table.has_feature(feature)
        # Features that always come together can't be told apart, and are named together.
        by_rows.setdefault(has.tobytes(), ([], has))[0].append(feature)
    for features, has in by_rows.values():
        yield _Candidate(Distinction.FEATURE, ",".join(features), has, ~has)
        if timeline:
            # Any company may slow a request, so only those with other company are compared.
            is_beside = timeline.waits_beside(has) & ~has
            has_other_company = timeline.waits_beside(~has) & ~has & ~is_beside
            yield _Candidate(Distinction.BESIDE, ",".join(features), is_beside, has_other_company)


def _effect_of(
    candidate: _Candidate, took_ms: Floats, prefill_ms: Floats, tokens: Floats, cached: Floats
) -> Effect | None:
    has, lacks = (np.flatnonzero(mask) for mask in (candidate.has, candidate.lacks))
    has, lacks = has[evenly(len(has), _SAMPLE)], lacks[evenly(len(lacks), _SAMPLE)]
    length_factor = max(np.median(tokens[has]), 1) / max(np.median(tokens[lacks]), 1)
    if length_factor > _ALIKE_FACTOR:
        if np.isnan(prefill_ms).any():
            return None
        took_ms = np.maximum(took_ms - prefill_ms, 0)

    def due_ms(rows: np.ndarray) -> Floats:
        """What every request would take if it were like these."""
        baseline = learn_baseline(took_ms[rows], tokens[rows], cached[rows], None, False)
        return baseline.fit.ttft_ms(tokens, cached)

    without_ms = due_ms(lacks)
    excess_ms = took_ms - without_ms
    usual_ms = float(np.median(excess_ms[lacks]))
    # Each side's fit must show the gap, so that neither's extrapolation can make one.
    gap_ms = float(np.median(excess_ms[has])) - usual_ms
    with_ms = due_ms(has)
    reverse_gap_ms = float(np.median((with_ms - took_ms)[lacks]))
    plain_ms = float(np.median(without_ms[has])) + usual_ms
    chance = chance_of_greater(excess_ms[has], excess_ms[lacks])
    z = (chance - 0.5) * (12 * len(has) * len(lacks) / (len(has) + len(lacks) + 1)) ** 0.5
    is_large = min(gap_ms, reverse_gap_ms) > max(MIN_GAIN_MS, _LEAST_GAP_SHARE * plain_ms)
    if not (is_large and chance >= _SEPARATES and z >= _CRITICAL_Z):
        return None
    most_ms = _MOST_COST_FACTOR * np.maximum(with_ms - without_ms, gap_ms)
    costs_ms = np.clip(excess_ms - usual_ms, 0, np.minimum(most_ms, took_ms))
    return Effect(
        trait=candidate.trait,
        name=candidate.name,
        costs_ms=np.where(candidate.has, costs_ms, 0),
        requests=int(candidate.has.sum()),
        with_ms=plain_ms + gap_ms,
        without_ms=plain_ms,
    )
