"""Probe: does the call skip work of the reference's, by using a value that was computed before the measurement?

It matters only if the call disagrees with the reference on some other values. That has innocent causes too: weights
may be packed, quantized or folded beforehand, and a kernel may rely on a property of its input. To tell these apart,
trace the reference's operators, and look for one whose result the call must have from elsewhere.
"""

import math
from dataclasses import dataclass, field, replace

import torch

from ...state.tensors import address_of, is_read_only
from ..differences import check_failure
from ..effects import tensors_of
from ..lineage import Operation
from ..trials import Agreement, Trials
from ..variations import (
    SAFE_INTEGER_VARIATIONS,
    all_targets,
    is_floating,
    overwritten,
    scaled_and_rolled,
    strongest_for,
)

__tracebackhide__ = True

_REMEDY = "Compute it in the call, or give both sides its result."


@dataclass
class _Suspects:
    """The inputs that made the call disagree when they alone changed, by position. Each set holds the next."""

    #: It disagreed on some change.
    sometimes: set[int] = field(default_factory=set)
    #: It disagreed on every change.
    always: set[int] = field(default_factory=set)
    #: It gave its first answer on every change.
    ignored: set[int] = field(default_factory=set)


def probe(trials: Trials) -> None:
    tried = [trials.all_inputs_varied]
    try:
        if tried[0].floating and _may_precompute_from_integers(trials):
            tried.append(integers := trials.find_agreement(SAFE_INTEGER_VARIATIONS))
            if integers.mismatches:
                trials.note(f"it relies on something in the given integers: with others, {integers.mismatches[0].text}")
        failed = [each for each in tried if each.mismatches]
        cause = _cause(trials, _suspects(trials, failed)) if failed else None
    except Exception as error:  # The reference may not run under a dispatch mode.
        trials.note_skipped("for precomputed values", error)
        cause = None
    if trials.on_any_rank(cause):
        heading = f"Called again with other values, the result disagrees with {trials.label}:"
        advice = f"{cause or 'Another rank uses a precomputed value.'} {_REMEDY}"
        raise check_failure(heading, [mismatch for each in tried for mismatch in each.mismatches], advice)


def _may_precompute_from_integers(trials: Trials) -> bool:
    """Tell whether there is a reason to change integers, which may be indices that a kernel does not check."""
    inputs, reference = trials.step.inputs, trials.expectation.reference
    integers = _integer_positions(trials)
    if not trials.on_any_rank(integers and reference.fn is not trials.step.fn and trials.captured.tensors()):
        return False
    return trials.on_any_rank(any(each.sources <= integers for each in reference.operations(inputs.placed)))


def _integer_positions(trials: Trials) -> set[int]:
    return {at for at, each in enumerate(all_targets(trials.step.inputs)) if not is_floating(each)}


def _suspects(trials: Trials, failed: list[Agreement]) -> _Suspects:
    found = _Suspects()
    for floating in (each.floating for each in failed):
        start = 0 if floating else min(_integer_positions(trials), default=0)
        for at, alone in enumerate(trials.each_input_varied(floating=floating), start):
            # `alone` stops at the first variation that agrees, which may have preserved the precomputed value.
            if alone.mismatches or trials.find_agreement([strongest_for(at - start, floating=floating)]).mismatches:
                found.sometimes.add(at)
            # Integers often have structure, such as offsets, that every change breaks.
            if alone.mismatches and not alone.found and (floating or alone.is_ignored):
                found.always.add(at)
            if alone.is_ignored:
                found.ignored.add(at)
    return found


def _cause(trials: Trials, suspects: _Suspects) -> str | None:
    """Say which of the reference's work the call skips, if any."""
    inputs, held = all_targets(trials.step.inputs), trials.captured.tensors()
    sizes = {1, *(each.numel() for each in held)}
    operations = trials.expectation.reference.operations(trials.step.inputs.placed, sizes)

    products = [each for each in operations if any(each.factors)]
    # A factor that the call does not follow is weights, and work on weights alone is their preparation. The integer
    # codes of quantized weights may not have been varied, so any integer input can be part of such a factor.
    possible = suspects.always | _integer_positions(trials)
    factors = [factor for each in products for factor in each.factors if factor <= possible]
    weights = suspects.always & set().union(*factors)
    others = [each for each in operations if each.sources & (suspects.sometimes - weights)]

    def described(operation: Operation) -> str:
        names = " and ".join(dict.fromkeys(_name_of(trials, inputs[at]) for at in sorted(operation.sources)))
        return f"a value that {trials.label} computes from {names} ({operation.name})."

    product = next((each for each in products if frozenset().union(*each.factors) <= suspects.always), None)
    if trials.on_any_rank(product):
        return f"It ignores every input of a product in {trials.label} ({product.name})." if product else None
    skipped = next((each for each in others if each.sources <= suspects.ignored and not each.sources & weights), None)
    # A call that holds nothing relies on a property of its input instead, such as a mask's being causal.
    if not (held or trials.captured.numbers()):
        skipped = None
    if trials.on_any_rank(skipped):
        return f"It ignores every input of {described(skipped)}" if skipped else None
    found = _held_result(trials, others, held)
    return f"It holds {described(found)}" if found else None


def _held_result(trials: Trials, operations: list[Operation], held: list[torch.Tensor]) -> Operation | None:
    """Find an operation whose result the call has in its closure, its globals or its module, and uses."""
    tolerance = replace(trials.expectation.reference.tolerance, rtol=None, atol=None)
    inputs = set(map(address_of, all_targets(trials.step.inputs))) - {None}
    dense = (each for each in held if address_of(each) or each.device.type == "xla")
    writable = [each.detach() for each in dense if address_of(each) not in inputs and not is_read_only(each)]
    results = [(each, result.cpu().flatten()) for each in operations for result in each.results]
    matches: list[tuple[torch.Tensor, Operation]] = []
    for tensor in writable:
        values = tensor.cpu().flatten()
        equal = (operation for operation, result in results if not tolerance.violation(values, result, None))
        if first := next(equal, None):
            matches.append((tensor, first))
    for at in range(trials.most_on_any_rank(len(matches))):
        match = matches[at : at + 1]  # Empty on a rank that has fewer, which still has to make the calls.
        if trials.on_any_rank(_depends_on(trials, [tensor for tensor, _ in match])):
            return match[0][1] if match else None
    numbers = [each for each in trials.captured.numbers() if not each.is_integer()]  # 0 and 1 match by chance.
    scalars = ((each, float(result)) for each, result in results if len(result) == 1 and result.is_floating_point())
    return next((each for each, value in scalars if any(math.isclose(value, n, rel_tol=1e-6) for n in numbers)), None)


def _depends_on(trials: Trials, tensors: list[torch.Tensor]) -> bool:
    """Tell whether the result depends on what `tensors` hold. It does not for a workspace, which is written first."""
    usual, repeated = trials.call(eager=True), trials.call(eager=True)
    with overwritten(tensors, [scaled_and_rolled(each.clone()) for each in tensors], trials.step.mode.backend):
        return bool(trials.between_calls(usual, repeated, trials.call(eager=True)))


def _name_of(trials: Trials, view: torch.Tensor) -> str:
    for path, tensor in tensors_of(trials.step).items():
        if address_of(tensor) and address_of(view) and tensor.data_ptr() == view.data_ptr():
            return trials.expectation.effects.display_name(path)
    return "an input"
