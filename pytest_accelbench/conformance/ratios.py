"""Is one time the right multiple of another, on a machine whose speed drifts? This needs no torch."""

import math
import time
from collections.abc import Callable
from statistics import median

from .._util.contention import Contention
from .._util.stats import median_interval
from .._util.units import format_time
from ..measure.timing.sampling import CONTENDED
from .outcomes import fail, inconclusive

__tracebackhide__ = True

#: Does some work and returns the seconds that it took.
Reading = Callable[[], float]
#: The lowest and the highest ratio that is right.
Band = tuple[float, float]

#: The independent clock. `--benchmark-timer` does not reach it.
clock = time.perf_counter

_LOOKS = (8, 16, 24, 32, 48)
_LEAST_TO_FAIL = 16
# In less time than this, overheads would decide.
_SHORTEST = 1e-3
# They can also push a right timer a little past its band, so a failure is past it by this factor.
_CLEAR, _CLEAR_IF_EXACT = 1.15, 1.03
# Waiting for a core slows long work more than short work, so only an error of this factor is then a failure.
_GROSS = 10


def check_ratio(ours: Reading, theirs: Reading, band: Band, of: str, *, exact: bool = False) -> str:
    """Read the two in turn until the median of their ratios is sure to be inside the band, or outside it.

    Return the figure, in which `of` names the second reading. `exact` readings are a device's own, with no overhead.
    """
    ours(), theirs()  # A first call may compile or capture.
    low, high = band
    pairs: list[tuple[float, float]] = []
    contention = Contention(clock)
    for rounds in _LOOKS:
        while len(pairs) < rounds:
            pairs.append((ours(), theirs()) if len(pairs) % 2 else (theirs(), ours())[::-1])
        ratios = [first / second if second else math.inf for first, second in pairs]
        seconds = median(second for _, second in pairs)
        figure = f"{median(ratios):.3g} x {of} ({format_time(seconds)})"
        if seconds < _SHORTEST and not exact:
            inconclusive(f"{figure}, which is too short to judge by")
        least, most = median_interval(ratios)
        if low <= least and most <= high:
            return figure
        is_contended = contention.share() > CONTENDED
        slack = _CLEAR_IF_EXACT if exact else _CLEAR
        if is_contended:
            slack = _GROSS
        least, most = median_interval(ratios, 0.999)
        if rounds >= _LEAST_TO_FAIL and (most < low / slack or least > high * slack):
            fail(f"{figure}; it should be {low:.3g} to {high:.3g}")
    why = "other processes took the cores" if is_contended else f"it may be {least:.3g} to {most:.3g}"
    return inconclusive(f"{figure}; it should be {low:.3g} to {high:.3g}, and {why}")
