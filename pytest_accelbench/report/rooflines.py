"""Chart the cases of a run under their device's roofline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from matplotlib.axes import Axes

from .._util.units import format_rate
from . import charts
from .runs import CaseResult, Run

COLOURS = {"compute": charts.COLOURS[0], "memory": charts.COLOURS[1], None: "#8c959f"}


class Roofline(NamedTuple):
    title: str
    #: The medians of what was measured beside each case. Cases without FLOPs have no matmul rate.
    tflops: float | None
    gbps: float
    #: In the order of their numbers on the chart: the highest share first.
    cases: list[CaseResult]

    @property
    def peaks(self) -> str:
        return ", ".join(
            [*([f"{format_rate(self.tflops)} TFLOP/s"] if self.tflops else []), f"{format_rate(self.gbps)} GB/s"]
        )


def find(runs: Sequence[Run]) -> Iterator[Roofline]:
    groups: dict[str, list[CaseResult]] = defaultdict(list)
    for run in runs:
        for case in run.cases:
            if all(case.figures.get(name, 0) > 0 for name in ("peak_gbps", "gbps", "bytes")):
                threads = f"threads: {case.figures.get('threads')}"
                parts = run.name if runs[1:] else "", case.axes[0], case.peak_dtype or "no products", threads
                groups[", ".join(filter(None, parts))].append(case)
    for title, cases in groups.items():
        has_flops = all(case.figures.get(name, 0) > 0 for case in cases for name in ("peak_tflops", "tflops", "flops"))
        tflops = _peak(cases, "peak_tflops", "compute") if has_flops else None
        ordered = sorted(cases, key=lambda case: -case.figures.get("share_of_peak", 0))
        yield Roofline(title, tflops, _peak(cases, "peak_gbps", "memory"), ordered)


def _peak(cases: Sequence[CaseResult], name: str, bound: str) -> float:
    """Prefer the peaks that were timed in turn with a case."""
    paired = [case for case in cases if case.bound == bound and "share_of_peak" in case.figures]
    return median(case.figures[name] for case in paired or cases)


def chart(roofline: Roofline) -> str:
    return charts.image(lambda axes: (_by_intensity if roofline.tflops else _by_size)(roofline, axes), (6.4, 4.0))


def _by_intensity(roofline: Roofline, axes: Axes) -> None:
    assert roofline.tflops
    peak, ridge = roofline.tflops, 1e3 * roofline.tflops / roofline.gbps
    intensities = [case.figures["flops"] / case.figures["bytes"] for case in roofline.cases]
    points = [
        (each, _height(case, "tflops", peak * min(1, each / ridge)))
        for case, each in zip(roofline.cases, intensities, strict=True)
    ]
    corners = [min(ridge, *intensities) / 3, ridge, max(ridge, *intensities) * 3]
    axes.plot(corners, [peak * min(1, each / ridge) for each in corners], color="0.2")
    _plot(roofline, points, axes, "FLOPs a byte", "TFLOP/s")
    charts.label(axes.xaxis, format_rate)


def _by_size(roofline: Roofline, axes: Axes) -> None:
    """Work without products has no place on the usual chart, and only bandwidth binds it."""
    points = [(case.figures["bytes"] / 2**20, _height(case, "gbps", roofline.gbps)) for case in roofline.cases]
    sizes = [size for size, _ in points]
    axes.plot([min(sizes) / 2, max(sizes) * 2], [roofline.gbps] * 2, color="0.2")
    _plot(roofline, points, axes, "MiB moved", "GB/s")
    charts.label(axes.xaxis, format_rate)


def _height(case: CaseResult, rate: str, roof: float) -> float:
    """The share was timed in turn with the peak, so unlike the row's own rate it is free of the machine's drift."""
    return roof * case.figures.get("share_of_peak", 0) or case.figures[rate]


def _plot(roofline: Roofline, points: Sequence[tuple[float, float]], axes: Axes, across: str, up: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=across, ylabel=up)
    for number, (case, point) in enumerate(zip(roofline.cases, points, strict=True), 1):
        colour = COLOURS.get(case.bound if "share_of_peak" in case.figures else None, COLOURS[None])
        axes.plot(*point, marker="o", markersize=12, color=colour, markeredgecolor="white", zorder=3 + 1 / number)
        axes.annotate(
            str(number), point, ha="center", va="center_baseline", color="white", size=7, zorder=3 + 1 / number
        )
    axes.margins(y=0.1)
    charts.label(axes.yaxis, format_rate)
