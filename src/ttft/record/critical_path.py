"""Charging overlapping stages by the critical path, so that their charges sum to the wait."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ttft.record.record import Stage, is_retrieval

# Clocks of different spans disagree by about this much.
_SLACK_MS = 0.05


@dataclass(slots=True)
class Span:
    name: str
    start_ms: float
    end_ms: float = math.inf
    holds_call: bool = False  # The model call was made inside it.
    children: list["Span"] = field(default_factory=list)


def charge(spans: list[Span], until_ms: float, end_ms: float) -> tuple[list[Stage], float]:
    """Returns every stage, and the time before `until_ms` that none of them is charged.

    Walking back from `until_ms`, each moment goes to the stage that ended last, as that is the one
    being waited for. A stage that outlived the wait was not. `end_ms` ends any that never did.
    """
    stages: list[Stage] = []
    return stages, _charge(spans, "", 0.0, until_ms, until_ms, end_ms, stages)


def _charge(
    spans: list[Span],
    parent: str,
    from_ms: float,
    to_ms: float,
    deadline_ms: float,
    end_ms: float,
    stages: list[Stage],
) -> float:
    cursor_ms, free_ms = to_ms, max(to_ms - from_ms, 0.0)
    ordered = sorted(spans, key=_end_of, reverse=True) if len(spans) > 1 else spans
    for number, span in enumerate(ordered):
        is_repeat = parent.rpartition("/")[2] == span.name
        name = parent if is_repeat else f"{parent}/{span.name}" if parent else span.name
        stage = Stage(name, round(span.start_ms, 3), round(min(span.end_ms, end_ms), 3))
        low_ms = high_ms = cursor_ms
        if span.holds_call or span.end_ms <= deadline_ms + _SLACK_MS:
            low_ms, high_ms = max(span.start_ms, from_ms), min(span.end_ms, cursor_ms)
        if span.holds_call:  # It takes over only once the stages beside it are done.
            low_ms = max(
                [low_ms, *(s.end_ms for s in ordered[number + 1 :] if s.end_ms <= high_ms)]
            )
        own_ms = max(high_ms - low_ms, 0.0)
        if own_ms:
            cursor_ms, free_ms = low_ms, free_ms - own_ms
            if number + 1 < len(ordered) and not is_retrieval(parent):
                beside_ms = _beside(ordered[number + 1 :], span, low_ms, high_ms)
                stage.shadowed_ms = round(max(beside_ms, default=0.0), 3)
        if span.children:
            inner_deadline_ms = min(span.end_ms, deadline_ms)
            own_ms = _charge(
                span.children, name, low_ms, high_ms, inner_deadline_ms, end_ms, stages
            )
        stage.charged_ms = round(own_ms, 3)
        stages.append(stage)
    return free_ms


def _end_of(span: Span) -> float:
    return span.end_ms


def _beside(others: list[Span], span: Span, low_ms: float, high_ms: float) -> Iterator[float]:
    for other in others:
        if other.end_ms > low_ms and is_retrieval(other.name) != is_retrieval(span.name):
            yield max(min(other.end_ms, high_ms) - max(other.start_ms, low_ms), 0.0)


def retrieval_window(stages: list[Stage], until_ms: float) -> tuple[float, float] | None:
    found = [stage for stage in stages if is_retrieval(stage.name) and stage.start_ms < until_ms]
    if not found:
        return None
    return min(s.start_ms for s in found), min(max(s.end_ms for s in found), until_ms)
