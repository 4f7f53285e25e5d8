"""Time a benchmark in short slices, over fresh allocations, on the sides that are waiting in it."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TypeVar

from .controller import SideController
from .protocol import Calibrate, Calibrated, Reallocate, Reallocated, SliceTimed, TimeSlice
from .stats.model import Slices, paired

T = TypeVar("T")

_SLICE = 2e-3
_SLICES_AN_ALLOCATION, _MOST_SLICES = 4, 64
# Fewer slices say too little of their own noise.
_LEAST_TO_STOP = 12
# A call this long gets one slice from a pair, and no untimed call after a reallocation.
_LONG_CALL = 0.25
# A cost on one call in twenty can fall on the untimed call after each reallocation, every time. So the last
# allocation can go on for this many calls in a row, or this many seconds.
_IN_A_ROW = (20, 1.5)
# Up to this many of a pair's first turns are cold, if they take this many times as long as the case has come to.
_COLD_TURNS, _COLD = 5, 2
# The first look has at least this many turns, and its last ones say what the case has come to.
_STEADY_TURNS = 3
# Retakes can make a look this many times as long.
_PATIENCE = 3
_ORDER = random.Random()  # Not the global generator, which other plugins seed.


@dataclass(frozen=True)
class Effort:
    """How a pair is to time one case."""

    seconds: float
    #: Look for a cost on a minority of calls.
    in_a_row: bool
    #: What an earlier pair has found.
    calibration: Calibrated | None = None
    #: Stop early once the slices give the log ratio with this standard error.
    precision: float = 0.0


@dataclass(frozen=True)
class Sampled:
    #: Without the contended ones, unless few others were to be had.
    slices: Slices
    #: Over every timed call, so that it includes the rare slow ones.
    mean: float
    calibration: Calibrated | None = None
    #: Too few slices were calm.
    contended: bool = False

    @property
    def median(self) -> float:
        return median(each for allocation in self.slices for each in allocation)


#: One slice on each side.
_Turn = tuple[SliceTimed, ...]


def take_slices(sides: Sequence[SideController], efforts: Mapping[str, Effort]) -> list[dict[str, Sampled]]:
    """Return each side's slices, by key."""
    found = {key: _Slicer(sides, key, effort).run() for key, effort in efforts.items()}
    return [{key: each[at] for key, each in found.items()} for at in range(len(sides))]


class _Slicer:
    def __init__(self, sides: Sequence[SideController], key: str, effort: Effort) -> None:
        self._sides, self._key, self._effort = sides, key, effort
        self._calibration = found = effort.calibration or self._calibrate()
        self._samples = max(1, round(_SLICE / (found.calls * found.seconds)))
        self._core = _ORDER.randrange(2**16)
        self._allocations: list[list[_Turn]] = []
        self._keeps_gaps = False

    def _calibrate(self) -> Calibrated:
        found = [side.ask(Calibrate(self._key), Calibrated) for side in shuffled(self._sides)]
        # Both sides make the same calls, so that the clock's own cost cancels out.
        return Calibrated(min(each.calls for each in found), max(each.seconds for each in found))

    def run(self) -> list[Sampled]:
        is_long, is_first = self._calibration.seconds >= _LONG_CALL, self._effort.calibration is None
        least, seconds = _STEADY_TURNS if is_first else 1 if is_long else 2, self._effort.seconds
        self._warm_up(is_long)
        taken, calm, calm_time, cold, begun = 0, 0, 0.0, 0, time.monotonic()
        # Contended slices do not count, for as long as there is hope of others.
        while taken < least or (
            calm_time < seconds and calm < _MOST_SLICES and time.monotonic() < begun + _PATIENCE * seconds
        ):
            started = time.monotonic()
            if taken and taken % _SLICES_AN_ALLOCATION == 0:
                self._reallocate(0 if is_long else 1)
            turn = self._take_turn()
            if not taken and cold < _COLD_TURNS and self._is_cold(turn):
                self._allocations[-1].pop()
                cold, begun = cold + 1, time.monotonic()
                continue
            taken += 1
            if _is_calm(turn):
                calm, calm_time = calm + 1, calm_time + time.monotonic() - started
                if calm >= _LEAST_TO_STOP and calm % _SLICES_AN_ALLOCATION == 0 and self._is_precise():
                    break
        if self._effort.in_a_row and not is_long:
            calls, seconds = _IN_A_ROW
            wanted, deadline = math.ceil(calls / (self._calibration.calls * self._samples)), time.monotonic() + seconds
            while len(self._allocations[-1]) < wanted and time.monotonic() < deadline:
                self._take_turn()
        if is_first:  # The calls that were calibrated may have been cold too.
            last = [turn for allocation in self._allocations for turn in allocation][-_STEADY_TURNS:]
            steady = max(median(each.median for each in side) for side in zip(*last, strict=True))
            self._calibration = Calibrated(self._calibration.calls, min(steady, self._calibration.seconds))
        return self._sampled()

    def _warm_up(self, is_long: bool) -> None:
        touches = 0 if is_long else 1
        if self._effort.in_a_row and self._effort.calibration and not is_long:
            calls, seconds = _IN_A_ROW  # A cost that comes only once, in an early call, is not one of a minority.
            touches = min(calls, math.ceil(seconds / self._calibration.seconds))
        self._reallocate(touches)

    def _is_precise(self) -> bool:
        if len(self._sides) < 2:
            return False
        base, head = self._sampled()
        return paired(base.slices, head.slices, 0).variance < self._effort.precision**2

    def _is_cold(self, turn: _Turn) -> bool:
        return max(each.mean * (1 - each.waited) for each in turn) > _COLD * self._calibration.seconds

    def _reallocate(self, touches: int) -> None:
        self._core += 1
        for side in shuffled(self._sides):
            side.ask(Reallocate(self._key, touches), Reallocated)
        self._allocations.append([])

    def _take_turn(self) -> _Turn:
        request = TimeSlice(self._key, self._calibration.calls, self._samples, self._core, self._keeps_gaps)
        answers = {side: side.ask(request, SliceTimed) for side in shuffled(self._sides)}
        if not self._keeps_gaps and len({each.is_gapless for each in answers.values()}) > 1:
            self._keeps_gaps = True  # A time with the host's gaps says nothing beside one without them.
            return self._take_turn()
        self._allocations[-1].append(turn := tuple(answers[side] for side in self._sides))
        return turn

    def _sampled(self) -> list[Sampled]:
        turns = [turn for allocation in self._allocations for turn in allocation]
        kept = [calm for allocation in self._allocations if (calm := list(filter(_is_calm, allocation)))]
        contended = sum(map(len, kept)) < max(min(2, len(turns)), len(turns) / 4)
        if contended:
            kept = self._allocations
        sampled = []
        for at in range(len(self._sides)):
            slices = [[turn[at].median for turn in allocation] for allocation in kept]
            usual = median(each for allocation in slices for each in allocation)
            mean = fmean(_without_waits(turn[at], usual) for turn in turns)
            sampled.append(Sampled(slices, mean, self._calibration, contended))
        return sampled


def _without_waits(timed: SliceTimed, usual: float) -> float:
    """Return a slice's mean, less what waiting can explain. To leave it out would lose the rare stalls."""
    return max(timed.mean * (1 - timed.waited), min(timed.mean, usual))


def _is_calm(turn: _Turn) -> bool:
    return all(each.is_calm for each in turn)


def shuffled(values: Sequence[T]) -> list[T]:
    return _ORDER.sample(values, len(values))
