"""Figures as text, in the same words for the terminal, Markdown and HTML."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .._util.units import format_time
from ..measure.figures import FIGURES, TIME, Figure
from ..results import Interval
from .runs import CaseResult, Run
from .schema import Judgement

NO_VERDICT = "Changes between saved runs include the machine's drift. Only the gate gives a verdict."
TWO_TIMES = (
    "These figures are from the gate's first pair of processes alone. A verdict's time for now is the base's, over "
    "all pairs, with the paired change applied, so the two differ by the machine's drift."
)


def printable(text: str) -> str:
    """Spell out line breaks, terminal escapes and whatever else would not show as itself."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def time(seconds: float | None) -> str:
    return "" if seconds is None else format_time(seconds)


def change(estimate: float | None, interval: Interval | None) -> str:
    if estimate is None:
        return ""
    return f"{estimate:+.1%}" + (" ({:+.1%} to {:+.1%})".format(*interval) if interval else "")


def headline(gate: Judgement) -> str:
    """Return the change in the figure that the verdict is about."""
    text = change(gate.change, gate.interval)
    return gate.worse or (f"{gate.figure} {text}" if text and gate.figure != "time" else text)


def reason(gate: Judgement) -> str:
    """Return the reason, unless the verdict says it all."""
    return gate.reason if gate.verdict.needs_reason or gate.second_chance else ""


def _margin(centre: float | None, interval: Interval | None) -> str:
    if not (centre and interval):
        return ""
    margin = max(centre - interval[0], interval[1] - centre) / centre  # The wider side.
    return f" ±{margin:.1%}" if margin < 0.0995 else f" ±{margin:.0%}"


def _figure(figure: Figure, case: CaseResult) -> str:
    value, interval = case.figures.get(figure.name), case.intervals.get(figure.name)
    if value is None or (figure.hides_zero and not value):
        return ""
    if figure is not TIME and interval == (1, 1):  # The first of a comparison, against itself.
        interval = None
    return figure.unit.show(value) + _margin(value, interval)


class Column(NamedTuple):
    title: str
    text: Callable[[CaseResult], str]
    #: The figure that it shows, unless it shows words.
    figure: Figure | None = None


WARNINGS = Column("warnings", lambda case: ", ".join(case.warnings))
COLUMNS = (*(Column(figure.title, partial(_figure, figure), figure) for figure in FIGURES if figure.title), WARNINGS)
_VERDICT = Column(
    "verdict", lambda it: f"{it.gate.label} {it.gate.worse or change(it.gate.change, None)}" if it.gate else ""
)


def columns_for(cases: Sequence[CaseResult]) -> list[Column]:
    """Return the columns that are not empty throughout."""
    return [column for column in COLUMNS if any(map(column.text, cases))]


def short_names(cases: Sequence[CaseResult]) -> dict[str, str]:
    """Name each id without its file, where that is still unique."""
    names = {case.id: case.id.partition("::")[2] or case.id for case in cases}
    taken = Counter(names.values())
    return {whole: name if taken[name] == 1 else whole for whole, name in names.items()}


def matched(runs: Sequence[Run]) -> list[list[CaseResult | None]]:
    """Return, for each id, its case in each run."""
    rows: dict[tuple[str, int], list[CaseResult | None]] = {}
    for column, run in enumerate(runs):
        seen: Counter[str] = Counter()  # A test that was run twice has two rows.
        for case in run.cases:
            seen[case.id] += 1
            rows.setdefault((case.id, seen[case.id]), [None] * len(runs))[column] = case
    return list(rows.values())


def against(first: CaseResult | None, case: CaseResult | None) -> str:
    """Say how a time compares with the first run's."""
    if not (first and case and first.median and case.median) or first is case:
        return ""
    if first.inputs != case.inputs:
        return "other inputs"
    return f"{case.median / first.median - 1:+.1%}"


def side_by_side(runs: Sequence[Run]) -> Iterator[tuple[str, list[tuple[CaseResult, list[str]]]]]:
    """Yield a table for each figure: its title, and for each case a cell from each run."""
    rows = matched(runs)
    for column in (_VERDICT, *COLUMNS):
        table = []
        for row in rows:
            cells = [column.text(case).strip() if case else "" for case in row]
            if column.figure is TIME:
                changes = [against(row[0], case) for case in row]
                cells = [f"{cell} ({moved})" if moved else cell for cell, moved in zip(cells, changes, strict=True)]
            if any(cells):
                table.append((next(filter(None, row)), cells))
        if table:
            yield column.title, table
