"""The table of figures, which drives saving, budgets, gating and every report. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal

from .._util import units
from ..results import Counts, Interval, Measurement


@dataclass(frozen=True)
class Unit:
    show: Callable[[float], str]
    #: Reads a limit as a user writes it.
    parse: Callable[[object], float] = units.parse_number


SECONDS = Unit(units.format_time, units.parse_time)
BYTES = Unit(units.format_bytes, units.parse_bytes)
FLOPS = Unit(units.format_flops, units.parse_flops)
COUNT = Unit(str, units.parse_count)
RATE = Unit(units.format_rate)
RATIO = Unit("{:.2f}x".format)
LARGE = Unit(units.format_large)
SHARE = Unit(lambda share: f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}")


class Gating(Enum):
    """What a change in a figure means when two versions of the code are compared. Time has a test of its own."""

    #: A change is listed in a regression's explanation.
    EXPLAINS = auto()
    #: Any change for the worse is a regression.
    EXACT = auto()
    #: A change for the worse by more than the memory threshold is a regression.
    THRESHOLD = auto()


@dataclass(frozen=True)
class Figure:
    """A number about a call. One that needs no timer also has a meter, in `meters.py`."""

    #: Its attribute of `Measurement` or `Counts`, and its key in saved files.
    name: str
    unit: Unit
    better: Literal["lower", "higher"] = "lower"
    #: The attribute and key of its interval, if it has one.
    interval: str | None = None
    #: Its keyword in `accel_budget`, if a budget applies.
    budget: str | None = None
    gate: Gating | None = None
    #: The heading of its column, if the tables show it, and a shorter one for a crowded terminal.
    title: str | None = None
    short_title: str | None = None
    #: Zero means that it did not happen, and leaves its cell empty.
    hides_zero: bool = False
    #: It is in the JSON and CSV reports, and in JUnit's properties.
    exported: bool = True
    #: What a test needs in order to have this figure. A budget that cannot be checked names it.
    needs: str | None = None

    @cached_property
    def is_count(self) -> bool:
        return self.name in Counts()

    def value_in(self, measurement: Measurement) -> float | None:
        value: float | None = getattr(measurement.counts if self.is_count else measurement, self.name)
        return value

    def with_value(self, measurement: Measurement, value: float | None) -> Measurement:
        change: dict[str, Any] = {self.name: value}
        if self.is_count:
            change = {"counts": replace(measurement.counts, **change)}
        return replace(measurement, **change)

    def interval_in(self, measurement: Measurement) -> Interval | None:
        return getattr(measurement, self.interval) if self.interval else None


TIME = Figure("median", SECONDS, interval="interval", budget="time", title="time")
#: In the order of the reports' columns.
FIGURES = (
    TIME,
    Figure("mean", SECONDS, title="mean"),
    Figure("p99", SECONDS, interval="p99_interval", budget="p99", title="p99", needs="accel(latency=True)"),
    Figure("throughput", LARGE, "higher", title="throughput"),
    Figure("speedup", RATIO, "higher", interval="speedup_interval", title="speedup"),
    Figure("eager_speedup", RATIO, "higher", interval="eager_speedup_interval", title="over eager"),
    Figure("tflops", RATE, "higher", title="TFLOP/s"),
    Figure("gbps", RATE, "higher", title="GB/s"),
    Figure("share_of_peak", SHARE, "higher", interval="share_of_peak_interval", title="of peak"),
    Figure(
        "peak_memory", BYTES, budget="peak_memory", gate=Gating.THRESHOLD, title="peak memory", short_title="memory"
    ),
    Figure("compile_time", SECONDS, budget="compile_time", title="compile", hides_zero=True),
    Figure("threads", COUNT, title="threads"),
    Figure("peak_tflops", RATE, "higher"),
    Figure("peak_gbps", RATE, "higher"),
    Figure("items", LARGE, exported=False),
    Figure("flops", FLOPS, budget="flops", exported=False),
    Figure("bytes", BYTES, exported=False),
    Figure("graphs", COUNT, budget="graphs", gate=Gating.EXACT),
    Figure("graph_breaks", COUNT, budget="graph_breaks", gate=Gating.EXACT),
    Figure("fallbacks", COUNT, budget="fallbacks", gate=Gating.EXACT),
    Figure("bytes_to_device", BYTES, budget="bytes_to_device", gate=Gating.EXACT),
    Figure("bytes_to_host", BYTES, budget="bytes_to_host", gate=Gating.EXACT),
    Figure("collectives", COUNT, budget="collectives", gate=Gating.EXACT),
    Figure("ops", COUNT, budget="ops", gate=Gating.EXPLAINS),
    Figure("clock_mhz", COUNT, "higher"),
)


def saved_form(measurement: Measurement) -> dict[str, Any]:
    """Return the part of a measurement that is saved."""
    saved: dict[str, Any] = {}
    for figure in FIGURES:
        if not figure.is_count:
            saved[figure.name] = figure.value_in(measurement)
        if figure.interval:
            saved[figure.interval] = figure.interval_in(measurement)
    words = {name: getattr(measurement, name) for name in ("unit", "bound", "peak_dtype", "flags")}
    return {**saved, **words, "counts": dict(measurement.counts)}
