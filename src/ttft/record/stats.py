"""Statistics that several layers share."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def non_negative_least_squares(design: Floats, targets: Floats, columns: Iterable[int]) -> Floats:
    """Fit with the given columns, dropping any whose coefficient would be negative."""
    coefficients, kept = np.zeros(design.shape[1]), list(columns)
    while kept:
        solution = np.linalg.lstsq(design[:, kept], targets)[0]
        if solution.min() >= 0:
            coefficients[kept] = solution
            break
        del kept[int(solution.argmin())]
    return coefficients
