"""The terminal summary, within 100 columns. A name that is too long gets a line of its own, and is never cut."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from . import cells
from .runs import Case, Run

WIDTH = 100
_GAP = "  "


class Line(NamedTuple):
    text: str
    red: bool = False


def wrap(text: str, indent: str = "", *, red: bool = False) -> list[Line]:
    wrapper = textwrap.TextWrapper(WIDTH, indent, subsequent_indent=indent + _GAP, break_on_hyphens=False)
    return [Line(line, red) for line in wrapper.wrap(cells.printable(text))]


class _Table:
    """Column widths for rows under a header. Columns that are empty below the header are left out."""

    def __init__(self, header: Sequence[str], rows: Sequence[Sequence[str]], name: int, spare: int = 0) -> None:
        sizes = [[len(cells.printable(cell)) for cell in column] for column in zip(header, *rows, strict=True)]
        self._name = name
        self._widths = {at: max(column) for at, column in enumerate(sizes) if at == name or any(column[1:])}
        room = WIDTH - spare - sum(width + len(_GAP) for at, width in self._widths.items() if at != name)
        self.fits = self._widths[name] <= room
        self._widths[name] = max((size for size in sizes[name] if size <= room), default=0)

    def lines(self, row: Sequence[str], remark: str = "", *, red: bool = False) -> Iterator[Line]:
        """Lay out a row. A remark follows on the same line if there is room."""
        padded = [cells.printable(row[at]).ljust(width) for at, width in self._widths.items()]
        if len(padded[self._name]) > self._widths[self._name]:
            front = _GAP.join(padded[: self._name + 1])
            yield from (Line(front[at : at + WIDTH], red) for at in range(0, len(front), WIDTH))
            padded[: self._name + 1] = [" " * self._widths[at] for at in range(self._name + 1)]
        text = _GAP.join([*padded, cells.printable(remark)]).rstrip()
        if len(text) > WIDTH:
            yield Line(_GAP.join(padded).rstrip(), red)
            yield from wrap(remark, 2 * _GAP, red=red)
        elif text:
            yield Line(text, red)


def _by_test(header: Sequence[str], rows: Sequence[tuple[Case, Sequence[str]]], *, remarks: bool) -> Iterator[Line]:
    """Lay out cases under their tests. With `remarks`, the last column may move to the next line."""
    end = len(header) - remarks
    labelled = [(case, [_GAP + case.variant, *row]) for case, row in rows]
    table = _Table(header[:end], [row[:end] for _, row in labelled], name=0, spare=11 * remarks)
    yield Line("")
    yield from table.lines(header[:end], *header[end:])
    order = {test: at for at, test in enumerate(dict.fromkeys(case.test for case, _ in rows))}
    for test, group in groupby(sorted(labelled, key=lambda it: order[it[0].test]), lambda it: it[0].test):
        yield from wrap(test)
        for _, row in group:
            yield from table.lines(row[:end], *row[end:])


def figures(run: Run) -> Iterator[Line]:
    if cases := run.measured:
        shown = cells.figures_in(cases)
        rows = [(case, [figure.text(case) for figure in shown]) for case in cases]
        yield from _by_test(["", *(figure.title for figure in shown)], rows, remarks=shown[-1].name == "warnings")


def verdicts(run: Run) -> Iterator[Line]:
    if not (judged := run.judged):
        return
    names = cells.short_names([case for case, _ in judged])
    header = ["verdict", "case", "change", "base", "now"]
    rows = [
        [
            it.label,
            names[case.id],
            cells.change(it.change, it.interval),
            *map(cells.time, (it.base_median, it.head_median)),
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
        for row in alike:
            yield from table.lines(row, red=red)
        yield from wrap(f"each of these {len(alike)}: {why}" if why and len(alike) > 1 else why, 2 * _GAP, red=red)


def _side_by_side(runs: Sequence[Run]) -> Iterator[Line]:
    names = [run.name for run in runs]
    for title, rows in cells.side_by_side(runs):
        widest = max(len(cell) for row in (names, *(row for _, row in rows)) for cell in row)
        step = max(1, 78 // (widest + len(_GAP)))
        for at in range(0, len(runs), step):
            part = [(case, row[at : at + step]) for case, row in rows if any(row[at : at + step])]
            if part:
                yield from _by_test([title, *names[at : at + step]], part, remarks=False)
    yield from [Line(""), *wrap(cells.NO_VERDICT)]


def tables(run: Run, *, verbose: bool) -> Iterator[Line]:
    """Under the gate, the verdicts take the place of the figures."""
    if verbose or not run.judged:
        yield from figures(run)
    yield from verdicts(run)


def of_saved(runs: Sequence[Run], *, verbose: bool) -> Iterator[Line]:
    for run in runs:
        yield from wrap(f"{run.name} is {run.source}" if len(runs) > 1 else run.source)
        for note in (*run.notes, run.headline):
            yield from wrap(note, _GAP)
        for problem in run.problems:
            yield from wrap(problem, _GAP, red=True)
    yield from _side_by_side(runs) if len(runs) > 1 else tables(runs[0], verbose=verbose)
