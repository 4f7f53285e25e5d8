"""The Markdown report, for a pull-request comment or a job summary."""

from collections.abc import Sequence

from ..results import Verdict
from . import cells
from .markup import Document, code, text
from .runs import CaseResult, Run
from .schema import Judgement

_VERDICTS = ("verdict", "case", "change", "base", "now", "why")


def _verdicts(judged: Sequence[tuple[CaseResult, Judgement]], names: dict[str, str]) -> list[list[str]]:
    return [
        [
            f"**{gate.label}**" if gate.fails else gate.label,
            code(names[case.id]),
            text(cells.headline(gate)),
            cells.time(gate.base_time),
            cells.time(gate.head_time),
            "; ".join(map(text, filter(None, [cells.reason(gate), *gate.details]))),
        ]
        for case, gate in judged
    ]


def _add_speedups(document: Document, run: Run, about: str = "") -> None:
    document.table(cells.SPEEDUP_TITLES, [list(map(text, row)) for row in cells.speedup_rows(run)], about=about)


def _add_tables(document: Document, run: Run) -> None:
    names = cells.short_names(run.cases)
    notable = [each for each in run.judged if each[1].verdict is not Verdict.UNCHANGED]
    unchanged = [each for each in run.judged if each[1].verdict is Verdict.UNCHANGED]
    document.table(_VERDICTS, _verdicts(notable, names))
    document.table(_VERDICTS, _verdicts(unchanged, names), folded=f"{len(unchanged)} unchanged")
    _add_speedups(document, run)
    if shown := cells.columns_for(run.measured):
        header = ["case", *(text(column.title) for column in shown)]
        rows = [[code(names[case.id]), *(text(column.text(case)) for column in shown)] for case in run.measured]
        if run.judged:
            document.table(header, rows, folded="Figures", about=cells.TWO_TIMES)
        else:
            document.table(header, rows)


def _add_side_by_side(document: Document, runs: Sequence[Run]) -> None:
    names = cells.short_names([case for run in runs for case in run.cases])
    for title, table in cells.side_by_side(runs):
        rows = [[code(names[case.id]), *map(text, row)] for case, row in table]
        document.table([text(title), *(code(run.name) for run in runs)], rows)
    for run in runs:
        _add_speedups(document, run, about=f"{code(run.name)}:")
    document.paragraph(cells.NO_VERDICT)


def render(runs: Sequence[Run]) -> str:
    document = Document()
    for run in runs:
        name = f" {code(run.name)}" if len(runs) > 1 else ""
        document.paragraph(f"### accelbench{name}: {run.headline}")
        document.bullets([*run.problems, *filter(None, [run.source]), *run.notes])
    if len(runs) == 1:
        _add_tables(document, runs[0])
    else:
        _add_side_by_side(document, runs)
    return str(document)
