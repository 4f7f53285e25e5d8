"""Time a benchmark in short slices, over fresh allocations, on the sides that are waiting in it."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TypeVar

from .controller import SideController
from .decision import Replicate
from .messages import Calibrate, Calibrated, Reallocate, Reallocated, SliceTimed, TimeSlice

T = TypeVar("T")

_SLICE = 2e-3
# Each is the least, the most, and the seconds after which no more are started.
_SLICES = (2, 4, 0.05)
_ALLOCATIONS = (2, 8, 0.4)
# A cost on one call in twenty can fall on the untimed call after each reallocation, every time. So the last
# allocation goes on for this many calls in a row, or this many seconds.
_IN_A_ROW = (20, 1.5)
_ORDER = random.Random()  # Not the global generator, which other plugins seed.

#: For each allocation, the seconds that one call took in each slice.
Slices = list[list[float]]


@dataclass(frozen=True)
class Sampled:
    slices: Slices
    #: Over every timed call, so that it includes the rare slow ones.
    mean: float

    @property
    def median(self) -> float:
        return median(each for allocation in self.slices for each in allocation)


def take_slices(sides: Sequence[SideController], keys: Sequence[str]) -> list[dict[str, Sampled]]:
    """Return each side's slices, by key. The sides take turns, in an order drawn anew for each slice."""
    sizes = {}
    for key in keys:
        calibrations = [side.ask(Calibrate(key), Calibrated) for side in shuffled(sides)]
        # Both sides make the same calls, so that the clock's own cost cancels out.
        calls = min(each.calls for each in calibrations)
        sizes[key] = calls, max(1, round(_SLICE / (calls * max(each.seconds for each in calibrations))))
    taken: dict[SideController, dict[str, list[list[SliceTimed]]]] = {side: {key: [] for key in keys} for side in sides}
    core = _ORDER.randrange(2**16)

    def take_slice(key: str) -> None:
        for side in shuffled(sides):
            taken[side][key][-1].append(side.ask(TimeSlice(key, *sizes[key], core), SliceTimed))

    for _ in _rounds(*_ALLOCATIONS, scale=len(keys)):
        core += 1
        for key in keys:
            for side in shuffled(sides):
                side.ask(Reallocate(key), Reallocated)
                taken[side][key].append([])
            for _ in _rounds(*_SLICES):
                take_slice(key)
    calls, seconds = _IN_A_ROW
    for key in keys:
        missing = math.ceil(calls / math.prod(sizes[key])) - len(taken[sides[0]][key][-1])
        for _ in _rounds(0, missing, seconds):
            take_slice(key)
    return [{key: _sampled(allocations) for key, allocations in taken[side].items()} for side in sides]


def _sampled(allocations: Sequence[Sequence[SliceTimed]]) -> Sampled:
    medians = [[each.median for each in allocation] for allocation in allocations]
    return Sampled(medians, fmean(each.mean for allocation in allocations for each in allocation))


def shuffled(values: Sequence[T]) -> list[T]:
    return _ORDER.sample(values, len(values))


def _rounds(least: int, most: int, seconds: float, scale: int = 1) -> Iterator[int]:
    deadline = time.monotonic() + seconds * scale
    return itertools.takewhile(lambda done: done < least or time.monotonic() < deadline, range(most))


def paired(base: Slices, head: Slices) -> Replicate:
    """Combine slices that were taken side by side, in which the machine's drift cancels out."""
    ratios = [[math.log(h / b) for b, h in zip(*both, strict=True)] for both in zip(base, head, strict=True)]
    return Replicate.of([median(each) for each in ratios])


def unpaired(base: Slices, head: Slices) -> Replicate:
    """Combine the slices of two processes that ran one after the other."""
    before, after = (Replicate.of([math.log(median(each)) for each in side]) for side in (base, head))
    return Replicate(after.centre - before.centre, after.variance + before.variance)
