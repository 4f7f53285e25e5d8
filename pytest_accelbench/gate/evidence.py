"""What the gate knows about each test, and the verdicts that follow from it."""

import dataclasses
import fnmatch
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from .._util.units import format_time
from ..measure.sampling import Facts
from ..report.schema import Judgement
from ..results import Verdict
from ..workers.reports import RemoteResult
from .decision import Decision, Moved, Replicate, decide, difference, moved_figures
from .messages import GatedTest
from .pairing import Slices, paired, unpaired


@dataclass(frozen=True)
class SideResult:
    """One side's run of one test. The mappings are by key."""

    result: RemoteResult
    facts: Mapping[str, Facts] = field(default_factory=dict)
    slices: Mapping[str, Slices] = field(default_factory=dict)
    operators: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass
class Entry:
    """One row of the gate's report: a test, or one implementation in it."""

    id: str
    decision: Decision = field(default_factory=lambda: Decision(Verdict.INCONCLUSIVE))
    settled: bool = False
    replicates: list[Replicate] = field(default_factory=list)
    base_times: list[float] = field(default_factory=list)
    moved: Moved = field(default_factory=Moved)
    #: For each operator, its share of the base's profile and of the head's, in each pair.
    operators: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))

    def judgement(self, base: str, threshold: float, *, strict: bool = False, accept: Sequence[str] = ()) -> Judgement:
        found, times = self.decision, self._times()
        red = found.verdict.fails(strict=strict)
        accepted = red and self._is_accepted_by(accept)
        return Judgement(
            verdict=found.verdict,
            reason=found.reason,
            change=found.change,
            interval=found.interval,
            pairs=found.pairs,
            threshold=threshold,
            accepted=accepted,
            fails=red and not accepted,
            base=base,
            base_time=times and times[0],
            head_time=times and times[1],
            changes=tuple(math.expm1(each.centre) for each in self.replicates),
            details=self._causes() if red else (),
        )

    def _is_accepted_by(self, globs: Sequence[str]) -> bool:
        """Match the whole id, the part after the file, or the bare name. Brackets in a glob are literal."""
        name = self.id.partition("::")[2]
        function = name.partition("[")[0]
        forms = (self.id, self.id.partition("[")[0], name, function, function.split("::")[-1])
        return any(fnmatch.fnmatchcase(form, glob.replace("[", "[[]")) for glob in globs for form in forms)

    def _times(self) -> tuple[float, float] | None:
        """Return the base's time and the head's, if they were timed. Two separate medians would differ by drift."""
        if self.decision.change is None:
            return None
        before = median(self.base_times)
        return before, before * (1 + self.decision.change)

    def _causes(self) -> tuple[str, ...]:
        # The verdict's reason already names the counts that got worse.
        counts = f"{'other counts' if self.moved.worse else 'counts'}: {', '.join(self.moved.other) or 'none moved'}"
        # The profiles are not paired, so they give only the shares, and the paired times give the seconds.
        before, after = self._times() or (0, 0)
        extras = {name: [now * after - was * before for was, now in each] for name, each in self.operators.items()}
        growth = sorted(((median(each), name) for name, each in extras.items()), reverse=True)
        slower = [f"{name} +{format_time(extra)}" for extra, name in growth[:4] if extra > max(0, growth[0][0] / 10)]
        return (counts, f"operators: {', '.join(slower)}") if slower else (counts,)


def _shares(times: Mapping[str, float]) -> dict[str, float]:
    total = sum(times.values()) or 1
    return {name: seconds / total for name, seconds in times.items()}


class Evidence:
    def __init__(self, test: GatedTest, default_threshold: float) -> None:
        self.test = test
        self.threshold = test.threshold or default_threshold
        self.entries: dict[str, Entry] = {}
        #: The head's run that is reported: its first, or a later one that failed.
        self.result: RemoteResult | None = None
        #: The sides cannot be alive together, so whole processes alternate.
        self.sequential = test.assignment.exclusive

    @property
    def is_open(self) -> bool:
        return self.result is None or any(not entry.settled for entry in self.entries.values())

    def entry(self, key: str) -> Entry:
        return self.entries.setdefault(key, Entry(f"{self.test.nodeid}::{key}" if key else self.test.nodeid))

    def wants(self, key: str) -> bool:
        return key not in self.entries or not self.entries[key].settled

    def add(self, base: SideResult | None, head: SideResult, base_error: str | None, cases: int) -> None:
        """Take in one pair's runs. With no `base`, the test is new unless `base_error` kept it from being collected."""
        if self.result is None or head.result.failure:
            self.result = head.result
        open_keys = [key for key, entry in self.entries.items() if not entry.settled]
        keys = list(dict.fromkeys([*head.facts, *(base.facts if base else ()), *open_keys]))
        if not keys and head.result.failure:  # It never reached its benchmark, and still gets a verdict.
            keys = [""]
        for key in filter(self.wants, keys):
            entry = self.entry(key)
            if decision := _not_compared(key, base, head, base_error):
                entry.decision, entry.settled = decision, True
            else:
                assert base
                self._weigh(entry, key, base, head, cases)

    def _weigh(self, entry: Entry, key: str, base: SideResult, head: SideResult, cases: int) -> None:
        combine = unpaired if self.sequential else paired
        entry.replicates.append(combine(base.slices[key], head.slices[key]))
        entry.base_times.append(median(each for group in base.slices[key] for each in group))
        already_worse = bool(entry.moved.worse)
        entry.moved = moved_figures(base.facts[key], head.facts[key], self.threshold)
        if key in base.operators and key in head.operators:
            was, now = _shares(base.operators[key]), _shares(head.operators[key])
            for name in now:
                entry.operators[name].append((was.get(name, 0.0), now[name]))
        entry.decision = decide(entry.replicates, self.threshold, cases)
        entry.settled = entry.decision.verdict is not Verdict.INCONCLUSIVE
        if entry.moved.worse:
            reason = ", ".join(entry.moved.worse)
            entry.decision = dataclasses.replace(entry.decision, verdict=Verdict.REGRESSED, reason=reason)
            # Counts need no statistics, but one that depends on a race must not turn a test red: see it twice.
            entry.settled = already_worse


def _not_compared(key: str, base: SideResult | None, head: SideResult, base_error: str | None) -> Decision | None:
    """Return the verdict on a case that this pair could not time on both sides."""
    if head.result.failure:
        return Decision(Verdict.INCOMPARABLE, f"the test fails: {head.result.failure.headline}")
    if key not in head.facts:
        return Decision(Verdict.REMOVED, "it is skipped or no longer measured")
    if base and base.result.failure:
        base_error = base.result.failure.headline
    if base_error:
        return Decision(Verdict.INCOMPARABLE, f"the base side fails: {base_error}")
    if not base or key not in base.facts:
        return Decision(Verdict.NEW, "the base does not measure it" if base else "the base has no such test")
    if differs := difference(base.facts[key], head.facts[key]):
        return Decision(Verdict.INCOMPARABLE, differs)
    if key not in base.slices or key not in head.slices:
        return Decision(Verdict.INCOMPARABLE, "a side left the benchmark before it was timed")
    return None
