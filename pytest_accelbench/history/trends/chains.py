"""Chain the gate's paired changes from commit to commit. No time is compared across jobs, so no runner shows in it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from ...results import Interval
from ..formats import short
from .reading import Link
from .steps import RISK, Values
from .timeline import Timeline

_TIME = "time"


@dataclass(frozen=True)
class Chain:
    """Links in which each one's base is the commit of the one before."""

    #: The place of each link's commit.
    places: Sequence[int]
    links: Sequence[Link]

    @property
    def figure(self) -> str:
        return self.links[0].figure

    @cached_property
    def changes(self) -> Values:
        return np.array([link.change for link in self.links])

    @cached_property
    def variances(self) -> Values:
        """A few pairs can agree by chance, so no link is taken to be surer than the links are as a whole."""
        own = np.array([link.variance for link in self.links])
        small = self.changes[[link.sure is None for link in self.links]]
        scatter = (1.4826 * np.median(np.abs(small - np.median(small)))) ** 2 if len(small) > 4 else 0
        return own.clip(min=max(float(scatter), float(np.median(own)), 1e-12))

    def _quantile(self, risk: float) -> float:
        return float(stdtrit(sum(link.pairs - 1 for link in self.links), 1 - risk))

    def trend(self) -> tuple[Values, Values]:
        """Return the log of each commit's time over the first base's, and its margin at 95%, which grows."""
        return np.cumsum(self.changes), self._quantile(0.025) * np.sqrt(np.cumsum(self.variances))

    def creep(self, threshold: float) -> tuple[int, int, float, Interval] | None:
        """Return the first and last link of the surest span whose small changes add up past the threshold."""
        is_small = np.array([link.sure is None for link in self.links])
        total, variance = (np.cumsum([0, *each * is_small]) for each in (self.changes, self.variances))
        count = len(self.links)
        if count < 2:
            return None
        lengths = sorted({*np.geomspace(2, count, 4 * count.bit_length()).round().astype(int), count})
        starts = np.concatenate([np.arange(count - length + 1) for length in lengths])
        stops = np.concatenate([np.arange(length, count + 1) for length in lengths])
        rises, errors = total[stops] - total[starts], np.sqrt(variance[stops] - variance[starts])
        least = rises - self._quantile(RISK / len(starts)) * errors
        least[rises < math.log1p(threshold)] = 0
        best = int(least.argmax())
        if least[best] <= 0:
            return None
        rise, margin = float(rises[best]), self._quantile(0.025) * float(errors[best])
        return int(starts[best]), int(stops[best]) - 1, _change(rise), (_change(rise - margin), _change(rise + margin))


def _change(log: float) -> float:
    return math.expm1(min(log, 200))


def chains(links: Sequence[Link], timeline: Timeline, places: Mapping[str, int]) -> list[Chain]:
    """`places` has each saved commit's place, by the start of its hash. A gap starts a new chain."""
    found: list[tuple[list[int], list[Link]]] = []
    for place, link in _without_overlap(links, timeline, places):
        last = found and found[-1]
        if not (last and places.get(link.base) == last[0][-1] and link.figure == last[1][-1].figure == _TIME):
            found.append(([], []))
        found[-1][0].append(place)
        found[-1][1].append(link)
    return [Chain(*each) for each in found]


def _without_overlap(
    links: Sequence[Link], timeline: Timeline, places: Mapping[str, int]
) -> Iterator[tuple[int, Link]]:
    """Yield a link for each commit. Runs that were all gated against one release would count a change many times."""
    repeats: dict[int, dict[tuple[str, str], list[Link]]] = defaultdict(lambda: defaultdict(list))
    for link in links:
        repeats[timeline.places[link.run]][link.base, link.figure].append(link)
    reached, used = -1, set()
    for place in sorted(repeats.keys() - {-1}):
        fit = [key for key in repeats[place] if key[0] not in used and reached <= places.get(key[0], reached) < place]
        if fit:
            base, figure = min(fit, key=lambda key: (places.get(key[0], place), key[1] != _TIME))
            yield place, _merged(repeats[place][base, figure])
            reached = place
            used.add(base)


def _merged(repeats: Sequence[Link]) -> Link:
    if len(repeats) == 1:
        return repeats[0]
    sure = [link.sure for link in repeats if link.sure]
    agree = len(sure) == len(repeats) and len({link.change > 0 for link in repeats}) == 1
    return repeats[0]._replace(
        change=fmean(link.change for link in repeats),
        variance=fmean(link.variance for link in repeats) / len(repeats),
        pairs=sum(link.pairs for link in repeats),
        sure=(fmean(low for low, _ in sure), fmean(high for _, high in sure)) if agree else None,
    )


def places_by_hash(timeline: Timeline) -> dict[str, int]:
    return {short(commit.id): place for place, commit in enumerate(timeline.commits) if commit.id}
