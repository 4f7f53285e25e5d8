"""The Markdown report, for a pull-request comment or a job summary."""

import re
from collections.abc import Iterator, Sequence

from ..results import Verdict
from . import cells
from .runs import CaseResult, Run
from .schema import Judgement

# Words and figures that no renderer takes for markup, a link, a mention or an emoji.
_PLAIN = re.compile(r"(?!.*www\.)(?:[a-z0-9 ,.;%±+()/'-]|: |-> |(?<=[a-z0-9])_(?=[a-z0-9]))*", re.IGNORECASE)


def _code(text: str) -> str:
    text = cells.printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return fence + padding + text + padding + fence


def _text(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else _code(text)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    head, *body = ([cell.replace("|", r"\|") for cell in row] for row in zip(*columns, strict=True))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{content}\n\n</details>"


def _verdicts(judged: Sequence[tuple[CaseResult, Judgement]], names: dict[str, str]) -> str:
    rows = [
        [
            f"**{gate.label}**" if gate.fails else gate.label,
            _code(names[case.id]),
            _text(cells.headline(gate)),
            cells.time(gate.base_time),
            cells.time(gate.head_time),
            "; ".join(map(_text, filter(None, [cells.reason(gate), *gate.details]))),
        ]
        for case, gate in judged
    ]
    return _table(["verdict", "case", "change", "base", "now", "why"], rows)


def _tables(run: Run) -> Iterator[str]:
    names = cells.short_names(run.cases)
    unchanged = [each for each in run.judged if each[1].verdict is Verdict.UNCHANGED]
    if notable := [each for each in run.judged if each[1].verdict is not Verdict.UNCHANGED]:
        yield _verdicts(notable, names)
    if unchanged:
        yield _folded(f"{len(unchanged)} unchanged", _verdicts(unchanged, names))
    if shown := cells.columns_for(run.measured):
        rows = [[_code(names[case.id]), *(_text(column.text(case)) for column in shown)] for case in run.measured]
        table = _table(["case", *(column.title for column in shown)], rows)
        yield _folded("Figures", f"{cells.TWO_TIMES}\n\n{table}") if run.judged else table


def _blocks(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        name = f" {_code(run.name)}" if len(runs) > 1 else ""
        yield f"### accelbench{name}: {run.headline}"
        if lines := [*run.problems, *filter(None, [run.source]), *run.notes]:
            # At the start of an item, even plain text could open a list.
            yield "\n".join(f"- {_text(line) if re.match('[a-zA-Z]|20..-', line) else _code(line)}" for line in lines)
    if len(runs) == 1:
        yield from _tables(runs[0])
        return
    names = cells.short_names([case for run in runs for case in run.cases])
    for title, table in cells.side_by_side(runs):
        rows = [[_code(names[case.id]), *map(_text, row)] for case, row in table]
        yield _table([title, *(_code(run.name) for run in runs)], rows)
    yield cells.NO_VERDICT


def render(runs: Sequence[Run]) -> str:
    return "\n\n".join(_blocks(runs)) + "\n"
