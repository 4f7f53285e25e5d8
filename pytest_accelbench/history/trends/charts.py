"""The HTML page of a history. This file works out what `history.html` draws."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...report.cells import printable
from .. import formats
from . import writers
from .analysis import CaseHistory, Finding, History
from .series import Series
from .steps import Values

WIDTH, HEIGHT = 1000, 300
_LONG_GAP = 8
_COLOURS = ("#0969da", "#bc4c00", "#8250df", "#1b7c83", "#bf3989", "#6e7781")


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    #: SVG paths: the values, and the area of their uncertainty.
    path: str
    band: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    #: Each as its height and its text.
    ticks: Sequence[tuple[float, str]]
    #: Each with its left and right edge.
    marks: Sequence[tuple[Finding, float, float]]


class _Axes:
    def __init__(self, commits: int, values: Values, least_span: float) -> None:
        self._commits = commits
        low, high = float(values.min()), float(values.max())
        margin = 0.06 * (high - low) + max(0, least_span - (high - low)) / 2
        self._low, self._high = low - margin if low < 0 else max(0, low - margin), high + margin

    def x(self, place: float) -> float:
        return round(WIDTH * (max(place, -0.5) + 0.5) / self._commits, 1)

    def _y(self, values: Values) -> Values:
        return HEIGHT * (self._high - values) / (self._high - self._low)

    def path(self, places: Values, values: Values) -> str:
        xs = np.rint(WIDTH * (np.maximum(places, -0.5) + 0.5) / self._commits).astype(int).tolist()
        points = " ".join(map("{},{}".format, xs, np.rint(self._y(values)).astype(int).tolist()))
        return f"M{points}" if len(xs) > 1 else f"M{points}h0"

    def broken_path(self, places: Values, values: Values) -> str:
        """Leave out the line where a series was not measured for far longer than usual."""
        gaps = np.diff(places)
        cuts = np.flatnonzero(gaps > _LONG_GAP * (np.median(gaps) if len(gaps) else 1)) + 1
        return "".join(map(self.path, np.split(places, cuts), np.split(values, cuts)))

    def ticks(self, show: Callable[[float], str], *, whole: bool = False) -> list[tuple[float, str]]:
        rough = (self._high - self._low) / 4
        power = 10.0 ** math.floor(math.log10(rough))
        gap = max(min(each * power for each in (1, 2, 5, 10) if each * power >= 0.8 * rough), 1 if whole else 0)
        values = gap * np.arange(math.ceil(self._low / gap), math.floor(self._high / gap) + 1, dtype=np.float64)
        texts = (show(round(each) if whole else float(f"{each:.10g}")) for each in values.tolist())
        return list(zip((100 * self._y(values) / HEIGHT).round(1).tolist(), texts, strict=True))

    def marks(self, findings: Sequence[Finding]) -> list[tuple[Finding, float, float]]:
        edges = ((each.place - 0.5,) * 2 if each.is_step else each.span for each in findings)
        return [(each, self.x(left), self.x(right)) for each, (left, right) in zip(findings, edges, strict=True)]


def _of_series(name: str, series: Sequence[Series], case: CaseHistory, commits: int) -> Chart:
    values = np.concatenate([each.values for each in series])
    # A flat series must look flat, so the axis spans at least a fifth of the level.
    axes = _Axes(commits, values, 0.2 * float(np.abs(values).max()) or 1)
    order = list(dict.fromkeys(each.label for each in case.series))
    lines = [
        Line(
            it.label,
            _COLOURS[order.index(it.label) % len(_COLOURS)],
            axes.broken_path(it.places.astype(float), it.values),
        )
        for it in series
    ]
    findings = [each for each in case.findings if each.figure == name and each.chain is None]
    whole = series[0].figure.gate is not None and bool((values == values.round()).all())
    return Chart(name, lines, axes.ticks(series[0].figure.show, whole=whole), axes.marks(findings))


def _of_chains(label: str, case: CaseHistory, commits: int) -> Chart:
    drawn = []
    for chain in (each for each in case.chains if each.label == label):
        total, margin = (np.append(0, each) for each in chain.trend())
        curves = np.expm1(np.minimum([total, total - margin, total + margin], 200))
        drawn.append((np.array([chain.start, *chain.places], dtype=float), *curves))
    axes = _Axes(commits, np.concatenate([curve for _, *curves in drawn for curve in curves]), 0.2)
    path = "".join(axes.path(places, total) for places, total, _, _ in drawn)
    band = "".join(axes.path(np.append(at, at[::-1]), np.append(low, high[::-1])) + "Z" for at, _, low, high in drawn)
    title = "time, chained from the gate's paired changes" + (", anew after each gap" if drawn[1:] else "")
    marks = axes.marks([each for each in case.findings if each.chain == label])
    return Chart(title, [Line(label, _COLOURS[0], path, band)], axes.ticks("{:+.0%}".format), marks)


def _charts(case: CaseHistory, commits: int) -> Iterator[Chart]:
    for label in dict.fromkeys(chain.label for chain in case.chains):
        yield _of_chains(label, case, commits)
    for name, unit in dict.fromkeys((each.figure.name, each.figure.unit) for each in case.series):
        series = [each for each in case.series if (each.figure.name, each.figure.unit) == (name, unit)]
        if series[0].figure.gate is None or any(np.ptp(each.values) for each in series):
            yield _of_series(name, series, case, commits)


def render(history: History) -> str:
    def date(seconds: float) -> str:
        return time.strftime("%Y-%m-%d", time.gmtime(seconds)) if seconds else ""

    commits = history.commits
    return formats.as_html(
        "trends/history.html",
        history=history,
        charts=lambda case: _charts(case, len(commits)),
        captions=[printable(f"{each.name} {date(each.time)} {each.subject}").strip() for each in commits],
        ends=[f"{each.name} {date(each.time)}" for each in (commits[0], commits[-1])],
        kind=writers.kind,
        where=writers.where,
        width=WIDTH,
        height=HEIGHT,
    )
