"""From what was read to a history: each case's series, and their steps and creep."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..._util.units import counted, first_few
from ...gate.readings import COMPILE_TIME
from ...gate.stats.sequential import TIME
from ...options import Options
from ...report import cells
from ...results import Interval
from ..formats import short
from .chains import Chain, Stretch, chains, places_by_hash
from .followed import Followed
from .reading import Archive, Conditions, Readings, SavedCase
from .rerun import bisect_command
from .steps import LEAST_RUN, Matters, Shift, Values, exact_shifts, latest_jump, noisy_shifts
from .timeline import Commit, Timeline

_PAIRED = "paired"
# Creep that a chain shows only at this risk of being wrong gets a note, and is no finding.
_RISK_OF_NOTE = 0.05


@dataclass(frozen=True)
class Series:
    """One figure of one case under one set of conditions, with one value for each commit."""

    figure: Followed
    conditions: Conditions
    #: The conditions that set it apart from the case's other series.
    label: str
    places: NDArray[np.int64]
    values: Values

    @property
    def is_exact(self) -> bool:
        """It is measured once and not sampled, and most commits leave it as it was."""
        if self.figure.name in (TIME, COMPILE_TIME):
            return False
        is_short = len(self.values) < 2 * LEAST_RUN and self.figure.gate is not None
        return is_short or 2 * int(np.count_nonzero(np.diff(self.values))) < len(self.values)


@dataclass(frozen=True)
class Finding:
    """A step or creep in one case."""

    id: str
    figure: str
    is_step: bool
    worse: bool
    #: The place of the first commit after a step, or of the last commit of creep.
    place: int
    commit: Commit
    #: The commits, or runs, after which and by which it happened.
    good: str
    bad: str
    #: `None` if the figure was zero before.
    change: float | None
    interval: Interval | None
    before: float | None
    after: float | None
    #: The same two in words, if they are known.
    levels: str
    series: str
    command: str | None
    #: The places of `good` and `bad`.
    span: tuple[int, int]
    #: The label of the chain that it was found in, if it was.
    chain: str | None = None

    @property
    def rise(self) -> float:
        """The change in the figure's log."""
        return math.log(max(1 + (self.change or 0), 1e-9))

    def overlaps(self, other: "Finding") -> bool:
        return self.span[0] < other.span[1] and other.span[0] < self.span[1]

    @property
    def headline(self) -> str:
        return f"{self.figure} {cells.change(self.change, self.interval) or self.levels}"

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.worse, -math.inf if self.change is None else -abs(self.change)


@dataclass(frozen=True)
class CaseHistory:
    id: str
    series: Sequence[Series]
    chains: Sequence[Chain]
    #: Worst first.
    findings: Sequence[Finding]
    #: What is worse at the latest commit, and would be a step if it lasted.
    recent: Sequence[Finding]
    #: Creep that a chain suggests, and is not sure of.
    likely: Sequence[Finding]

    @property
    def is_examined(self) -> bool:
        """Each of its figures has a series that is long enough for a step to show."""
        long = {it.figure.name for it in self.series if len(it.values) >= (2 if it.is_exact else 2 * LEAST_RUN)}
        return all(it.figure.name in long or (it.figure.name == TIME and self.chains) for it in self.series)


@dataclass(frozen=True)
class History:
    runs: int
    commits: Sequence[Commit]
    #: Those with the worst findings first.
    cases: Sequence[CaseHistory]
    notes: Sequence[str]
    left_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def findings(self) -> list[Finding]:
        return sorted((each for case in self.cases for each in case.findings), key=lambda each: each.rank)

    @property
    def headline(self) -> str:
        steps = [each.worse for each in self.findings if each.is_step]
        parts = [f"{counted(sum(steps), 'step')} for the worse"] if any(steps) else []
        if creep := len(self.findings) - len(steps):
            parts.append(f"creep in {counted(creep, 'figure')}")
        if not all(steps):
            parts.append(f"{counted(steps.count(False), 'step')} for the better")
        nothing = "no steps" if any(case.is_examined for case in self.cases) else "too few commits to find steps"
        read = (
            f"{counted(self.runs, 'run')}, {counted(len(self.commits), 'commit')}, {counted(len(self.cases), 'case')}"
        )
        left_out = f"; {counted(len(self.left_out), 'file')} left out" if self.left_out else ""
        return f"{', '.join(parts) or nothing} ({read}{left_out})"


