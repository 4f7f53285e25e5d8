"""Find the tests that sweep a size, and chart their time against it."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from .._util.units import format_time
from .cells import printable
from .runs import CaseResult, Run

#: A chart has one line of each at most. The page writes the legend, so that a long label can wrap.
COLOURS = list(TABLEAU_COLORS.values())
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}


class Sweep(NamedTuple):
    test: str
    axis: str
    #: Each line's label, and its cases by size.
    lines: list[tuple[str, dict[float, CaseResult]]]


def _size(value: Any) -> float | None:
    """Read a number, or a shape as its number of elements."""
    parts = value if isinstance(value, list) else [value]
    if 0 < len(parts) <= 8 and all(type(part) in (int, float) and 1e-12 < part < 1e18 for part in parts):
        return float(math.prod(parts))
    return None


def _lines(cases: Sequence[tuple[str, CaseResult]], axes: Sequence[str]) -> list[tuple[str, dict[float, CaseResult]]]:
    """Group the cases that differ in `axes` alone, and label each group by what sets it apart."""
    groups: dict[tuple[str, ...], dict[float, CaseResult]] = defaultdict(dict)
    others = [name for name in cases[0][1].params if name not in axes]
    for run, case in cases:
        key = (run, *(_label(name, case.params) for name in others), case.implementation)
        size = math.prod(_size(case.params[axis]) or 1 for axis in axes)
        if groups[key].setdefault(size, case) is not case:
            return []  # Two shapes of one size: this is not what the test sweeps.
    varies = [len(set(column)) > 1 for column in zip(*groups, strict=True)]
    return [
        (", ".join(part for part, shown in zip(key, varies, strict=True) if shown), points)
        for key, points in groups.items()
        if len(points) > 1
    ]


def _label(name: str, params: Mapping[str, Any]) -> str:
    value = params.get(name)
    return value if isinstance(value, str) else f"{name}={value}"


def find(runs: Sequence[Run]) -> Iterator[Sweep]:
    tests: dict[str, list[tuple[str, CaseResult]]] = defaultdict(list)
    for run in runs:
        for case in run.cases:
            if case.median and case.params:
                tests[case.test].append((run.name, case))
    for test, cases in tests.items():
        sizes = [name for name in cases[0][1].params if all(_size(case.params.get(name)) for _, case in cases)]
        found = {name: lines for name in sizes if (lines := _lines(cases, [name]))}
        if not found and len(sizes) > 1:  # They grow together, as m, n and k do.
            found = {" × ".join(sizes): _lines(cases, sizes)}
        for axis, lines in found.items():
            for start in range(0, len(lines), len(COLOURS)):
                yield Sweep(test, axis, lines[start : start + len(COLOURS)])


def chart(sweep: Sweep) -> str:
    """Return an image as a data URL."""
    with matplotlib.style.context(["default", _STYLE]):  # Not what the user's tests or files have set.
        figure = Figure(figsize=(5.4, 3.3), layout="constrained")
        axes = figure.add_subplot(xscale="log", yscale="log", xlabel=printable(sweep.axis))
        axes.minorticks_off()
        for (_, points), colour in zip(sweep.lines, COLOURS, strict=False):
            sizes = sorted(points)
            times = [points[size].median or 0 for size in sizes]
            lows, highs = zip(*(points[at].interval or (t, t) for at, t in zip(sizes, times, strict=True)), strict=True)
            axes.plot(sizes, times, color=colour, marker="o", markersize=4)
            axes.fill_between(sizes, lows, highs, color=colour, alpha=0.2, linewidth=0)
        sizes = sorted({size for _, points in sweep.lines for size in points})
        axes.set_xticks(sizes[:: math.ceil(len(sizes) / 7)])
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:g}"))
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_time(seconds)))
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
