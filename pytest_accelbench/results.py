"""What a measurement gives: the record a test sees, and the row that is saved."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

SCHEMA = 1


@dataclass(frozen=True, eq=False)
class Counts(Mapping[str, int | None]):
    """Counts for one call, by attribute or by key. `None` is a count that the device cannot give."""

    graphs: int | None = None
    graph_breaks: int | None = None
    fallbacks: int | None = None
    bytes_to_device: int | None = None
    bytes_to_host: int | None = None
    collectives: int | None = None
    ops: int | None = None

    def __getitem__(self, name: str) -> int | None:
        count: int | None = vars(self)[name]
        return count

    def __iter__(self) -> Iterator[str]:
        return (each.name for each in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


@dataclass(frozen=True, eq=False)
class Measurement:
    """One measured call. Times are in seconds and sizes in bytes; `None` is a figure that is not known."""

    median: float | None = None
    interval: tuple[float, float] | None = None
    samples: tuple[float, ...] = field(default=(), repr=False)
    compile_time: float | None = None
    peak_memory: int | None = None
    flops: int | None = None
    bytes: int | None = None
    counts: Counts = field(default_factory=Counts)
    flags: tuple[str, ...] = ()
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    output: Any = field(default=None, repr=False)
    grads: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def tflops(self) -> float | None:
        """TFLOP/s at the median."""
        return self.flops / self.median / 1e12 if self.flops and self.median else None

    @property
    def gbps(self) -> float | None:
        """GB/s at the median, for the bytes declared."""
        return self.bytes / self.median / 1e9 if self.bytes and self.median else None


def figures(measurement: Measurement) -> dict[str, Any]:
    """Return the part of a measurement that is saved, as strict JSON."""
    names = (
        *("median", "interval", "compile_time", "peak_memory", "flops", "bytes", "tflops", "gbps"),
        *("flags", "speedup", "speedup_interval"),
    )
    values = {name: getattr(measurement, name) for name in names}
    lists = {name: list(value) for name, value in values.items() if isinstance(value, tuple)}
    return {**values, **lists, "counts": dict(measurement.counts)}


class Row(TypedDict):
    """One entry of pytest-benchmark's table, as plain data that can cross a process boundary."""

    name: str
    fullname: str
    group: str | None
    param: str | None
    params: dict[str, Any] | None
    extra_info: dict[str, Any]
    options: dict[str, Any]
    iterations: int
    samples: list[float]