def analyse(archive: Archive, timeline: Timeline, threshold: float | None) -> History:
    """`threshold` replaces each case's own, which is the one that it was gated with."""
    run_places, places = np.array(timeline.places, dtype=np.int64), places_by_hash(timeline)
    cases = []
    for name, saved in archive.cases.items():
        if series := list(_series(saved, run_places)):
            finder = _Finder(name, saved, timeline.commits, places, threshold or saved.threshold[1])
            cases.append(finder.history(series, list(chains(saved, timeline, places))))
    cases.sort(key=lambda case: (not case.findings, case.findings[0].rank if case.findings else (), case.id))
    notes = list(timeline.notes)
    if likely := sorted((each for case in cases for each in case.likely), key=lambda each: each.rank):
        named = first_few([f"{it.id} {it.headline} over {short(it.good)}..{short(it.bad)}" for it in likely], 2)
        notes.insert(0, f"May have crept, but the gate's runs are too noisy to be sure: {named}")
    if recent := sorted((each for case in cases for each in case.recent), key=lambda each: each.rank):
        named = first_few([f"{each.id} {each.headline}" for each in recent], 2)
        notes.insert(0, f"Worse at the latest commit, but too recent to tell from a slow job: {named}")
    if split := sum(len({each.conditions for each in case.series}) > 1 for case in cases):
        notes.append(f"In separate series, for other hardware, software or settings: {counted(split, 'case')}")
    if few := sum(not case.is_examined for case in cases):
        notes.append(
            f"Too short to show a step, which takes {2 * LEAST_RUN} commits for a time: {counted(few, 'case')}"
        )
    return History(int((run_places >= 0).sum()), timeline.commits, cases, notes, archive.left_out)


def _series(saved: SavedCase, run_places: NDArray[np.int64]) -> Iterator[Series]:
    common = set.intersection(*map(set, saved.readings))
    for conditions, by_name in saved.readings.items():
        own = [each for each in conditions if each not in common]
        label = ", ".join(own) or ("as usual" if len(saved.readings) > 1 else "")
        for readings in by_name.values():
            places, values = _by_commit(readings, run_places)
            if len(places):
                yield Series(readings.figure, conditions, label, places, values)


