"""How far to trust what pairs of processes found. It is pure: slices in, an estimate and its error out.

Luck comes at three levels: each slice has its own, a pair has that of where its memory landed, and the forks of one
server share that of its code. More of a lower level never averages out a higher one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from ..._util.stats import student_quantile

# What a case's slices say of its pairs' scatter counts as this many more pairs, given this many slices for each.
_SLICES_WEIGHT, _SLICES_FOR_EACH = 3, 3
# What is expected to stay with a server: this variance, and this part of a pair's. It counts as this many servers.
_SERVER_VARIANCE, _SERVER_SHARE, _SERVER_WEIGHT = 0.008**2, 0.03, 4
# The luck that the caller expects of a pair counts as this many more.
_LUCK_WEIGHT = 2
_LEAST_VARIANCE, _MOST_FREEDOM = 1e-12, 60


@dataclass(frozen=True)
class Replicate:
    """What one pair of processes found: the log of head's time over base's."""

    centre: float
    #: The number of the servers that it came from. A pair that is not forked has one of its own.
    server: int
    #: The variance of `centre` that the pair's own slices account for, and how many of them that rests on.
    variance: float = 0.0
    freedom: int = 0


def paired(base: Sequence[float], head: Sequence[float], server: int) -> Replicate:
    """Combine slices that were taken side by side, in which the machine's drift cancels out."""
    ratios = [math.log(now / was) for was, now in zip(base, head, strict=True)]
    return Replicate(median(ratios), server, variance_of_median(ratios), len(ratios) - 1)


def unpaired(base: Sequence[float], head: Sequence[float], server: int) -> Replicate:
    """Combine the slices of two processes that ran one after the other. They say nothing of the drift between."""
    was, now = ([math.log(each) for each in side] for side in (base, head))
    return Replicate(median(now) - median(was), server, variance_of_median(now) + variance_of_median(was))


def variance_of_median(values: Sequence[float]) -> float:
    """Estimate it by that of the mean of the middle half."""
    trim = len(values) // 4
    kept = len(values) - 2 * trim
    return _scatter(_winsorised(values, trim)) / (kept * (kept - 1)) if kept > 1 else 0.0


def _winsorised(values: Sequence[float], trim: int) -> list[float]:
    ordered = sorted(values)
    low, high = ordered[trim], ordered[-1 - trim]
    return [low if each < low else high if each > high else each for each in values]


