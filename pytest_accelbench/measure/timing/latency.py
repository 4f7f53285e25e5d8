"""Time every call singly, and enough of them to show the tail. It needs no torch."""

import random
import time
from collections.abc import Callable, Sequence

from ..._util.contention import Contention
from .sampling import CONTENDED, Coordination, SamplingConfig, Timeable, Timing, timing, undisturbed

__tracebackhide__ = True

# The least leaves ten calls beyond the 99th percentile. The most keeps a saved file small.
_LEAST_CALLS, _MOST_CALLS = 1000, 10_000


def sample_singly(
    targets: Sequence[Timeable],
    sampling: SamplingConfig,
    coordination: Coordination,
    now: Callable[[], float] = time.perf_counter,
) -> list[Timing]:
    """Call the targets in turn until the time is spent. A settled median says nothing of the tail."""
    order = random.Random(0)  # The same on every rank.
    series: list[list[float]] = [[] for _ in targets]
    turns = list(zip(targets, series, strict=True))
    least = max(_LEAST_CALLS, sampling.min_rounds)
    with coordination.alone(), undisturbed(sampling):
        for target in targets:
            each = coordination.time(target, 1)
            if each and (warmup := min(sampling.warmup_calls, int(sampling.max_time / each))):
                coordination.time(target, warmup)
        deadline, contention = now() + sampling.max_time * len(targets), Contention(sampling.clock)
        for done in range(max(least, _MOST_CALLS)):
            if done >= least and coordination.agree(float(now() >= deadline)):
                break
            order.shuffle(turns)
            for target, samples in turns:
                samples.append(coordination.time(target, 1))
        flags = ("contended",) if coordination.agree(contention.share()) > CONTENDED else ()
    return [timing(samples, 1, sampling, flags) for samples in series]
