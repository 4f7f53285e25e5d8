"""Take more samples of a call whose budget on a time hangs on them."""

import time
from collections.abc import Callable, Mapping, Sequence

from .._util.stats import median_interval, percentile_interval
from ..collection.budgets import SLACK
from ..measure.timing.sampling import (
    Coordination,
    Sampler,
    SamplingConfig,
    Timeable,
    Timing,
    flags_of,
    timing,
    undisturbed,
)

__tracebackhide__ = True

# Before a budget fails, the call gets this many samples and all of max_time, so that a burst of noise has passed.
_LEAST_SAMPLES = 20
# While the interval has the limit within it, sampling goes on for this many times max_time.
_MOST_TIME = 10
# No doubling starts from more samples than this, which keeps a saved file small.
_MOST_SAMPLES = 20_000


def within_budget(
    sampler: Sampler, limits: Mapping[str, float], now: Callable[[], float] = time.perf_counter
) -> Sampler:
    """Return a sampler that goes on after `sampler`, doubling the samples until they decide the limits on times."""

    def sample(targets: Sequence[Timeable], sampling: SamplingConfig, coordination: Coordination) -> list[Timing]:
        timings = sampler(targets, sampling, coordination)
        series = [list(each.samples) for each in timings]

        def needs_more(spent: float) -> bool:
            return bool(coordination.agree(any(_needs_more(each, limits, sampling, spent) for each in series)))

        if not needs_more(0.0):
            return timings
        with coordination.alone(), undisturbed(sampling):
            started = now()
            while needs_more((now() - started) / len(targets)):
                for _ in range(min(map(len, series))):  # In rounds, since a comparison's speedups pair the samples.
                    for target, samples, earlier in zip(targets, series, timings, strict=True):
                        samples.append(coordination.time(target, earlier.calls))
        return [_extended(earlier, samples, sampling) for earlier, samples in zip(timings, series, strict=True)]

    return sample


def _needs_more(samples: list[float], limits: Mapping[str, float], sampling: SamplingConfig, spent: float) -> bool:
    """`spent` is the seconds that the extra samples have taken so far."""
    intervals = {"time": median_interval(samples, sampling.confidence)}
    if sampling.singly:
        intervals["p99"] = percentile_interval(samples, 99, sampling.confidence)
    for name in intervals.keys() & limits.keys():
        (low, high), limit = intervals[name], limits[name]
        if low <= limit and high <= limit * (1 + SLACK):
            continue
        allowed = sampling.max_time * (1 if low > limit else _MOST_TIME)
        if len(samples) < _LEAST_SAMPLES or (spent < allowed and len(samples) <= _MOST_SAMPLES):
            return True
    return False


def _extended(earlier: Timing, samples: list[float], sampling: SamplingConfig) -> Timing:
    outdated = flags_of(earlier.samples, sampling)
    return timing(samples, earlier.calls, sampling, tuple(flag for flag in earlier.flags if flag not in outdated))
