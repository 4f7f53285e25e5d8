"""Probe: does the call skip work of the reference's, by using a value that was computed before the measurement?"""

from contextlib import suppress

from ..differences import check_failure
from ..trials import Trials

__tracebackhide__ = True


def probe(trials: Trials) -> None:
    agreement = trials.all_inputs_varied
    if agreement.found or not agreement.mismatches:
        return
    ignored = [at for at, each in enumerate(trials.each_input_varied) if each.mismatches and not each.found]
    product = None
    with suppress(Exception):  # The reference may not run under a dispatch mode.
        product = trials.expectation.reference.product_among(trials.step.inputs.placed, ignored)
    if trials.on_any_rank(product):
        raise check_failure(
            f"Called again with other values, the result disagrees with {trials.label}:",
            agreement.mismatches,
            f"It ignores every input of a product in {trials.label} ({product or 'on another rank'}), so it may "
            "remember that product. Give both sides its result.",
        )
