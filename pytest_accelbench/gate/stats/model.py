"""How far to trust what pairs of processes found. It is pure: slices in, an estimate and its error out.

Luck comes at three levels: each slice has its own, a pair has that of where its memory landed, and the forks of one
template share that of its code. More of a lower level never averages out a higher one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from ..._util.stats import student_quantile

#: For each allocation, the seconds that one call took in each slice.
Slices = list[list[float]]

# What a case's slices say of its pairs' scatter counts as this many more pairs, given this many slices for each.
_SLICES_WEIGHT, _SLICES_FOR_EACH = 3, 3
# What is expected to stay with a template: this variance, and this part of a pair's. It counts as this many templates.
_TEMPLATE_VARIANCE, _TEMPLATE_SHARE, _TEMPLATE_WEIGHT = 0.008**2, 0.03, 4
# The luck that the caller expects of a pair counts as this many more.
_LUCK_WEIGHT = 2
_LEAST_VARIANCE, _MOST_FREEDOM = 1e-12, 60


@dataclass(frozen=True)
class Replicate:
    """What one pair of processes found: the log of head's time over base's."""

    centre: float
    #: The number of the templates that it came from. A pair that is not forked has one of its own.
    template: int
    #: The variance of `centre` that the pair's own slices account for, and how many of them that rests on.
    variance: float = 0.0
    freedom: int = 0


def paired(base: Slices, head: Slices, template: int) -> Replicate:
    """Combine slices that were taken side by side, in which the machine's drift cancels out."""
    turns = [turn for both in zip(base, head, strict=True) for turn in zip(*both, strict=True)]
    return _of([math.log(now / was) for was, now in turns], template)


def unpaired(base: Slices, head: Slices, template: int) -> Replicate:
    """Combine the slices of two processes that ran one after the other. They say nothing of the drift between."""
    was, now = (_of([math.log(each) for allocation in side for each in allocation], template) for side in (base, head))
    return Replicate(now.centre - was.centre, template, now.variance + was.variance)


def _of(values: Sequence[float], template: int) -> Replicate:
    trim = len(values) // 4
    kept = len(values) - 2 * trim
    variance = _scatter(_winsorised(values, trim)) / (kept * (kept - 1)) if kept > 1 else 0.0
    return Replicate(median(values), template, variance, len(values) - 1)


def _winsorised(values: Sequence[float], trim: int) -> list[float]:
    ordered = sorted(values)
    return [min(max(each, ordered[trim]), ordered[-1 - trim]) for each in values]


def _scatter(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((each - mean) ** 2 for each in values)


@dataclass(frozen=True)
class Noise:
    """How many times the expected variance a suite's cases typically show, between pairs and between templates."""

    pairs: float = 1.0
    templates: float = 1.0

    @classmethod
    def among(cls, cases: Iterable[Sequence[Replicate]]) -> "Noise":
        found = [Estimate(each, cls()) for each in cases if each]
        # The ones keep a few cases from deciding it. A calm suite is no reason to expect less.
        pairs = median([1.0, 1.0, *(each.pair_excess for each in found if each.pair_excess is not None)])
        templates = median([1.0, 1.0, *(each.template_excess for each in found if each.template_excess is not None)])
        return cls(max(1.0, pairs), max(1.0, templates))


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
            groups[each.template].append(value)
        between, concentration = len(groups) - 1, sum((len(each) / count) ** 2 for each in groups.values())
        usual = noise.templates * (_TEMPLATE_VARIANCE + _TEMPLATE_SHARE * self.pair_variance) * concentration
        apart = sum(len(each) / count * (fmean(each) - fmean(values)) ** 2 for each in groups.values())
        of_templates, template_freedom, self.template_excess = usual, float(_TEMPLATE_WEIGHT), None
        if between:
            scale = concentration / (1 - concentration)
            seen, by_chance = apart * scale, between * of_pairs * scale
            self.template_excess = seen / (by_chance + usual)
            # Templates of a few noisy pairs differ anyway, which says little about the templates.
            worth = between * max(usual / (usual + by_chance), 1 - by_chance / max(seen, by_chance, _LEAST_VARIANCE))
            of_templates = max(_LEAST_VARIANCE, _mixed(seen - by_chance, worth, usual, _TEMPLATE_WEIGHT))
            template_freedom = between + _TEMPLATE_WEIGHT * min(1.0, usual / of_templates)
        self.template_variance = of_templates / concentration

        self._variance = of_pairs + of_templates
        doubt = of_pairs**2 / max(1, pair_freedom) + of_templates**2 / template_freedom
        self._freedom = max(1, round(self._variance**2 / doubt))  # Satterthwaite's.

    def margin(self, risk: float) -> float:
        """Return the error that is exceeded, on one side, with that chance."""
        return student_quantile(min(self._freedom, _MOST_FREEDOM), risk) * math.sqrt(self._variance)


def _mixed(seen: float, freedom: float, expected: float, weight: int) -> float:
    return (freedom * seen + weight * expected) / (freedom + weight) if freedom else expected
