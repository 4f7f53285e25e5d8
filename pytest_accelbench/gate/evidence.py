"""What the gate knows about each test, and the verdicts that follow from it."""

import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from .._util.units import format_time
from ..report import cells
from ..workers.reports import RemoteResult, headline
from .decision import Replicate, Verdict, decide, difference, moved_counts
from .pairing import Slices, paired, unpaired


@dataclass
class SideResult:
    """One side's run of one test."""

    result: RemoteResult
    offer: Mapping[str, Any] = field(default_factory=dict)
    slices: Mapping[str, Slices] = field(default_factory=dict)
    operators: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass
class Entry:
    """One row of the gate's report: a test, or one implementation in it."""

    id: str
    verdict: Verdict = Verdict("inconclusive")  # noqa: RUF009
    settled: bool = False
    accepted: bool = False
    replicates: list[Replicate] = field(default_factory=list)
    base_times: list[float] = field(default_factory=list)
    #: Counts that are a regression in themselves, and others that moved.
    worse: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    #: For each operator, its share of the base's profile and of the head's, in each pair.
    operators: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))

    def settle(self, name: str, reason: str) -> None:
        self.verdict, self.settled = Verdict(name, reason), True

    def is_accepted_by(self, globs: Sequence[str]) -> bool:
        """Match the whole id, the part after the file, or the bare name. Brackets in a glob are literal."""
        name = self.id.partition("::")[2]
        forms = (
            self.id,
            self.id.partition("[")[0],
            name,
            name.partition("[")[0],
            name.partition("[")[0].split("::")[-1],
        )
        return any(fnmatch.fnmatchcase(form, glob.replace("[", "[[]")) for glob in globs for form in forms)

    def times(self) -> list[float]:
        """Return the base's time and the head's, if they were timed. Two separate medians would differ by drift."""
        if self.verdict.change is None:
            return []
        return [median(self.base_times) * factor for factor in (1, 1 + self.verdict.change)]

    def explanation(self) -> list[str]:
        pairs = f"{self.verdict.pairs} process pair{'s' * (self.verdict.pairs != 1)}"
        times = " -> ".join(map(format_time, self.times()))
        return [f"time: {times}, {change(self.verdict)}, over {pairs}"] * bool(times) + self.causes()

    def causes(self) -> list[str]:
        # The verdict's reason already names the counts that got worse.
        lines = [f"{'other counts' if self.worse else 'counts'}: {', '.join(self.moved) or 'none moved'}"]
        # The profiles are not paired, so they give only the shares, and the paired times give the seconds.
        before, after = self.times() or (0, 0)
        extras = {name: [now * after - was * before for was, now in each] for name, each in self.operators.items()}
        growth = sorted(((median(each), name) for name, each in extras.items()), reverse=True)
        slower = [f"{name} +{format_time(extra)}" for extra, name in growth[:4] if extra > max(0, growth[0][0] / 10)]
        return [*lines, f"operators: {', '.join(slower)}"] if slower else lines


def change(verdict: Verdict) -> str:
    return cells.change(verdict.change, verdict.interval)


def _shares(times: Mapping[str, float]) -> dict[str, float]:
    total = sum(times.values()) or 1
    return {name: seconds / total for name, seconds in times.items()}


class Evidence:
    def __init__(self, nodeid: str, threshold: float) -> None:
        self._nodeid = nodeid
        self.threshold = threshold
        self.entries: dict[str, Entry] = {}
        #: The head's run that is reported: its first, or a later one that failed.
        self.result: RemoteResult | None = None
        #: The sides cannot be alive together, so whole processes alternate.
        self.apart = False

    @property
    def is_open(self) -> bool:
        return self.result is None or any(not entry.settled for entry in self.entries.values())

    def entry(self, key: str) -> Entry:
        return self.entries.setdefault(key, Entry(f"{self._nodeid}::{key}" if key else self._nodeid))

    def wants(self, key: str) -> bool:
        return key not in self.entries or not self.entries[key].settled

    def add(self, base: SideResult | None, head: SideResult, absence: str | None, cases: int) -> None:
        """Take in one pair's runs. With no `base`, `absence` is what went wrong there, or `None` if it is new."""
        if self.result is None or head.result.failure:
            self.result = head.result
        open_keys = [key for key, entry in self.entries.items() if not entry.settled]
        keys = list(dict.fromkeys([*head.offer, *(base.offer if base else ()), *open_keys]))
        for key in filter(self.wants, keys or [""] * bool(head.result.failure)):
            if unfit := self._unfit(key, base, head, absence):
                self.entry(key).settle(*unfit)
            else:
                assert base
                self._weigh(self.entry(key), key, base, head, cases)

    @staticmethod
    def _unfit(key: str, base: SideResult | None, head: SideResult, absence: str | None) -> tuple[str, str] | None:
        if head.result.failure:
            return "incomparable", f"the test fails: {headline(head.result.failure)}"
        if key not in head.offer:
            return "removed", "it is skipped or no longer measured"
        if base and base.result.failure:
            absence = headline(base.result.failure)
        if absence:
            return "incomparable", f"the base side fails: {absence}"
        if not base or key not in base.offer:
            return "new", "the base does not measure it" if base else "the base has no such test"
        if differs := difference(base.offer[key], head.offer[key]):
            return "incomparable", differs
        if key not in base.slices or key not in head.slices:
            return "incomparable", "a side left the benchmark before it was timed"
        return None

    def _weigh(self, entry: Entry, key: str, base: SideResult, head: SideResult, cases: int) -> None:
        entry.replicates.append((unpaired if self.apart else paired)(base.slices[key], head.slices[key]))
        entry.base_times.append(median(each for group in base.slices[key] for each in group))
        already_worse = bool(entry.worse)
        entry.worse, entry.moved = moved_counts(base.offer[key], head.offer[key], self.threshold)
        if key in base.operators and key in head.operators:
            was, now = _shares(base.operators[key]), _shares(head.operators[key])
            for name in now:
                entry.operators[name].append((was.get(name, 0.0), now[name]))
        verdict = decide(entry.replicates, self.threshold, cases)
        limit = f"{100 * self.threshold:.3g}%"
        reasons = {
            "regressed": f"sure to be slower, by an estimated {limit} or more",
            "improved": f"sure to be faster, by an estimated {limit} or more",
            "unchanged": f"sure to be less than {limit} slower",
            "inconclusive": f"--accel-gate-time ran out after {verdict.pairs} process pair{'s' * (verdict.pairs > 1)}",
        }
        if entry.worse:
            entry.verdict = dataclasses.replace(verdict, name="regressed", reason=", ".join(entry.worse))
        else:
            entry.verdict = dataclasses.replace(verdict, reason=reasons[verdict.name])
        # Counts need no statistics, but one that depends on a race must not turn a test red: see it twice.
        entry.settled = already_worse if entry.worse else verdict.name != "inconclusive"
