"""Time a benchmark in short slices, over fresh allocations, on the sides that are waiting in it."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from statistics import median

from .controller import SideController
from .decision import Replicate

_SLICE = 2e-3
# Each is the least, the most, and the seconds after which no more are started.
_SLICES = (2, 4, 0.05)
_ALLOCATIONS = (2, 8, 0.4)
_ORDER = random.Random()  # Not the global generator, which other plugins seed.

#: For each allocation, the seconds that one call took in each slice.
Slices = list[list[float]]


def take_slices(players: Sequence[SideController], keys: Sequence[str]) -> list[dict[str, Slices]]:
    """Return each player's slices, by key. The players take turns, in an order drawn anew for each slice."""
    sizes = {}
    for key in keys:
        calibrations = [player.ask("calibrate", key) for player in _shuffled(players)]
        # Both sides make the same calls, so that the clock's own cost cancels out.
        calls = min(calls for calls, _ in calibrations)
        sizes[key] = calls, max(1, round(_SLICE / (calls * max(each for _, each in calibrations))))
    taken: dict[SideController, dict[str, Slices]] = {player: {key: [] for key in keys} for player in players}
    first_core = _ORDER.randrange(2**16)
    for allocation in _rounds(*_ALLOCATIONS, scale=len(keys)):
        core = first_core + allocation
        for key in keys:
            for player in _shuffled(players):
                player.ask("reallocate", key)
                taken[player][key].append([])
            for _ in _rounds(*_SLICES):
                for player in _shuffled(players):
                    taken[player][key][-1].append(player.ask("slice", key, *sizes[key], core))
    return [taken[player] for player in players]


def _shuffled(players: Sequence[SideController]) -> list[SideController]:
    return _ORDER.sample(players, len(players))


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