def _scatter(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum([(each - mean) ** 2 for each in values])


@dataclass(frozen=True)
class Noise:
    """How many times the expected variance a suite's cases typically show, between pairs and between servers."""

    pairs: float = 1.0
    servers: float = 1.0

    @classmethod
    def among(cls, cases: Iterable[Sequence[Replicate]]) -> "Noise":
        found = [Estimate(each, cls()) for each in cases if each]
        # The ones keep a few cases from deciding it. A calm suite is no reason to expect less.
        pairs = median([1.0, 1.0, *(each.pair_excess for each in found if each.pair_excess is not None)])
        servers = median([1.0, 1.0, *(each.server_excess for each in found if each.server_excess is not None)])
        return cls(max(1.0, pairs), max(1.0, servers))


class Estimate:
    """The mean of a case's pairs, less the `trim` highest and lowest, and its error."""

    def __init__(self, replicates: Sequence[Replicate], noise: Noise, trim: int = 0, *, luck: float = 0.0) -> None:
        """Some cases' pairs differ however calm their slices are. `luck` is by how much to expect that they may."""
        count, kept = len(replicates), len(replicates) - 2 * trim
        centres = [each.centre for each in replicates]
        self.centre = fmean(sorted(centres)[trim : count - trim])
        # Scaled so that their scatter gives the error of a trimmed mean, as Tukey and McLaughlin have it.
        values = [each * count / kept for each in _winsorised(centres, trim)]

        # A few pairs can agree by chance, so their scatter is drawn up towards that of their slices, but never down.
        expected = noise.pairs * fmean(_winsorised([each.variance for each in replicates], trim))
        weight = min(_SLICES_WEIGHT, sum(each.freedom for each in replicates) // _SLICES_FOR_EACH)
        seen = _scatter(values) * kept / (count * (kept - 1)) if kept > 1 else 0.0
        self.pair_excess = seen / expected if kept > 2 and expected else None
        drawn = _mixed(seen, kept - 1, expected, weight), _mixed(seen, kept - 1, luck**2, _LUCK_WEIGHT)
        self.pair_variance = max(seen, expected, *drawn)
        of_pairs, pair_freedom = self.pair_variance / count, kept - 1 + _LUCK_WEIGHT

        groups = defaultdict(list)
        for each, value in zip(replicates, values, strict=True):
            groups[each.server].append(value)
        between, concentration = len(groups) - 1, sum((len(each) / count) ** 2 for each in groups.values())
        usual = noise.servers * (_SERVER_VARIANCE + _SERVER_SHARE * self.pair_variance) * concentration
        apart = sum(len(each) / count * (fmean(each) - fmean(values)) ** 2 for each in groups.values())
        of_servers, server_freedom, self.server_excess = usual, float(_SERVER_WEIGHT), None
        if between:
            scale = concentration / (1 - concentration)
            seen, by_chance = apart * scale, between * of_pairs * scale
            self.server_excess = seen / (by_chance + usual)
            # Servers of a few noisy pairs differ anyway, which says little about the servers.
            worth = between * max(usual / (usual + by_chance), 1 - by_chance / max(seen, by_chance, _LEAST_VARIANCE))
            of_servers = max(_LEAST_VARIANCE, _mixed(seen - by_chance, worth, usual, _SERVER_WEIGHT))
            server_freedom = between + _SERVER_WEIGHT * min(1.0, usual / of_servers)
        self.server_variance = of_servers / concentration

        self._variance = of_pairs + of_servers
        doubt = of_pairs**2 / max(1, pair_freedom) + of_servers**2 / server_freedom
        self._freedom = max(1, round(self._variance**2 / doubt))  # Satterthwaite's.

    def margin(self, risk: float) -> float:
        """Return the error that is exceeded, on one side, with that chance."""
        return student_quantile(min(self._freedom, _MOST_FREEDOM), risk) * math.sqrt(self._variance)


def _mixed(seen: float, freedom: float, expected: float, weight: int) -> float:
    return (freedom * seen + weight * expected) / (freedom + weight) if freedom else expected


class TimeFit:
    """The plain mean is sharpest on few pairs, and the trimmed one survives a wild pair. They share the risk."""

    def __init__(self, replicates: Sequence[Replicate], noise: Noise, threshold: float) -> None:
        trims = sorted({0, len(replicates) // 5})
        self._estimates = [Estimate(replicates, noise, trim, luck=_LUCK) for trim in trims]
        self._replicates, self._noise, self._trims = replicates, noise, trims
        self.robust = self._estimates[-1]
        self.centre = self.robust.centre

    def interval(self, risk: float, moved: bool = False) -> tuple[float, float]:
        estimates = self._estimates
        if moved:
            estimates = [Estimate(self._replicates, self._noise, trim, luck=_LUCK_IF_MOVED) for trim in self._trims]
        margins = [(each.centre, each.margin(risk / len(estimates))) for each in estimates]
        low, high = max(centre - by for centre, by in margins), min(centre + by for centre, by in margins)
        return min(low, self.centre), max(high, self.centre)

    def is_spent(self, latest: int) -> bool:
        return latest * self.robust.server_variance >= 2 * self.robust.pair_variance


class PlainFit:
    def __init__(self, replicates: Sequence[Replicate]) -> None:
        self._values = [each.centre for each in replicates]
        self.centre = fmean(self._values)

    def interval(self, risk: float, moved: bool = False) -> tuple[float, float]:
        count = len(self._values)
        margin = student_quantile(count - 1, risk) * stdev(self._values) / math.sqrt(count) if count > 1 else math.inf
        return self.centre - margin, self.centre + margin

    def is_spent(self, latest: int) -> bool:
        return False


_LUCK, _LUCK_IF_MOVED = 0.03, 0.05
