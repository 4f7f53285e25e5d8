"""The decision rule. It is pure: evidence in, verdict out.

The unit of evidence is a pair of fresh processes. Samples within one share the luck of where its code and memory
landed, so more of them would only make a wrong answer look sure.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from .._util.units import format_bytes

#: The chance that a suite of identical code turns red, over all its cases and all looks at them.
FALSE_RED = 0.01
#: The chance that the first look calls a case unchanged when it is exactly at its threshold. It falls with the root
#: of the look's number. Looks share most of their pairs, so sixty of them come to under 5%.
FIRST_FALSE_GREEN = 0.013
LEAST_PAIRS = 3
_GATED_COUNTS = ("graphs", "graph_breaks", "fallbacks", "bytes_to_device", "bytes_to_host", "collectives")


@dataclass(frozen=True)
class Replicate:
    """What one pair of processes found: the log of head's time over base's."""

    centre: float
    #: The variance of `centre` that the pair's own allocations account for.
    variance: float

    @classmethod
    def of(cls, allocations: Sequence[float]) -> "Replicate":
        centre, error, _ = _trimmed(allocations, len(allocations) // 4)
        return cls(centre, error**2)


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str = ""
    #: Head's time over base's, minus one.
    change: float | None = None
    interval: tuple[float, float] | None = None
    pairs: int = 0


def _trimmed(values: Sequence[float], trim: int) -> tuple[float, float, int]:
    """Return a trimmed mean, its standard error and its degrees of freedom (Tukey and McLaughlin)."""
    kept = sorted(values)[trim : len(values) - trim]
    if len(kept) < 2:
        return kept[0], 0.0, 0
    winsorised = [kept[0]] * trim + kept + [kept[-1]] * trim
    error = math.sqrt(variance(winsorised) * (len(values) - 1) / (len(kept) * (len(kept) - 1)))
    return fmean(kept), error, len(kept) - 1


def _interval(replicates: Sequence[Replicate], risk: float) -> tuple[float, float]:
    """Bound the true log ratio, with at most `risk` of being wrong on each side."""
    from scipy.special import stdtrit

    centres = [each.centre for each in replicates]
    variances = [each.variance for each in replicates]
    # The plain mean is sharpest on few pairs, and the trimmed one survives a wild pair. They share the risk.
    trims = {0, len(centres) // 5}
    bounds = []
    for trim in trims:
        centre, error, freedom = _trimmed(centres, trim)
        # A few pairs can agree by chance more closely than their own allocations did.
        least_error = math.sqrt(_trimmed(variances, trim)[0] / len(centres))
        margin = -float(stdtrit(freedom, risk / len(trims))) * max(error, least_error)
        bounds.append((centre - margin, centre + margin))
    return max(low for low, _ in bounds), min(high for _, high in bounds)


def decide(replicates: Sequence[Replicate], threshold: float, cases: int) -> Verdict:
    """Judge one of a suite's `cases` by its pairs so far. `inconclusive` asks for another pair."""
    pairs = len(replicates)
    estimate = _trimmed([each.centre for each in replicates], pairs // 5)[0]
    if pairs < LEAST_PAIRS:
        return Verdict("inconclusive", change=math.expm1(estimate), pairs=pairs)

    def verdict(name: str, low: float, high: float) -> Verdict:
        interval = math.expm1(min(low, estimate)), math.expm1(min(max(high, estimate), 20))
        return Verdict(name, change=math.expm1(estimate), interval=interval, pairs=pairs)

    look = pairs - LEAST_PAIRS + 1
    share = 1 / (look * (look + 1))  # Over any number of looks, these add up to less than 1.
    limit = math.log1p(threshold)
    low, high = _interval(replicates, FALSE_RED / cases * share)
    # The latest two pairs were started after the case had become a suspect.
    confirmed = all(each.centre > limit / 2 for each in replicates[-2:])
    if low > 0 and estimate >= limit and confirmed:
        return verdict("regressed", low, high)
    low, high = _interval(replicates, FIRST_FALSE_GREEN / math.sqrt(look))
    if high < 0 and estimate <= -limit:
        return verdict("improved", low, high)
    return verdict("unchanged" if max(high, estimate) < limit else "inconclusive", low, high)


def difference(base: Mapping[str, Any], head: Mapping[str, Any]) -> str | None:
    """Say why two sides did not measure the same thing, if they did not."""
    if base["inputs"] != head["inputs"]:
        return f"the inputs differ: ({base['inputs']}) at the base, ({head['inputs']}) now"
    names = {**base["settings"], **head["settings"]}
    changes = [
        f"{name} was {base['settings'].get(name)} and is {head['settings'].get(name)}"
        for name in names
        if base["settings"].get(name) != head["settings"].get(name)
    ]
    return f"the settings differ: {', '.join(changes)}" if changes else None


def moved_counts(base: Mapping[str, Any], head: Mapping[str, Any], threshold: float) -> tuple[list[str], list[str]]:
    """Return the counts that are a regression in themselves, and the others that moved."""
    worse: list[str] = []
    moved: list[str] = []
    was, now = ({**side["counts"], "peak_memory": side["peak_memory"]} for side in (base, head))
    for name, before in was.items():
        after = now.get(name)
        if before is None or after is None or before == after:
            continue
        show: Any = format_bytes if name == "peak_memory" or "bytes" in name else str
        bad = after > before * (1 + threshold) if name == "peak_memory" else name in _GATED_COUNTS and after > before
        (worse if bad else moved).append(f"{name} {show(before)} -> {show(after)}")
    return worse, moved
