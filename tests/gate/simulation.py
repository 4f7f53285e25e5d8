"""The gate's passes over a suite, with each pair's slices drawn from a given source."""

import math
from dataclasses import dataclass, field

from pytest_accelbench.gate.stats.model import Noise, Replicate, paired
from pytest_accelbench.gate.stats.sequential import Decision, Peers, decide_both

MOST_FORKS = 6


@dataclass
class Case:
    #: Given a template's number, this yields each of its pairs: the ratio of the means, and those of the slices.
    source: object
    medians: list = field(default_factory=list)
    means: list = field(default_factory=list)
    decision: Decision | None = None


def judge(sources, threshold, templates):
    """Return each case's decision, once all are final or the templates are used up."""
    cases, peers = [Case(each) for each in sources], Peers(len(sources))
    for template in range(templates):
        due = [(case, case.source(template)) for case in cases if not (case.decision and case.decision.is_final)]
        for _ in range(MOST_FORKS):
            for case, pairs in due:
                mean, ratios = next(pairs)
                case.medians.append(paired([[1.0] * len(ratios)], [ratios], template))
                case.means.append(Replicate(math.log(mean), template))
                case.decision = decide_both(case.medians, case.means, threshold, peers)
            if not (
                due := [each for each in due if not (each[0].decision.is_final or each[0].decision.needs_template)]
            ):
                break
            peers = Peers(len(cases), Noise.among([case.medians for case in cases]))
    return [case.decision for case in cases]
