"""Where in a sweep the wait rises, and where requests begin to fail."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ttft.diagnose.figures import Figures, Percentile
from ttft.units import counted, duration

# A rise is this many times the wait at a lighter load, and this much more.
_RISE_TIMES = 1.5
_LEAST_RISE_MS = 10.0
_FLAT_TIMES = 1.2
_WATCHED = ("p50", "p95")


class SweptStep(NamedTuple):
    value: float
    figures: Figures
    is_client_limited: bool

    def wait(self, percentile: str) -> Percentile:
        return self.figures.percentiles["ttft"][percentile]


class Rise(NamedTuple):
    step: SweptStep
    percentile: str
    lighter: SweptStep  # The quickest step before it.


def find_rise(steps: Sequence[SweptStep]) -> Rise | None:
    """The first step from which on every step waits longer. One slow step amid others is noise."""
    timed = _timed(steps)
    for index in range(1, len(timed)):
        for name in _WATCHED:
            lighter = min(timed[:index], key=lambda step: step.wait(name).ms)
            base_ms = lighter.wait(name).ms
            least_ms = max(_RISE_TIMES * base_ms, base_ms + _LEAST_RISE_MS)
            rise = Rise(timed[index], name, lighter)
            has_risen = all(step.wait(name).ms > least_ms for step in timed[index:])
            # The tail of a short step is one or two requests.
            if has_risen and (name == "p50" or _is_clear(rise)):
                return rise
    return None


def describe_sweep(swept: str, steps: Sequence[SweptStep]) -> str:
    sentences = [_describe_waits(swept, steps)]
    failing = [step for step in sorted(steps, key=lambda step: step.value) if step.figures.failed]
    if failing:
        first = failing[0]
        sentences.append(
            f"Requests first fail at {_load(swept, first.value)}: "
            f"{first.figures.failed:,} of {first.figures.requests:,}."
        )
    return " ".join(sentences)


def _timed(steps: Sequence[SweptStep]) -> list[SweptStep]:
    """From the lightest to the heaviest. A step that was cut off may have no wait at all."""
    timed = (step for step in steps if not math.isnan(step.wait("p50").ms))
    return sorted(timed, key=lambda step: step.value)


def _is_clear(rise: Rise) -> bool:
    return rise.step.wait(rise.percentile).low_ms > rise.lighter.wait(rise.percentile).ms


def _load(swept: str, value: float) -> str:
    if swept == "concurrency":
        return counted(round(value), "user")
    if swept == "input-tokens":
        return counted(round(value), "prompt token")
    return f"{value:,g} {'request' if value == 1 else 'requests'} a second"


def _describe_waits(swept: str, steps: Sequence[SweptStep]) -> str:
    if rise := find_rise(steps):
        return _describe_rise(swept, rise, _timed(steps)[-1])
    answered = [step for step in _timed(steps) if math.isfinite(step.wait("p50").ms)]
    if len(answered) < 2:
        return "Too few steps were answered to show where the wait rises."
    waits_ms = [step.wait("p50").ms for step in answered]
    is_flat = waits_ms[-1] <= max(_FLAT_TIMES * waits_ms[0], waits_ms[0] + _LEAST_RISE_MS)
    return (
        f"The wait {'does not rise' if is_flat else 'rises only a little'} between "
        f"{answered[0].value:,g} and {_load(swept, answered[-1].value)}: p50 stays between "
        f"{duration(min(waits_ms))} and {duration(max(waits_ms))}."
    )


def _describe_rise(swept: str, rise: Rise, heaviest: SweptStep) -> str:
    step, name, lighter = rise
    risen_ms, heaviest_ms = step.wait(name).ms, heaviest.wait(name).ms
    before = f"{duration(lighter.wait(name).ms)} at {lighter.value:,g}"
    text = f"The wait rises at {_load(swept, step.value)}: "
    if math.isinf(risen_ms):
        text += f"{name} was {before}, and here too many requests fail to give one."
    else:
        text += f"{name} is {duration(risen_ms)} there, against {before}"
        if heaviest is not step and math.isfinite(heaviest_ms):
            text += f", and it reaches {duration(heaviest_ms)} at {heaviest.value:,g}"
        text += "."
        if not _is_clear(rise):
            text += " That step had too few requests to be sure."
    if step.is_client_limited:
        text += " The load tester was itself the limit there, so the server may bear more."
    return text
