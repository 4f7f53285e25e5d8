"""How much the speed of this machine moves by itself."""

import time
from collections.abc import Callable
from statistics import median, quantiles

_WINDOWS = 30
_WINDOW = 0.1


def _work() -> None:
    sum(number * number for number in range(10_000))


def describe(threshold: float, work: Callable[[], None] = _work, clock: Callable[[], float] = time.perf_counter) -> str:
    """Time the same work over and over, and compare the medians of short stretches."""
    medians = []
    for _ in range(_WINDOWS):
        samples, stop = [], clock() + _WINDOW
        while (started := clock()) < stop:
            work()
            samples.append(clock() - started)
        medians += [median(samples)] if samples else []
    fast, *_, slow = quantiles(medians, n=10, method="inclusive")
    spread = slow / fast - 1
    found = f"the same work's time moves by {spread:.1%} within {_WINDOWS * _WINDOW:.0f} s on the host"
    if spread < threshold / 2:
        return f"quiet: {found}."
    return (
        f"noisy: {found}. Separate runs cannot show a change of {threshold:.0%}. The gate pairs its samples and "
        "can, in more time; if cases stay inconclusive, raise --accel-gate-time."
    )
