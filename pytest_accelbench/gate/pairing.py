"""Time a benchmark in short slices, over fresh allocations, on the sides that are waiting in it."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TypeVar

from .controller import SideController
from .decision import Replicate
from .messages import Calibrate, Calibrated, Reallocate, Reallocated, SliceTimed, TimeSlice

T = TypeVar("T")

_SLICE = 2e-3
# Each is the least, the most, and the seconds after which no more are started.
_SLICES = (2, 4, 0.05)
_ALLOCATIONS = (2, 8, 0.4)
_ORDER = random.Random()  # Not the global generator, which other plugins seed.

#: For each allocation, the seconds that one call took in each slice.
Slices = list[list[float]]


def take_slices(sides: Sequence[SideController], keys: Sequence[str]) -> list[dict[str, Slices]]:
    """Return each side's slices, by key. The sides take turns, in an order drawn anew for each slice."""
    sizes = {}
    for key in keys:
        calibrations = [side.ask(Calibrate(key), Calibrated) for side in shuffled(sides)]
        # Both sides make the same calls, so that the clock's own cost cancels out.
        calls = min(each.calls for each in calibrations)
        sizes[key] = calls, max(1, round(_SLICE / (calls * max(each.seconds for each in calibrations))))
    taken: dict[SideController, dict[str, Slices]] = {side: {key: [] for key in keys} for side in sides}
    first_core = _ORDER.randrange(2**16)
    for allocation in _rounds(*_ALLOCATIONS, scale=len(keys)):
        for key in keys:
            for side in shuffled(sides):
                side.ask(Reallocate(key), Reallocated)
                taken[side][key].append([])
            request = TimeSlice(key, *sizes[key], core=first_core + allocation)
            for _ in _rounds(*_SLICES):
                for side in shuffled(sides):
                    taken[side][key][-1].append(side.ask(request, SliceTimed).seconds)
    return [taken[side] for side in sides]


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
