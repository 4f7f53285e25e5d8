"""The evidence on one case, and the verdict that follows from it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from .._util.units import format_time
from ..measure.timing.sampling import CallInfo
from ..results import Verdict
from .inputs import InputCheck
from .protocol import Profiled
from .readings import Read, Readings
from .sampler import Effort, Sampled
from .stats.model import Estimate, Noise, Replicate, paired, unpaired
from .stats.sequential import MEAN_TIME, Decision, Limits, Moved, Peers, decide_both, moved_figures

# After the time limit, a suspect gets more pairs up to this many.
_MOST_PAIRS_OVER_TIME = 12
# The seconds that a pair spends timing a case: in a hurry, usually, and at most.
_SHORT_LOOK, _USUAL_LOOK, _LONG_LOOK = 0.04, 0.2, 2.0
# Where time allows, a look has room for this many calls, over both sides. Fewer are not worth a pair's start.
_CALLS_A_LOOK = 64
# A case is lucky if its pairs have this many times the variance that their slices explain.
_LUCKY = 4
# A suspect is profiled in this many pairs, or for this many seconds of its calls.
_PROFILES, _PROFILED_TIME = 3, 0.1


@dataclass(frozen=True)
class Observation:
    """What one side found of one case in one pair."""

    info: CallInfo
    sampled: Sampled | None = None
    profile: Profiled | None = None
    readings: Read = field(default_factory=dict)
    is_timed: bool = True


@dataclass(frozen=True)
class _Timed:
    """What one pair found of a case's time."""

    median: Replicate
    mean: Replicate
    base: Sampled