def _by_commit(readings: Readings, run_places: NDArray[np.int64]) -> tuple[NDArray[np.int64], Values]:
    """Merge the repeats of each commit into their median."""
    places, values = run_places[np.asarray(readings.runs)], np.asarray(readings.values)
    order = np.lexsort((values, places))
    order = order[places[order] >= 0]
    unique, starts, counts = np.unique(places[order], return_index=True, return_counts=True)
    return unique, (values[order][starts + (counts - 1) // 2] + values[order][starts + counts // 2]) / 2


@dataclass(frozen=True)
class _Finder:
    id: str
    saved: SavedCase
    commits: Sequence[Commit]
    places: Mapping[str, int]
    threshold: float

    def history(self, series: Sequence[Series], paired: Sequence[Chain]) -> CaseHistory:
        sure: dict[Conditions, list[Finding]] = defaultdict(list)
        likely = []
        for chain in paired:
            stretches = chain.stretches(self.threshold)
            sure[chain.job] += [self._of_stretch(chain, each) for each in stretches]
            if all(each.first == each.last for each in stretches):
                doubtful = (it for it in chain.stretches(self.threshold, _RISK_OF_NOTE) if it.first < it.last)
                likely += [self._of_stretch(chain, each) for each in doubtful]
        unpaired: list[Finding] = []
        jumps = []
        for one in series:
            job, found = self.saved.jobs[one.conditions], list(self._of_series(one))
            is_new = partial(self._is_new, found, sure[job], [chain for chain in paired if chain.job == job])
            unpaired += filter(is_new, found)
            if (jump := self._latest(one)) and is_new(jump):
                jumps.append(jump)
        findings = sorted(sum(sure.values(), unpaired), key=lambda each: each.rank)
        steps = [each for each in unpaired if each.is_step]
        recent = [
            it for it in jumps if not any(each.figure == it.figure and each.place >= it.span[0] for each in steps)
        ]
        likely = [it for it in likely if not any(each.figure == TIME and it.overlaps(each) for each in unpaired)]
        return CaseHistory(self.id, series, paired, findings, recent, likely)

    def _is_new(
        self, plain: Sequence[Finding], sure: Sequence[Finding], paired: Sequence[Chain], found: Finding
    ) -> bool:
        """Tell whether `found`, from the `plain` times, is neither ruled out by the chains nor what they found."""
        if found.figure != TIME or found.change is None:
            return True
        # Creep leaves out the steps of its own series, so they do not account for it.
        steps = [] if found.is_step else [each for each in plain if each.is_step]
        near = [each for each in sure if each.overlaps(found)]
        besides = [it for it in near if it.is_step and any(it.worse == at.worse and it.overlaps(at) for at in steps)]
        if any(chain.rules_out(found.rise, *found.span, sum(it.rise for it in besides)) for chain in paired):
            return False
        again = sum(abs(each.rise) for each in near if each.worse == found.worse and each not in besides)
        return not again or abs(found.rise) - again >= max(math.log1p(self.threshold), again / 2)

    def _matters(self, series: Series) -> Matters:
        return partial(series.figure.matters, threshold=self.threshold)

    def _of_series(self, series: Series) -> Iterator[Finding]:
        find = exact_shifts if series.is_exact else noisy_shifts
        findings = (self._of_shift(series, each) for each in find(series.values, self._matters(series)))
        return (each for each in findings if each.worse or each.is_step)

    def _latest(self, series: Series) -> Finding | None:
        if series.is_exact or series.places[-1] < len(self.commits) - 1:
            return None
        shift = latest_jump(series.values, self._matters(series))
        return found if shift and (found := self._of_shift(series, shift)).worse else None

    def _of_shift(self, series: Series, shift: Shift) -> Finding:
        worse = series.figure.is_worse(shift.before, shift.after)
        start, stop, place = (int(series.places[at]) for at in (shift.good, shift.bad, shift.at or shift.bad))
        good, bad = self.commits[start], self.commits[stop]
        levels = [int(each) if each.is_integer() else each for each in (shift.before, shift.after)]
        return Finding(
            id=self.id,
            figure=series.figure.name,
            is_step=shift.at is not None,
            worse=worse,
            place=place,
            commit=self.commits[place],
            good=good.id or good.name,
            bad=bad.id or bad.name,
            change=(shift.after - shift.before) / abs(shift.before) if shift.before else None,
            interval=shift.interval,
            before=shift.before,
            after=shift.after,
            levels=" -> ".join(map(series.figure.show, levels)),
            series=series.label,
            command=bisect_command(good.id, bad.id, self._args(series.conditions), better=not worse),
            span=(start, stop),
        )

    def _of_stretch(self, chain: Chain, stretch: Stretch) -> Finding:
        first, last, change, interval = stretch
        base, place = chain.links[first].base, chain.places[last]
        good = self.commits[self.places[base]].id if base in self.places else base
        bad = self.commits[place].id
        assert good
        assert bad
        return Finding(
            id=self.id,
            figure=chain.figure,
            is_step=first == last,
            worse=change > 0,
            place=place,
            commit=self.commits[place],
            good=good,
            bad=bad,
            change=change,
            interval=interval,
            before=None,
            after=None,
            levels="",
            series=", ".join(filter(None, [_PAIRED, chain.label])),
            command=bisect_command(good, bad, self._args(chain.links[last].conditions), better=change < 0),
            span=(self.places.get(base, chain.start), place),
            chain=chain.label,
        )

    def _args(self, conditions: Conditions) -> list[str]:
        args = self.saved.args[conditions]
        return (
            args
            if self.threshold == Options.gate_threshold
            else [*args, f"--accel-gate-threshold={100 * self.threshold:g}%"]
        )
