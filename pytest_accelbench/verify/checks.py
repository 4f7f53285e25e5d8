"""Check one implementation against one reference: on its first call, and with each probe after the samples."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from .._util.units import first_few
from ..call.step import Step
from .captured import CapturedState
from .differences import check_failure
from .effects import Effects
from .probes import (
    kept_values,
    lazy_state,
    module_state,
    other_values,
    precomputed_values,
    repeated_call,
    unwritten_memory,
    used_memory,
)
from .reference import Expectation
from .trials import Trials

__tracebackhide__ = True

#: Each probe looks for one way to be right only once, or only by luck. It raises `AccelError`, adds a note, or does
#: nothing. No probe needs another to have run. Those that name a more exact cause come first.
PROBES: tuple[Callable[[Trials], None], ...] = (
    kept_values.probe,
    other_values.probe,
    precomputed_values.probe,
    repeated_call.probe,
    used_memory.probe,
    module_state.probe,
    lazy_state.probe,
    unwritten_memory.probe,
)

_RANDOM_ADVICE = (
    "Under another seed {} disagrees with itself. Both sides start from one seed, so they have to draw the same "
    "random numbers in the same order. Otherwise, pass the numbers as an argument."
)


@dataclass
class Check:
    """Make it before the implementation's first call. Give that call's effects to `first`, and call `again` last."""

    expectation: Expectation
    step: Step
    #: Maps a tensor of the user's to the one that the call uses.
    placed: Callable[[torch.Tensor], torch.Tensor]
    #: A cache of the reference's later runs, shared by implementations that have the same arguments.
    known: dict[object, Expectation] = field(default_factory=dict)
    #: The test wrote the reference, which may therefore return a stored result and ignore its inputs.
    may_be_stored: bool = True
    #: The implementation is its own reference, as the first one of a comparison is.
    is_own: bool = False
    #: The reference is the same function, run eagerly, so the two accept the same values and must agree on all.
    is_same_function: bool = False
    #: What was not checked, and what the call was found to rely on.
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._trials = Trials(
            expectation=self.expectation,
            step=self.step,
            placed=self.placed,
            # A call that is its own reference has run already, and may have kept something then.
            captured=self.expectation.captured if self.is_own else CapturedState(self.step.fn),
            reference_runs=self.known,
            reference_may_be_stored=self.may_be_stored,
            is_own=self.is_own,
            is_same_function=self.is_same_function,
            notes=self.notes,
        )

    @property
    def is_incomplete(self) -> bool:
        """Tell whether a probe that applies to the call could not be made."""
        return self._trials.is_incomplete

    def first(self, effects: Effects) -> None:
        """Compare the first call with the reference."""
        label = self.expectation.label
        mismatches, not_compared = self.expectation.compare(effects, self.placed, is_own=self.is_own)
        if mismatches:
            advice = _RANDOM_ADVICE.format(label) if self.expectation.is_random else ""
            raise check_failure(f"The result disagrees with {label}:", mismatches, advice)
        if not_compared and not self.is_own:
            self.notes.append(f"not compared with {label}: {first_few(not_compared, 4)}")
        self._trials.record_first_call(effects)

    def again(self, *, compiled: bool) -> None:
        """Run the probes. `compiled` says whether the call runs compiled code."""
        self._trials.compiled = compiled
        for probe in PROBES:
            probe(self._trials)
