"""Statistics for timing samples."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from statistics import NormalDist, median, quantiles

_BLOCKS = 20
_DRIFT = 0.05
_LEAST_BEYOND = 5


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Return a distribution-free interval for the median of samples given in the order taken.

    System noise is correlated over seconds, so runs of samples count as one observation. Too few samples
    for the confidence give their whole range.
    """
    count = min(_BLOCKS, len(samples))
    edges = [len(samples) * block // count for block in range(count + 1)]
    blocks = sorted(median(samples[start:stop]) for start, stop in pairwise(edges))
    trim = 0
    while sum(math.comb(count, below) for below in range(trim + 2)) / 2**count <= (1 - confidence) / 2:
        trim += 1
    centre = median(samples)
    return min(blocks[trim], centre), max(blocks[-1 - trim], centre)


def percentile(samples: Sequence[float], q: float) -> float | None:
    """Return the sample that `q` percent do not exceed, or `None` if fewer than five would lie beyond it."""
    if round(len(samples) * min(q, 100 - q) / 100, 6) < _LEAST_BEYOND:
        return None
    return sorted(samples)[math.ceil(round(len(samples) * q / 100, 6)) - 1]


def percentile_interval(samples: Sequence[float], q: float, confidence: float = 0.95) -> tuple[float, float]:
    """Return a distribution-free interval for a percentile. How many samples fall below it is binomial."""
    ordered, expected = sorted(samples), len(samples) * q / 100
    margin = NormalDist().inv_cdf((1 + confidence) / 2) * math.sqrt(expected * (1 - q / 100))
    low, high = math.floor(expected - margin), math.ceil(expected + margin)
    return ordered[max(low - 1, 0)], ordered[min(high, len(ordered) - 1)]


@cache
def student_quantile(freedom: int, risk: float) -> float:
    """Return the value that Student's t exceeds with probability `risk`.

    SciPy has this, but installing SciPy can upgrade a project's NumPy.
    """
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        if _student_coverage(freedom, angle) < 1 - 2 * risk:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(low)


def _student_coverage(freedom: int, angle: float) -> float:
    """Return the chance that |t| < sqrt(freedom) * tan(angle). For whole degrees of freedom, the series is finite."""
    odd = freedom % 2
    series, term = 0.0, math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * series) if odd else math.sin(angle) * series


def drifts(samples: Sequence[float]) -> bool:
    """Tell whether the first and last thirds are over 5% apart, with no overlap of their quartiles."""
    third = len(samples) // 3
    if third < 4:
        return False
    lower, upper = sorted((quantiles(samples[:third]), quantiles(samples[-third:])), key=lambda q: q[1])
    return lower[2] < upper[0] and upper[1] > lower[1] * (1 + _DRIFT)


def spread(values: Sequence[float]) -> float:
    """Return how far the highest is above the lowest, as a fraction, once a tenth at each end is left out."""
    ordered, trim = sorted(values), len(values) // 10
    return ordered[-1 - trim] / ordered[trim] - 1 if ordered else 0.0
