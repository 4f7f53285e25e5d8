"""Find the tests that sweep a size, and chart their time, and what they track, against it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from .._util.units import format_large, format_quantity, format_time
from . import charts
from .cells import printable
from .charts import COLOURS
from .runs import CaseResult, Run


class Sweep(NamedTuple):
    test: str
    axis: str
    #: Each line's label, and its cases by size.
    lines: list[tuple[str, dict[float, CaseResult]]]
    #: The figure of the user's that it shows, in place of the time.
    tracked: str = ""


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
    tests: dict[tuple[str, str], list[tuple[str, CaseResult]]] = defaultdict(list)
    for run in runs:
        for case in run.cases:
            if case.median and case.params:
                tests[case.test, ""].append((run.name, case))
            for name in case.tracked if case.params else ():
                tests[case.test, name].append((run.name, case))
    for (test, tracked), cases in tests.items():
        sizes = [name for name in cases[0][1].params if all(_size(case.params.get(name)) for _, case in cases)]
        found = {name: lines for name in sizes if (lines := _lines(cases, [name]))}
        if not found and len(sizes) > 1:  # They grow together, as m, n and k do.
            found = {" × ".join(sizes): _lines(cases, sizes)}
        for axis, lines in found.items():
            for start in range(0, len(lines), len(COLOURS)):
                yield Sweep(test, axis, lines[start : start + len(COLOURS)], tracked)


def chart(sweep: Sweep) -> str:
    return charts.image(partial(_draw, sweep))


def _well_apart(sizes: Sequence[float]) -> list[float]:
    """Keep the sizes whose labels have room on a logarithmic axis."""
    least_ratio, kept = (sizes[-1] / sizes[0]) ** 0.11, [sizes[0]]
    for size in sizes[1:]:
        if size >= kept[-1] * least_ratio:
            kept.append(size)
    return kept


def _draw(sweep: Sweep, axes: Axes) -> None:
    # A figure of the user's may be zero or negative.
    axes.set(xscale="log", yscale="linear" if sweep.tracked else "log", xlabel=printable(sweep.axis))
    for (_, points), colour in zip(sweep.lines, COLOURS, strict=False):
        sizes = sorted(points)
        cases = [points[size] for size in sizes]
        values = [case.tracked[sweep.tracked].value if sweep.tracked else case.median or 0 for case in cases]
        axes.plot(sizes, values, color=colour, marker="o", markersize=4)
        if not sweep.tracked:
            lows, highs = zip(*(case.interval or (t, t) for case, t in zip(cases, values, strict=True)), strict=True)
            axes.fill_between(sizes, lows, highs, color=colour, alpha=0.2, linewidth=0)
    axes.set_xticks(_well_apart(sorted({size for _, points in sweep.lines for size in points})))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:g}" if size < 1e6 else format_large(size)))
    if sweep.tracked:
        unit = cases[0].tracked[sweep.tracked].unit
        axes.set_ylabel(printable(f"{sweep.tracked} ({unit})" if unit else sweep.tracked))
    charts.label(axes.yaxis, partial(format_quantity, unit="") if sweep.tracked else format_time)
