"""From the evidence on a case to the record of it that reports show."""

import fnmatch
import math
from collections.abc import Sequence

import msgspec

from .._util.units import first_few
from ..options import Options
from ..report.schema import Judgement
from ..results import Verdict
from .checkout.changes import Changes
from .entry import Entry

_SECOND_CHANCE = "with the working tree's test on the base's code"


def judgement(entry: Entry, changes: Changes) -> Judgement:
    found, times, details = entry.decision, entry.times(), []
    if found.verdict in (Verdict.REGRESSED, Verdict.INCONCLUSIVE) and entry.medians:
        details = entry.causes()
        if functions := changes.functions_among(entry.functions):
            details.append(f"changed code that it ran: {first_few(functions, 6)}")
    return Judgement(
        verdict=found.verdict,
        reason=found.reason,
        figure=found.figure,
        worse=_other_figure(entry),
        change=found.change,
        interval=found.interval,
        pairs=found.pairs,
        threshold=entry.limits.threshold,
        base=changes.base.label,
        base_time=times and times[0],
        head_time=times and times[1],
        changes=tuple(math.expm1(each.centre) for each in entry.replicates),
        details=tuple(details),
        losses=(
            *(entry.moved.losses if found.verdict is Verdict.REGRESSED else ()),
            *entry.readings.losses(found.verdict),
        ),
        time_verdict=entry.time_verdict,
    )


def _other_figure(entry: Entry) -> str:
    """Return the change in the figure that the verdict is about, if that is not the time."""
    verdict = entry.decision.verdict
    if verdict is Verdict.UNCHANGED and entry.medians:
        return ""
    return (entry.moved.headline if verdict is Verdict.REGRESSED else "") or entry.readings.headline(verdict)


def after_second_chance(first: Judgement, second: Judgement) -> Judgement:
    """A change that the second chance is sure of is the verdict. Anything else is a figure beside the first."""
    if second.verdict in (Verdict.REGRESSED, Verdict.IMPROVED):
        return msgspec.structs.replace(
            second, reason=f"{second.reason}, {_SECOND_CHANCE}", second_chance=second.verdict
        )
    if second.reason == first.reason:
        return first
    if not second.verdict.compared:
        return msgspec.structs.replace(first, reason=f"{first.reason}; {_SECOND_CHANCE}, {second.reason}")
    reason = f"{first.reason}; {second.verdict} {_SECOND_CHANCE}"
    return msgspec.structs.replace(
        second, verdict=first.verdict, reason=reason, second_chance=second.verdict, details=()
    )


def under_policy(name: str, found: Judgement, options: Options) -> Judgement:
    """Fill in whether the verdict fails, or has been accepted."""
    also = {*options.gate_fail_on, Verdict.INCONCLUSIVE.value} if options.gate_strict else options.gate_fail_on
    red = found.verdict.fails(also)
    accepted = red and _matches(name, options.gate_accept)
    return msgspec.structs.replace(
        found, accepted=accepted, fails=red and not accepted, details=found.details if red else ()
    )


def _matches(case: str, globs: Sequence[str]) -> bool:
    """Match the whole id, the part after the file, or the bare name. Brackets in a glob are literal."""
    name = case.partition("::")[2]
    function = name.partition("[")[0]
    forms = (case, case.partition("[")[0], name, function, function.split("::")[-1])
    return any(fnmatch.fnmatchcase(form, glob.replace("[", "[[]")) for glob in globs for form in forms)
