"""From what was read to a history: each case's series, and their steps and creep."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from ..._util.units import counted, first_few
from ...options import Options
from ...report import cells
from ...results import Interval
from ..followed import TIME
from ..formats import short
from .chains import Chain, Stretch, chains, places_by_hash
from .conditions import Conditions, Phrases, difference
from .reading import Archive, SavedCase
from .rerun import bisect_command
from .series import Series, series_of
from .steps import LEAST_RUN, Matters, Shift, exact_shifts, latest_jump, noisy_shifts
from .timeline import Commit, Timeline

_PAIRED = "paired"
# Creep that a chain shows only at this risk of being wrong gets a note, and is no finding.
_RISK_OF_NOTE = 0.05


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
    def range(self) -> str:
        return f"{short(self.good)}..{short(self.bad)}"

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
    #: What is worse at the start of a series than at the end of the one before.
    across: Sequence[Finding]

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


def analyse(archive: Archive, timeline: Timeline, threshold: float | None, not_runs: Sequence[str] = ()) -> History:
    """`threshold` replaces each case's own, which is the one that it was gated with."""
    run_places, places = np.array(timeline.places, dtype=np.int64), places_by_hash(timeline)
    cases = []
    for name, saved in archive.cases.items():
        finder = _Finder(name, saved, timeline.commits, places, threshold or saved.threshold[1])
        if figures := list(series_of(saved, run_places, finder.threshold)):
            cases.append(finder.history(figures, list(chains(saved, timeline, places))))
    cases.sort(key=lambda case: (not case.findings, case.findings[0].rank if case.findings else (), case.id))
    notes = list(timeline.notes)
    if across := sorted((each for case in cases for each in case.across), key=lambda each: each.rank):
        named = first_few([f"{it.id} {it.headline} over {it.range} [{it.series}]" for it in across], 2)
        notes.insert(0, f"Worse where the conditions changed, which may be the cause: {named}")
    if likely := sorted((each for case in cases for each in case.likely), key=lambda each: each.rank):
        named = first_few([f"{it.id} {it.headline} over {it.range}" for it in likely], 2)
        notes.insert(0, f"May have crept, but the gate's runs are too noisy to be sure: {named}")
    if recent := sorted((each for case in cases for each in case.recent), key=lambda each: each.rank):
        named = first_few([f"{each.id} {each.headline}" for each in recent], 2)
        notes.insert(0, f"Worse at the latest commit, but too recent to tell from a slow job: {named}")
    if split := sum(any(each.label for each in case.series) for case in cases):
        notes.append(f"In separate series, for other hardware, software or settings: {counted(split, 'case')}")
    if few := sum(not case.is_examined for case in cases):
        notes.append(
            f"Too short to show a step, which takes {2 * LEAST_RUN} commits for a time: {counted(few, 'case')}"
        )
    if not_runs:
        named = f"{counted(len(not_runs), 'file')} ({first_few(not_runs, 3)})"
        notes.append(f"Not read, as their names have no .json: {named}")
    return History(int((run_places >= 0).sum()), timeline.commits, cases, notes, archive.left_out)


@dataclass(frozen=True)
class _Finder:
    """Finds one case's steps and creep, in its series and its chains, and reports each of them once."""

    id: str
    saved: SavedCase
    commits: Sequence[Commit]
    places: Mapping[str, int]
    threshold: float

    def history(self, figures: Sequence[Sequence[Series]], paired: Sequence[Chain]) -> CaseHistory:
        sure: dict[Phrases, list[Finding]] = defaultdict(list)
        likely = []
        for chain in paired:
            stretches = chain.stretches(self.threshold)
            sure[chain.job] += [self._of_stretch(chain, each) for each in stretches]
            if all(each.first == each.last for each in stretches):
                doubtful = (it for it in chain.stretches(self.threshold, _RISK_OF_NOTE) if it.first < it.last)
                likely += [self._of_stretch(chain, each) for each in doubtful]
        unpaired: list[Finding] = []
        jumps, across = [], []
        series = [one for each in figures for one in each]
        previous = {id(it): before for each in figures for before, it in pairwise(sorted(each, key=_last_place))}
        for one in series:
            job, found = one.parts[-1].conditions.job, list(self._of_series(one))
            is_new = partial(self._is_new, found, sure[job], [chain for chain in paired if chain.job == job])
            unpaired += filter(is_new, found)
            if (jump := self._latest(one)) and is_new(jump):
                jumps.append(jump)
            if id(one) in previous and (jump := self._across(previous[id(one)], one)) and is_new(jump):
                across.append(jump)
        findings = sorted(sum(sure.values(), unpaired), key=lambda each: each.rank)
        steps = [each for each in unpaired if each.is_step]
        recent = [
            it for it in jumps if not any(each.figure == it.figure and each.place >= it.span[0] for each in steps)
        ]
        likely = [it for it in likely if not any(each.figure == TIME and it.overlaps(each) for each in unpaired)]
        return CaseHistory(self.id, series, paired, findings, recent, likely, across)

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

    def _across(self, old: Series, new: Series) -> Finding | None:
        """Return the move for the worse from the end of one series to the start of one that takes over from it."""
        if new.places[0] <= old.places[-1]:
            return None
        is_exact = old.is_exact or (not old.figure.is_timed and new.is_exact)
        first = new.values[0] if is_exact else np.median(new.values[:LEAST_RUN])
        values = np.append(old.values, first)
        before = float(old.values[-1] if is_exact else np.median(old.values[-LEAST_RUN:]))
        is_past_noise = is_exact or len(values) < 2 * LEAST_RUN or latest_jump(values, self._matters(new))
        if not (is_past_noise and self._matters(new)(before, first) and new.figure.is_worse(before, first)):
            return None
        both = Series(new.figure, np.append(old.places, new.places[0]), values, [*old.parts, *new.parts])
        return self._of_shift(both, Shift(len(values) - 2, len(values) - 1, before, float(first), at=len(values) - 1))

    def _of_shift(self, series: Series, shift: Shift) -> Finding:
        worse = series.figure.is_worse(shift.before, shift.after)
        start, stop, place = (int(series.places[at]) for at in (shift.good, shift.bad, shift.at or shift.bad))
        good, bad = self.commits[start], self.commits[stop]
        then, now = series.conditions_at(start), series.conditions_at(stop)
        changed = difference(now.phrases, [then.phrases])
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
            series=", ".join(filter(None, [series.label, changed and f"now with {changed}"])),
            command=bisect_command(good.id, bad.id, self._args(now), better=not worse),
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


def _last_place(series: Series) -> int:
    return int(series.places[-1])
