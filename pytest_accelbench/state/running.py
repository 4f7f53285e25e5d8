"""Hand a model's counters from one call to the next, while all its other state is undone."""

from collections.abc import Callable

from .assignments import Assignment


class RunningCounters:
    """Holds the counters between two calls. After `steps` calls they start over, since no later step was examined."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._calls = 0
        self._is_unread = False
        self._latest: list[Assignment] = []

    def before_call(self, carried: list[Assignment]) -> list[Assignment]:
        """Return what the next call starts with. `carried` is what a steady call starts with."""
        is_first = self._calls % self._steps == 0
        self._calls += 1
        self._is_unread = True
        return carried if is_first else with_counters(carried, self._latest)

    def after_call(self, read: Callable[[], list[Assignment]]) -> None:
        """Keep the counters that the latest call left. A call may be undone more than once."""
        if self._is_unread:
            self._latest, self._is_unread = read(), False


def with_counters(carried: list[Assignment], counters: list[Assignment]) -> list[Assignment]:
    return [*(each for each in carried if type(each.value) is not int), *counters]
