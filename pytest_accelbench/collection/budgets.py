"""`accel_budget`: limits on a measurement's figures."""

from collections.abc import Iterator, Mapping

from ..measure.figures import FIGURES
from ..results import Measurement

#: The figures that a budget can limit, by keyword. Each is better when lower.
BUDGETS = {figure.budget: figure for figure in FIGURES if figure.budget}
#: How far a time may be over its limit while its interval still reaches that limit.
SLACK = 0.05


def breaches(limits: Mapping[str, float], measurement: Measurement) -> Iterator[str]:
    """Describe each limit that a measurement breaks, or that cannot be checked."""
    for name, limit in limits.items():
        figure = BUDGETS[name]
        show, value, interval = figure.unit.show, figure.value_in(measurement), figure.interval_in(measurement)
        if value is None:
            way_out = f"; it needs {figure.needs}" if figure.needs else ""
            yield f"{name} is not known here, so the limit of {show(limit)} cannot be checked{way_out}"
            continue
        low, high = interval or (value, value)
        if low <= limit < value / (1 + SLACK):  # It has had its extra samples, and a wide interval is no excuse.
            yield f"{name} is {show(value)}, over the limit of {show(limit)}, though noisy: {show(low)} to {show(high)}"
        elif low > limit:
            actual, allowed = f"{show(low)} to {show(high)}" if interval else show(value), show(limit)
            if actual == allowed:
                actual, allowed = f"{value:,}", f"{limit:,}"
            yield f"{name} is {actual}, over the limit of {allowed}"
