"""How many calls make a sample, and when there are enough samples. It needs no torch."""

import gc
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

from ..._util.contention import Contention
from ..._util.signature import Argument
from ..._util.stats import drifts, median_interval
from ...errors import AccelError
from ...results import Measurement

__tracebackhide__ = True

# A sample this long makes the clock's cost, and a device's launch and wait, a small part of it.
_SAMPLE_TIME = 500e-6
# At least this share of max_time, and this many samples. More would not help: a machine's moods last for seconds.
_LEAST_SHARE = 0.05
_LEAST_SAMPLES = 10
# A case is flagged if a thread waited for a core for this much of the sampling.
CONTENDED = 0.2
#: The settings of a plain `benchmark` call.
PLAIN = {"fixture": "benchmark"}


@dataclass(frozen=True)
class SamplingConfig:
    """pytest-benchmark's settings, as they apply to our sampler."""

    max_time: float = 1.0
    min_rounds: int = 5
    min_time: float = 5e-6
    #: Stop once the median's interval is within this fraction of it, on either side.
    precision: float = 0.02
    confidence: float = 0.95
    warmup_calls: int = 0
    disable_gc: bool = False
    clock: Callable[[], float] = time.perf_counter


@dataclass(frozen=True)
class CallInfo:
    """What is known of a call before it is timed."""

    #: The arguments' dtypes, shapes and plain values.
    inputs: str
    settings: Mapping[str, object]
    #: The figures that the gate compares, by name.
    figures: Mapping[str, float | None] = field(default_factory=dict)
    #: Every argument, by its path.
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    #: The test asks for one call, and that one takes much longer than the next, or may do.
    is_cold: bool = False
    #: Every figure but the time, for a later run of the test to take over.
    untimed: Measurement | None = None

    @property
    def is_plain(self) -> bool:
        return self.settings == PLAIN


class Timed(Protocol):
    @property
    def time(self) -> Callable[[int], float]: ...


class Timeable(Protocol):
    """Something that is warm and ready to be timed."""

    #: Its name within a comparison, or "" if it is alone.
    key: str
    #: The host's seconds for a call of the latest sample, where the timer leaves them out. Otherwise 0.
    host_time: float

    def time(self, calls: int) -> float:
        """Make that many calls and return the seconds that one took."""

    def keep_gaps(self) -> None:
        """From now on, leave the host's time in."""

    def reallocate(self) -> None:
        """Move the inputs to fresh memory."""

    def operators(self, calls: int) -> dict[str, float]:
        """Make that many calls, and return the seconds that one spends in each operator."""

    def call_eagerly(self) -> object:
        """Make one untimed call in which every Python function runs as it is written."""

    def info(self) -> CallInfo: ...


@dataclass(frozen=True)
class Timing:
    samples: list[float]
    calls: int
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Coordination:
    """How a measurement gets along with other processes. The defaults suit one that is alone."""

    #: Held around a timed span, so that nothing else computes on the device.
    alone: Callable[[], AbstractContextManager[object]] = nullcontext
    #: Waits for every rank and returns the largest of their values. `None` outside a group of ranks.
    slowest: Callable[[float], float] | None = None
    #: Takes the samples in place of `sample`, as the gate does.
    directed: Callable[[Sequence[Timeable], SamplingConfig, "Coordination"], list[Timing]] | None = None
    #: What an earlier run of the same test on the same code found, by key. Its checks and figures are not repeated.
    known: Mapping[str, CallInfo] = field(default_factory=dict)
    #: Is told the key of each call that the timer cannot time, and why.
    untimeable: Callable[[str, str], object] = lambda key, reason: None

    def agree(self, value: float) -> float:
        return self.slowest(value) if self.slowest else value

    def time(self, target: Timed, calls: int) -> float:
        """Take one sample. Ranks start it together, and the slowest rank is the sample."""
        self.agree(0.0)
        seconds = target.time(calls)
        if not 0 <= seconds < math.inf:
            raise AccelError(f"The timer read {seconds}, which is not a time. Check the benchmark's timer=.")
        return self.agree(seconds)


