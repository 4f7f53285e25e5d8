"""The evidence on figures that a side reads once a run and that may vary: the user's own, and cold compile time."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from ..._util.units import counted, format_quantity, format_time
from ...report import cells
from ...results import Loss, Tracked, Verdict
from ..case import Outcome
from ..stats.model import Replicate, fit_plain
from ..stats.sequential import FALSE_RED, Rule, decide
from .assessment import ALARMING, MOST_PAIRS, Assessment

COMPILE_TIME = "compile_time"
# A loss of just the threshold is not past it, though in floating point 1 - 0.95 is over 0.05. This covers float32.
_ROUNDING = 1 + 1e-5

#: What one side read in one run, by name. `None` is a figure that was asked for and is not known.
Values = Mapping[str, Tracked | None]


@dataclass(frozen=True)
class _Kind:
    #: Fewer can agree on a change by chance: a figure with two values does so in one case of 4 to that power.
    least_servers: int
    most_pairs: int
    false_green: float
    #: The threshold is never below this fraction, or this amount.
    least_threshold: float = 0.0
    least_loss: float = 0.0


_USERS = _Kind(least_servers=4, most_pairs=MOST_PAIRS, false_green=0.02)
# A compile is one sample that takes seconds, and moves by a tenth with the machine.
_COMPILING = _Kind(least_servers=3, most_pairs=8, false_green=0.05, least_threshold=0.2, least_loss=0.25)


def _kind_of(name: str) -> _Kind:
    return _COMPILING if name == COMPILE_TIME else _USERS


def allowed_loss(name: str, before: float, threshold: float) -> float:
    kind = _kind_of(name)
    return max(max(threshold, kind.least_threshold) * abs(before) * _ROUNDING, kind.least_loss)


class _Series:
    """One figure's values, with the fork servers that each pair came from."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pairs: list[tuple[int, Tracked, Tracked]] = []
        #: A repeat run did not track it, as happens to a figure that is made from one which only a full run has.
        self.needs_full_runs = False

    def add(self, server: int, base: Tracked, head: Tracked) -> None:
        self._pairs.append((server, base, head))

    @property
    def is_constant(self) -> bool:
        return not self.needs_full_runs and len({each.value for _, *pair in self._pairs for each in pair}) == 1

    def assess(self, threshold: float, shared_by: float) -> Assessment:
        """`threshold` is the test's, and `shared_by` is how many figures share the chance of a false red."""
        name, kind, figure = self._name, _kind_of(self._name), self._pairs[0][2]
        # What a module draws at random on import is the same in all forks of a server, so they count as one pair.
        pairs = self._pairs if self.is_constant else list({pair[0]: pair for pair in self._pairs}.values())
        before, after = fmean(base.value for _, base, _ in pairs), fmean(head.value for _, _, head in pairs)
        threshold = max(threshold if figure.threshold is None else figure.threshold, kind.least_threshold)
        sign = -1 if figure.better == "higher" or (figure.better is None and after < before) else 1
        losses = [Replicate(sign * (head.value - base.value), server) for server, base, head in pairs]
        false_red = FALSE_RED / shared_by / (1 if figure.better else 2)
        allowed = allowed_loss(name, before, threshold)
        rule = Rule(allowed, false_red, kind.false_green, kind.least_servers, kind.most_pairs)
        decision = decide(losses, fit_plain(losses), rule)

        is_past = decision.estimate > rule.threshold
        outcomes = {Outcome.UNDECIDED if self.is_constant else Outcome.TRACKED_MOVED}
        outcomes |= {Outcome.PAST_THRESHOLD} if is_past else set()
        is_over = decision.is_final or len(pairs) >= kind.most_pairs
        # Few pairs can be had, so the interval of a noisy figure would reach that far by chance.
        is_alarming = (
            decision.verdict is Verdict.INCONCLUSIVE and is_past and decision.estimate >= ALARMING * abs(before)
        )
        levels, percent = _levels(name, before, after, figure.unit), f"{100 * threshold:.3g}%"
        seen = f"{levels} over {counted(len(pairs), 'process pair')}"
        match decision.verdict:
            case Verdict.IMPROVED:
                reason = seen
            case Verdict.REGRESSED:
                reason = f"{seen}; the threshold is {percent}"
                reason += "" if figure.better else ". It has no better=, so a change either way fails"
            case Verdict.UNCHANGED:
                reason = f"{name} is sure to be no more than {percent} worse"
            case _ if is_alarming:
                reason = f"could not tell whether it is worse: {seen}, and it varies widely; steady it"
            case _ if is_over:
                reason = f"{seen} varies too much to tell from a change of {percent}; steady it, or raise threshold="
            case _:
                reason = f"--accel-gate-time ran out after {counted(len(pairs), 'reading')} of {name}"
        margin = decision.interval[1] - decision.estimate if decision.interval else None
        is_lost = decision.verdict in (Verdict.REGRESSED, Verdict.INCONCLUSIVE)
        return Assessment(
            decision.verdict,
            cells.printable(reason),
            frozenset(() if is_over else outcomes),
            cells.printable(f"{name} {cells.change((after - before) / abs(before), None)}" if before else levels),
            (Loss(name, before, after, margin, is_past),) if is_lost else (),
            len(pairs),
            is_alarming,
        )


def _levels(name: str, before: float, after: float, unit: str) -> str:
    if name == COMPILE_TIME:
        return f"{name} {format_time(before)} -> {format_time(after)}"
    was, now = format_quantity(before, unit), format_quantity(after, unit)
    return f"{name} {before:.12g} -> {after:.12g}" if was == now and before != after else f"{name} {was} -> {now}"


class TrackedEvidence:
    """All such figures of one case."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._series: dict[str, _Series] = {}
        self.assessments: dict[str, Assessment] = {}

    def add(self, base: Values, head: Values, server: int, cases: float) -> None:
        names = {**self.assessments, **head, **base}
        for name in names:
            if name in self.assessments and not self.assessments[name].outcomes:
                continue
            was, now, series = base.get(name), head.get(name), self._series.setdefault(name, _Series(name))
            if was and now and was.unit == now.unit:
                series.add(server, was, now)
            elif name not in base and name not in head and series.is_constant:
                series.needs_full_runs = True
            else:
                self.assessments[name] = Assessment(Verdict.INCOMPARABLE, cells.printable(_mismatch(name, was, now)))
                continue
            self.assessments[name] = series.assess(self._threshold, cases * len(names))


def _mismatch(name: str, was: Tracked | None, now: Tracked | None) -> str:
    if was and now:
        return f"the unit of {name} was {was.unit!r} and is {now.unit!r}"
    where = "the working tree" if was else "the base" if now else "either side"
    if name == COMPILE_TIME:
        return f"the cold {name} is not known on {where}, since a cache or an earlier call had compiled it"
    return f"{name} is not tracked on {where}"
