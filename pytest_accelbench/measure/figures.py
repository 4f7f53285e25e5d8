"""The table of figures. Saving, budgets, the gate and every report read it. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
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


class Gating(Enum):
    """What the gate does with a figure that each side measures once. Time is sampled in pairs instead."""

    #: A change is listed in a regression's explanation.
    EXPLAINS = auto()
    #: Any change for the worse is a regression.
    EXACT = auto()
    #: A change for the worse by more than the memory threshold is a regression.
    THRESHOLD = auto()


@dataclass(frozen=True)
class Figure:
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

    @property
    def is_count(self) -> bool:
        return self.name in Counts()

    def value_in(self, measurement: Measurement) -> float | None:
        value: float | None = getattr(measurement.counts if self.is_count else measurement, self.name)
        return value

    def interval_in(self, measurement: Measurement) -> Interval | None:
        return getattr(measurement, self.interval) if self.interval else None


TIME = Figure("median", SECONDS, interval="interval", budget="time", title="time")
#: In the order of the reports' columns.
FIGURES = (
    TIME,
    Figure("speedup", RATIO, "higher", interval="speedup_interval", title="speedup"),
    Figure("tflops", RATE, "higher", title="TFLOP/s"),
    Figure("gbps", RATE, "higher", title="GB/s"),
    Figure(
        "peak_memory", BYTES, budget="peak_memory", gate=Gating.THRESHOLD, title="peak memory", short_title="memory"
    ),
    Figure("compile_time", SECONDS, budget="compile_time", title="compile", hides_zero=True),
    Figure("flops", FLOPS, budget="flops", exported=False),
    Figure("bytes", BYTES, exported=False),
    Figure("graphs", COUNT, budget="graphs", gate=Gating.EXACT),
    Figure("graph_breaks", COUNT, budget="graph_breaks", gate=Gating.EXACT),
    Figure("fallbacks", COUNT, budget="fallbacks", gate=Gating.EXACT),
    Figure("bytes_to_device", BYTES, budget="bytes_to_device", gate=Gating.EXACT),
    Figure("bytes_to_host", BYTES, budget="bytes_to_host", gate=Gating.EXACT),
    Figure("collectives", COUNT, budget="collectives", gate=Gating.EXACT),
    Figure("ops", COUNT, budget="ops", gate=Gating.EXPLAINS),
)


def saved_form(measurement: Measurement) -> dict[str, Any]:
    """Return the part of a measurement that is saved."""
    saved: dict[str, Any] = {}
    for figure in FIGURES:
        if not figure.is_count:
            saved[figure.name] = figure.value_in(measurement)
        if figure.interval:
            saved[figure.interval] = figure.interval_in(measurement)
    return {**saved, "flags": measurement.flags, "counts": dict(measurement.counts)}