@contextmanager
def undisturbed(sampling: SamplingConfig) -> Iterator[None]:
    """Keep coverage's tracer, and the garbage collector if the settings say so, out of timed work."""
    tracer, collecting = sys.gettrace(), gc.isenabled()
    sys.settrace(None)
    if sampling.disable_gc:
        gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
        sys.settrace(tracer)


def calibrate(
    target: Timed, sampling: SamplingConfig, coordination: Coordination, now: Callable[[], float] = time.perf_counter
) -> tuple[int, float]:
    """Return how many calls make a sample, and about how long one call takes."""
    wanted = max(sampling.min_time, _SAMPLE_TIME)
    calls = 1
    while True:
        started = now()
        each = coordination.time(target, calls)
        if each * calls < 100 * wanted:  # One hiccup must not leave a short call unbatched.
            each = min(each, coordination.time(target, calls))
        spent = coordination.agree(now() - started)
        if each * calls >= wanted or (each and spent > 100 * wanted and calls > 1):
            return calls, each
        if not each and spent > 400 * wanted:
            raise AccelError(f"The timer read zero for {calls} calls. Check the benchmark's timer=.")
        calls = min(10 * calls, math.ceil(1.2 * wanted / each)) if each else 10 * calls


def sample(
    targets: Sequence[Timed],
    sampling: SamplingConfig,
    coordination: Coordination,
    now: Callable[[], float] = time.perf_counter,
    is_settled: Callable[[Sequence[list[float]]], bool] | None = None,
) -> list[Timing]:
    """Sample the targets in turn until each median is known well enough, or `is_settled`, or the time is spent."""
    order = random.Random(0)  # The same on every rank.
    with coordination.alone(), undisturbed(sampling):
        sized = [calibrate(target, sampling, coordination, now) for target in targets]
        for target, (_, each) in zip(targets, sized, strict=True):
            if warmup := min(sampling.warmup_calls, int(sampling.max_time / each)):
                coordination.time(target, warmup)
        series: list[list[float]] = [[] for _ in targets]
        indices = list(range(len(targets)))
        budget, started, next_look = sampling.max_time * len(targets), now(), _LEAST_SAMPLES
        contention = Contention(sampling.clock)
        while True:
            order.shuffle(indices)
            for index in indices:
                series[index].append(coordination.time(targets[index], sized[index][0]))
            rounds, spent = len(series[0]), coordination.agree(now() - started)
            if rounds < sampling.min_rounds:
                continue
            if spent >= budget:
                break
            if spent >= budget * _LEAST_SHARE and rounds >= next_look:
                if is_settled(series) if is_settled else not any(flags_of(samples, sampling) for samples in series):
                    break
                next_look = rounds + max(1, rounds // 4)
        flags = ("contended",) if coordination.agree(contention.share()) > CONTENDED else ()
    return [timing(samples, calls, sampling, flags) for samples, (calls, _) in zip(series, sized, strict=True)]


def timing(samples: list[float], calls: int, sampling: SamplingConfig, flags: tuple[str, ...] = ()) -> Timing:
    return Timing(positive(samples), calls, (*flags, *flags_of(samples, sampling)))


def positive(samples: list[float]) -> list[float]:
    if not min(samples) > 0:
        raise AccelError("The timer read zero during a sample. Check the benchmark's timer=, or raise min_time.")
    return samples


def flags_of(samples: list[float], sampling: SamplingConfig) -> tuple[str, ...]:
    low, high = median_interval(samples, sampling.confidence)
    centre = median(samples)
    unsettled = len(samples) < 3 or max(centre - low, high - centre) > sampling.precision * centre
    flags = {"drifting": drifts(samples), "unsettled": unsettled}
    return tuple(flag for flag, raised in flags.items() if raised)