@dataclass
class Entry:
    """One row of the gate's report: a test, or one implementation in it."""

    id: str
    limits: Limits
    inputs: InputCheck
    decision: Decision = field(default_factory=lambda: Decision(Verdict.INCONCLUSIVE, "--accel-gate-time ran out"))
    settled: bool = False
    #: The last pair could not compare it, for a reason that the next may not have.
    in_doubt: bool = False
    #: The number of the templates that the last pair came from.
    template: int = 0
    profiles: int = 0
    timed: list[_Timed] = field(default_factory=list)
    moved: Moved = field(default_factory=Moved)
    readings: Readings = field(default_factory=Readings)
    #: The verdict without the readings.
    time_verdict: Verdict | None = None
    #: For each operator, its share of the base's profile and of the head's, in each pair.
    operators: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    #: The file and first line of each of the head's functions that it ran.
    functions: set[tuple[str, int]] = field(default_factory=set)

    @property
    def _counted(self) -> list[_Timed]:
        calm = [each for each in self.timed if not each.base.contended]
        # A side that has more threads than cores always waits, and that is then part of its time.
        return calm if 4 * len(calm) >= len(self.timed) else self.timed

    @property
    def medians(self) -> list[Replicate]:
        return [each.median for each in self._counted]

    @property
    def means(self) -> list[Replicate]:
        return [each.mean for each in self._counted]

    @property
    def is_suspect(self) -> bool:
        """It may yet turn out red, so the time limit does not end it."""
        if self.readings.are_suspect and not self.settled:
            return True
        slower = (self.decision.change or 0) >= self.limits.threshold
        open_ = not self.settled and len(self.timed) < _MOST_PAIRS_OVER_TIME
        return open_ and (slower or self.in_doubt or bool(self.moved.worse))

    @property
    def needs_full_run(self) -> bool:
        """What has to be seen again is not a time."""
        return self.in_doubt or bool(self.moved.worse) or self.readings.are_in_doubt

    def is_done_with(self, template: int | None) -> bool:
        # What is drawn at random as a module is imported is the same in all of a template's forks.
        return template == self.template and (self.needs_full_run or self.decision.needs_template)

    def effort(self, share: float, overhead: float) -> Effort:
        """Return how the next pair should time it, given its share of the time and what it costs to get that far.

        Pairs count equally, so a case's looks are kept alike.
        """
        seconds, precision = min(max(share, _SHORT_LOOK), _USUAL_LOOK), self.limits.threshold / 5
        if self.timed and share < _USUAL_LOOK and (Estimate(self.medians, Noise()).pair_excess or 0) > _LUCKY:
            seconds /= 3  # It takes more pairs, and not longer ones.
        in_a_row = not self.timed or self.decision.figure == MEAN_TIME
        calibration = self._counted[-1].base.calibration if self.timed else None
        if calibration:
            seconds = max(seconds, min(share, _CALLS_A_LOOK * calibration.seconds))
        return Effort(min(max(seconds, overhead), _LONG_LOOK), in_a_row, calibration, precision)

    @property
    def wants_profile(self) -> bool:
        if not self.timed or self.profiles >= _PROFILES or self.profiles * self.timed[-1].base.median > _PROFILED_TIME:
            return False
        slower = self.decision.pairs > 1 and (self.decision.change or 0) >= self.limits.threshold
        return slower or bool(self.moved.worse)

    def settle(self, verdict: Verdict, reason: str) -> None:
        """Give up on comparing. What the earlier pairs found stays beside the verdict."""
        self.decision = dataclasses.replace(self.decision, verdict=verdict, reason=reason)
        self.settled, self.time_verdict = True, None

    def doubt(self, verdict: Verdict, reason: str) -> None:
        """Settle, but only if the next pair fares no better."""
        self.settle(verdict, reason)
        self.settled, self.in_doubt = self.in_doubt, True

    def weigh(self, base: Observation, head: Observation, peers: Peers, *, sequential: bool) -> None:
        assert base.sampled
        assert head.sampled
        self.in_doubt = False
        combine = unpaired if sequential else paired
        by_mean = Replicate(math.log(head.sampled.mean / base.sampled.mean), self.template)
        sampled = dataclasses.replace(base.sampled, contended=base.sampled.contended or head.sampled.contended)
        self.timed.append(_Timed(combine(base.sampled.slices, head.sampled.slices, self.template), by_mean, sampled))
        already_worse = bool(self.moved.worse)
        if self.inputs.random_shapes:
            self.moved = Moved()
        elif head.info.figures:  # A repeat run takes none.
            self.moved = moved_figures(base.info, head.info, self.limits)
        if base.profile and head.profile:
            self.profiles += 1
            was, now = _shares(base.profile.operators), _shares(head.profile.operators)
            for name in now:
                self.operators[name].append((was.get(name, 0.0), now[name]))
            self.functions |= head.profile.functions
        self.decision = decide_both(self.medians, self.means, self.limits.threshold, peers)
        self.settled = self.decision.is_final
        if self.decision.verdict is Verdict.INCONCLUSIVE and (busy := sum(each.base.contended for each in self.timed)):
            reason = f"{self.decision.reason}; a side waited for a core in {busy} of all {len(self.timed)} pairs"
            self.decision = dataclasses.replace(self.decision, reason=reason)
        if self.moved.worse:
            reason = ", ".join(self.moved.worse)
            self.decision = dataclasses.replace(self.decision, verdict=Verdict.REGRESSED, reason=reason)
            # Counts need no statistics, but one that depends on a race must not turn a test red: see it twice.
            self.settled = already_worse

    def weigh_readings(self, base: Observation, head: Observation, peers: Peers) -> None:
        """Call this after `weigh`, or in its place if nothing is timed."""
        self.in_doubt = False
        self.time_verdict = self.decision.verdict if head.is_timed and (base.readings or head.readings) else None
        self.readings.add(base.readings, head.readings, self.template, self.limits.threshold, peers.cases)
        self.decision = self.readings.beside(self.decision if head.is_timed else None)
        self.settled = self.readings.are_settled and (self.settled or not head.is_timed)

    @property
    def replicates(self) -> list[Replicate]:
        """The pairs' results for the figure that the decision is about."""
        return self.means if self.decision.figure == MEAN_TIME else self.medians

    def times(self) -> tuple[float, float] | None:
        """Return the base's time and the head's, if they were timed. Two separate medians would differ by drift."""
        if self.decision.change is None:
            return None
        by_mean = self.decision.figure == MEAN_TIME
        before = median(each.base.mean if by_mean else each.base.median for each in self._counted)
        return before, before * (1 + self.decision.change)

    def causes(self) -> list[str]:
        # The verdict's reason already names the counts that got worse.
        lines = [f"{'other counts' if self.moved.worse else 'counts'}: {', '.join(self.moved.other) or 'none moved'}"]
        # The profiles are not paired, so they give only the shares, and the paired times give the seconds.
        before, after = self.times() or (0, 0)
        extras = {name: [now * after - was * before for was, now in each] for name, each in self.operators.items()}
        growth = sorted(((median(each), name) for name, each in extras.items()), reverse=True)
        slower = [f"{name} +{format_time(extra)}" for extra, name in growth[:4] if extra > max(0, growth[0][0] / 10)]
        return [*lines, f"operators: {', '.join(slower)}"] if slower else lines


def _shares(times: Mapping[str, float]) -> dict[str, float]:
    total = sum(times.values()) or 1
    return {name: seconds / total for name, seconds in times.items()}
