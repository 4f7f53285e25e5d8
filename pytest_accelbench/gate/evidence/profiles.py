"""The evidence on where a suspect's extra time goes."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from ..._util.units import format_time
from ..protocol import Profiled

# A suspect is profiled in this many pairs, or for this many seconds of its calls.
_MOST_PROFILES, _MOST_SECONDS = 3, 0.1


class ProfileEvidence:
    def __init__(self) -> None:
        self._count = 0
        #: For each operator, its share of the base's profile and of the head's, in each pair.
        self._shares: dict[str, list[tuple[float, float]]] = defaultdict(list)
        #: The file and first line of each of the head's functions that the call ran.
        self.functions: set[tuple[str, int]] = set()

    def wants_another(self, seconds_a_call: float) -> bool:
        return self._count < _MOST_PROFILES and self._count * seconds_a_call <= _MOST_SECONDS

    def add(self, base: Profiled, head: Profiled) -> None:
        self._count += 1
        before = _shares(base.operators)
        for name, share in _shares(head.operators).items():
            self._shares[name].append((before.get(name, 0.0), share))
        self.functions |= head.functions

    def slower_operators(self, before: float, after: float) -> list[str]:
        """Name those that account for most of the change between two times, each as `name +seconds`."""
        # The profiles are not paired, so they give only the shares, and the paired times give the seconds.
        extras = {name: median(now * after - was * before for was, now in each) for name, each in self._shares.items()}
        largest = sorted(extras, key=extras.__getitem__, reverse=True)[:4]
        return [
            f"{name} +{format_time(extras[name])}" for name in largest if extras[name] > max(0, extras[largest[0]] / 10)
        ]


def _shares(times: Mapping[str, float]) -> dict[str, float]:
    total = sum(times.values()) or 1
    return {name: seconds / total for name, seconds in times.items()}
