"""`accel_budget`: limits on a measurement's figures."""

from collections.abc import Iterator, Mapping

from ..measure.figures import FIGURES
from ..results import Measurement

#: The figures that a budget can limit, by keyword.
BUDGETS = {figure.budget: figure for figure in FIGURES if figure.budget}


def breaches(limits: Mapping[str, float], measurement: Measurement) -> Iterator[str]:
    """Describe each limit that a measurement breaks, or that cannot be checked."""
    for name, limit in limits.items():
        figure = BUDGETS[name]
        show, value, interval = figure.unit.show, figure.value_in(measurement), figure.interval_in(measurement)
        if value is None:
            way_out = f"; it needs {figure.needs}" if figure.needs else ""
            yield f"{name} is not known here, so the limit of {show(limit)} cannot be checked{way_out}"
            continue
        # Noise must not fail a test, so a figure is past its limit only if its whole interval is.
        low, high = interval or (value, value)
        broken, side = (low > limit, "over") if figure.better == "lower" else (high < limit, "under")
        if broken:
            actual, allowed = f"{show(low)} to {show(high)}" if interval else show(value), show(limit)
            if actual == allowed:
                actual, allowed = f"{value:,}", f"{limit:,}"
            yield f"{name} is {actual}, {side} the limit of {allowed}"
