"""When requests are due in an open loop. The schedule depends on nothing that a server does."""

import math
import random
from collections.abc import Iterator
from enum import StrEnum


class Arrivals(StrEnum):
    CONSTANT = "constant"
    POISSON = "poisson"
    GAMMA = "gamma"


def due_times_s(
    arrivals: Arrivals,
    burstiness: float,
    rates_per_s: tuple[float, float],
    ramp_s: float,
    source: random.Random,
) -> Iterator[float]:
    """An endless schedule whose rate goes from the first to the second over `ramp_s`, then holds.

    Burstiness is the gaps' deviation over their mean, which for Poisson arrivals is 1.
    """
    first, last = rates_per_s
    slope = (last - first) / ramp_s
    due_in_ramp = (first + last) / 2 * ramp_s
    shape = burstiness**-2 if arrivals is Arrivals.GAMMA else 1.0
    count = 0.0  # A process of rate 1, which the ramp stretches.
    while True:
        if count > due_in_ramp:
            yield ramp_s + (count - due_in_ramp) / last
        else:
            yield 2 * count / (first + math.sqrt(max(first**2 + 2 * slope * count, 0.0)))
        count += 1.0 if arrivals is Arrivals.CONSTANT else source.gammavariate(shape, 1 / shape)
