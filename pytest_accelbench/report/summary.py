"""The terminal summary, within 100 columns. A name that is too long gets a line of its own, and is never cut."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from ..results import Verdict
from . import cells
from .runs import CaseResult, Run

WIDTH = 100
_GAP = "  "
_MOST_ALIKE = 10
# With less room than this for names, which then get lines of their own, a table is split.
_LEAST_NAME = 4


class Line(NamedTuple):
    text: str
    red: bool = False


def wrap(text: str, indent: str = "", *, red: bool = False) -> list[Line]:
    wrapper = textwrap.TextWrapper(WIDTH, indent, subsequent_indent=indent + _GAP, break_on_hyphens=False)
    return [Line(line, red) for line in wrapper.wrap(cells.printable(text))]


class _Table:
    """Column widths for rows under a header. Columns that are empty below the header are left out."""

    def __init__(self, header: Sequence[str], rows: Sequence[Sequence[str]], name: int) -> None:
        sizes = [[len(cells.printable(cell)) for cell in column] for column in zip(header, *rows, strict=True)]
        self._name = name
        self._widths = {at: max(column) for at, column in enumerate(sizes) if at == name or any(column[1:])}
        self.room = room = WIDTH - sum(width + len(_GAP) for at, width in self._widths.items() if at != name)
        self.fits = self._widths[name] <= room
        self._widths[name] = max(min(room, _LEAST_NAME), max((size for size in sizes[name] if size <= room), default=0))

    def lines(self, row: Sequence[str], *, red: bool = False) -> Iterator[Line]:
        padded = [cells.printable(row[at]).ljust(width) for at, width in self._widths.items()]
        if len(padded[self._name]) > self._widths[self._name]:
            front = _GAP.join(padded[: self._name + 1])
            yield from (Line(front[at : at + WIDTH], red) for at in range(0, len(front), WIDTH))
            padded[: self._name + 1] = [" " * self._widths[at] for at in range(self._name + 1)]
        if text := _GAP.join(padded).rstrip():
            yield Line(text, red)


class _ByTest:
    """A table of cases, under their tests."""

    def __init__(self, header: Sequence[str], rows: Sequence[tuple[CaseResult, Sequence[str]]]) -> None:
        self._header = header
        self._tests: dict[str, list[list[str]]] = {}
        for case, row in rows:
            self._tests.setdefault(case.test, []).append([_GAP + case.variant, *row])
        self.table = _Table(header, [row for group in self._tests.values() for row in group], name=0)

    def __iter__(self) -> Iterator[Line]:
        yield from [Line(""), *self.table.lines(self._header)]
        for test, rows in self._tests.items():
            yield from [*wrap(test), *(line for row in rows for line in self.table.lines(row))]


def figures(run: Run) -> Iterator[Line]:
    """Yield one table, with shorter headings if it is too wide. What still does not fit goes into another below."""
    if not (cases := run.measured):
        return

    def laid_out(shown: Sequence[cells.Column]) -> _ByTest:
        rows = [(case, [each.text(case) for each in shown]) for case in cases]
        return _ByTest(["", *(each.title for each in shown)], [row for row in rows if any(row[1])])

    columns = cells.columns_for(cases)
    if laid_out(columns).table.fits:
        yield from laid_out(columns)
        return
    letters = _letters(sorted({warning for case in cases for warning in case.warnings}))
    columns = [_shorter(column, letters) for column in columns]
    if letters and laid_out(columns).table.room < _LEAST_NAME:  # The warnings stay beside the times.
        columns.insert(1, columns.pop())
    while columns:
        count = next((n for n in range(len(columns), 1, -1) if laid_out(columns[:n]).table.room >= _LEAST_NAME), 1)
        yield from laid_out(columns[:count])
        columns = columns[count:]
    yield from wrap(", ".join(f"{letter}: {warning}" for warning, letter in letters.items()))


def _letters(warnings: Sequence[str]) -> dict[str, str]:
    """Give each warning its initial or, if an earlier one has that, another of its letters."""
    letters: dict[str, str] = {}
    for warning in warnings:
        free = (each for each in warning[:1] + warning.upper() if each not in (" ", *letters.values()))
        letters[warning] = next(free, "?")
    return letters


def _shorter(column: cells.Column, letters: Mapping[str, str]) -> cells.Column:
    if column is cells.WARNINGS:
        return cells.Column("!", lambda case: "".join(letters[warning] for warning in case.warnings))
    return column._replace(title=(column.figure and column.figure.short_title) or column.title)


def speedups(run: Run) -> Iterator[Line]:
    if rows := cells.speedup_rows(run):
        yield Line("")
    for label, count, mean, best, worst in rows:
        yield from wrap(f"{label}: {mean}" + (f", the geometric mean of {count} cases" if best else ""))
        if best:
            yield from [*wrap(f"best  {best}", _GAP), *wrap(f"worst {worst}", _GAP)]


def verdicts(run: Run, *, verbose: bool = True) -> Iterator[Line]:
    """Unless `verbose`, show only what needs attention. The tally counts the rest."""
    if not (judged := [each for each in run.judged if verbose or each[1].verdict is not Verdict.UNCHANGED]):
        return
    names = cells.short_names([case for case, _ in judged])
    header = ["verdict", "case", "change", "base", "now"]
    rows = [
        [
            it.label,
            names[case.id],
            cells.headline(it),
            *map(cells.time, (it.base_time, it.head_time)),
        ]
        for case, it in judged
    ]
    if not (table := _Table(header, rows, name=1)).fits:
        table = _Table(header[:3], [row[:3] for row in rows], name=1)
    yield Line("")
    yield from table.lines(header)
    gates = [gate for _, gate in judged]
    for (why, red), group in groupby(zip(gates, rows, strict=True), lambda it: (cells.reason(it[0]), it[0].fails)):
        alike = [row for _, row in group]
        shown = alike if verbose or red else alike[:_MOST_ALIKE]
        for row in shown:
            yield from table.lines(row, red=red)
        if len(shown) < len(alike):
            yield Line(f"and {len(alike) - len(shown)} more, which -v shows")
        yield from wrap(f"each of these {len(alike)}: {why}" if why and len(alike) > 1 else why, 2 * _GAP, red=red)


def _side_by_side(runs: Sequence[Run]) -> Iterator[Line]:
    names = [run.name for run in runs]
    for title, rows in cells.side_by_side(runs):
        widest = max(len(cell) for row in (names, *(row for _, row in rows)) for cell in row)
        step = max(1, 78 // (widest + len(_GAP)))
        for at in range(0, len(runs), step):
            part = [(case, row[at : at + step]) for case, row in rows if any(row[at : at + step])]
            if part:
                yield from _ByTest([title, *names[at : at + step]], part)
    for run in runs:
        if lines := list(speedups(run)):
            yield from [lines[0], *wrap(f"{run.name}:"), *lines[1:]]
    yield from [Line(""), *wrap(cells.NO_VERDICT)]


def tables(run: Run, *, verbose: bool) -> Iterator[Line]:
    """Under the gate, the verdicts take the place of the figures, but for speedups that a flag has asked for."""
    if verbose or not run.judged:
        yield from figures(run)
    if verbose or not run.judged or any(case.over_eager or "eager_speedup" in case.figures for case in run.cases):
        yield from speedups(run)
    if verbose and run.judged and run.measured:
        yield from wrap(cells.TWO_TIMES)
    yield from verdicts(run, verbose=verbose)


def of_saved(runs: Sequence[Run], *, verbose: bool) -> Iterator[Line]:
    for run in runs:
        yield from wrap(f"{run.name} is {run.source}" if len(runs) > 1 else run.source)
        for note in (*run.notes, run.headline):
            yield from wrap(note, _GAP)
        for problem in run.problems:
            yield from wrap(problem, _GAP, red=True)
    yield from _side_by_side(runs) if len(runs) > 1 else tables(runs[0], verbose=verbose)
