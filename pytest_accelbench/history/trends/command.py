"""`accelbench history`, from its arguments to its output."""

import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ..._util.units import first_few
from ...errors import BadValue
from ...report.cells import printable
from ...report.files import check
from .. import formats
from ..formats import Ending
from . import files, reading
from .timeline import timeline


def history(sources: Sequence[str], outputs: Sequence[str], threshold: float | None, *, verbose: bool) -> Ending:
    if not find_spec("ruptures"):
        raise BadValue("Finding steps needs the extra pytest-accelbench[history]: pip install ruptures")
    from . import analysis, charts, writers  # They import that extra.

    found, others = files.listing(sources)
    # The reports of an earlier call may lie among the runs.
    targets = set(map(os.path.realpath, outputs))
    others = [file for file in others if os.path.realpath(file) not in targets]
    replaced = reading.read([file for file in found if os.path.realpath(file) in targets]).reports
    found = [file for file in found if file not in replaced]
    for output in outputs:
        check(output, taken=found)
    archive = reading.read(found)
    problems = [printable(f"left out: {each}") for each in archive.left_out.values()]
    if not archive.cases:
        nothing = f"There is no saved benchmark in {printable(', '.join(sources))}."
        if others:
            nothing += f" These have no .json in their names, and were not read: {printable(first_few(others, 3))}."
        raise BadValue("\n".join([*problems, f"{nothing} Save runs there with pytest --benchmark-json=FILE."]))
    result = analysis.analyse(archive, timeline(archive.runs, Path.cwd()), threshold, others)
    renderers = {".md": writers.markdown, ".json": writers.as_json, ".csv": writers.as_csv, ".html": charts.render}
    formats.write(outputs, result, renderers)
    columns, lines = shutil.get_terminal_size()
    screen = None if verbose else (columns, lines - len(outputs) - 2 * len(problems))
    return Ending(1 if problems else 0, writers.terminal(result, screen), problems)
