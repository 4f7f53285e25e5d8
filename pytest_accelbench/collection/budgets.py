"""`accel_budget`: upper limits on a measurement's figures."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._util.units import format_bytes, format_flops, format_time, parse_bytes, parse_count, parse_flops, parse_time
from ..results import Counts

#: For each figure: how a limit is read, and how a value is shown.
FIGURES: Mapping[str, tuple[Callable[[object], float], Callable[[float], str]]] = {
    "time": (parse_time, format_time),
    "compile_time": (parse_time, format_time),
    "peak_memory": (parse_bytes, format_bytes),
    "flops": (parse_flops, format_flops),
    **{name: (parse_bytes, format_bytes) if "bytes" in name else (parse_count, str) for name in Counts()},
}


def breaches(limits: Mapping[str, float], figures: Mapping[str, Any]) -> Iterator[str]:
    """Describe each limit that a saved measurement exceeds, or that cannot be checked."""
    # Noise must not fail a test, so a time is over its limit only if its whole interval is.
    values = {**figures, **figures["counts"], "time": figures["interval"][0]}
    for name, limit in limits.items():
        show, value = FIGURES[name][1], values[name]
        if value is None:
            yield f"{name} is not known here, so the limit of {show(limit)} cannot be checked"
        elif value > limit:
            actual = f"{show(value)} to {show(figures['interval'][1])}" if name == "time" else show(value)
            allowed = show(limit)
            if actual == allowed:
                actual, allowed = f"{value:,}", f"{limit:,}"
            yield f"{name} is {actual}, over the limit of {allowed}"
