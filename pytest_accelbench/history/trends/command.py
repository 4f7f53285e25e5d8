"""`accelbench history`, from its arguments to its output."""

import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...errors import BadValue
from ...report import files
from ...report.cells import printable
from .. import formats
from ..formats import Ending
from . import reading
from .timeline import timeline


def history(sources: Sequence[str], outputs: Sequence[str], threshold: float | None, *, verbose: bool) -> Ending:
    if not find_spec("ruptures"):
        raise BadValue("Finding steps needs the extra pytest-accelbench[history]: pip install ruptures")
    from . import analysis, charts, writers  # They import that extra.

    found = reading.json_files(sources)
    # The report of an earlier call may lie among the runs.
    replaced = reading.read([it for it in found if os.path.realpath(it) in map(os.path.realpath, outputs)]).reports
    found = [file for file in found if file not in replaced]
    for output in outputs:
        files.check(output, taken=found)
    archive = reading.read(found)
    problems = [printable(f"left out: {each}") for each in archive.left_out.values()]
    if not archive.cases:
        nothing = f"There is no saved benchmark in {printable(', '.join(sources))}."
        raise BadValue("\n".join([*problems, f"{nothing} Save runs there with pytest --benchmark-json=FILE."]))
    result = analysis.analyse(archive, timeline(archive.runs, Path.cwd()), threshold)
    renderers = {".md": writers.markdown, ".json": writers.as_json, ".csv": writers.as_csv, ".html": charts.render}
    formats.write(outputs, result, renderers)
    columns, lines = shutil.get_terminal_size()
    screen = None if verbose else (columns, lines - len(outputs) - 2 * len(problems))
    return Ending(1 if problems else 0, writers.terminal(result, screen), problems)
