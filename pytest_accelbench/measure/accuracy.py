"""Check a call's outputs and gradients against a reference, outside any timed span."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from .._compat.torch import force_eager
from .._util.containers import leaves
from ..backends.base import Backend
from ..backends.cpu import CpuBackend
from ..errors import AccelError
from .inputs import Arguments, Inputs
from .placing import Placer
from .precision import Precision
from .step import FirstCall, Mode, Step
from .tolerance import Tolerance
from .weights import counterparts

__tracebackhide__ = True


def host() -> Backend:
    backend = CpuBackend("cpu")
    with backend.opened(None):
        return backend


class Expectation:
    """The reference's results, each run on its own copy of the weights and inputs."""

    def __init__(
        self,
        label: str,
        reference: Callable[..., Any],
        arguments: Arguments,
        mode: Mode,
        on: Backend,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        self.label = label
        self._backend = mode.backend
        precision = mode.precision

        def run(backend: Backend, name: str) -> FirstCall:
            there = dataclasses.replace(mode, backend=backend, precision=Precision(name, backend), optimizer=None)
            placer = Placer(backend.device, there.precision.cast_dtype, always_copy=True)
            with self._backend.meter.unseen(), force_eager():
                fn, placed = placer((reference, arguments))
                step = Step(fn, fn, Inputs(placed, None, backend, differentiate=mode.backward), there)
                with step.gradients_restored():
                    return self._fetched(step.first())

        coarse = 2**-10 if precision.name == "tf32" else 0.0
        if precision.autocasts:
            coarse = torch.finfo(precision.dtype).eps
        self._tolerance = Tolerance(coarse, rtol, atol)
        self._reference = run(on, precision.name)
        self._judge: FirstCall | None = None
        if problem := next(self._problems(run(on, precision.name), self._reference.parameters), None):
            raise AccelError(
                f"{label} disagrees with itself, so it cannot judge anything: on a second run, {problem}. "
                "Remove NaN and randomness such as dropout from it."
            )
        for backend in (on, host()) if on.device_type != "cpu" else (on,):
            with suppress(RuntimeError, TypeError, ValueError, AssertionError, KeyError):  # It may have no float64.
                self._judge = run(backend, "fp64")
                break

    def check(self, first_call: FirstCall, placed: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Fail unless `outcome` agrees. `placed` maps a tensor of the user's to the one that the call used."""
        theirs = {name: placed(tensor) for name, tensor in self._reference.parameters.items()}
        with self._backend.meter.unseen():
            problems = list(self._problems(self._fetched(first_call), theirs))
        if problems:
            more = [f"and {len(problems) - 4} more"] if len(problems) > 4 else []
            raise AccelError("\n  ".join([f"The result disagrees with {self.label}:", *problems[:4], *more]))

    def _fetched(self, first_call: FirstCall) -> FirstCall:
        def fetch(leaf: Any) -> torch.Tensor:
            if not isinstance(leaf, torch.Tensor):  # A Python float was most likely a float32 scalar.
                return torch.tensor(leaf, device="cpu")
            whole = self._backend.sharding.whole(leaf).detach().cpu()
            return whole if whole.layout == torch.strided else whole.to_dense()

        numeric = torch.Tensor | int | float | complex
        output = {path: fetch(leaf) for path, leaf in leaves(first_call.output, "output") if isinstance(leaf, numeric)}
        grads = {name: fetch(grad) for name, grad in first_call.grads.items()}
        return dataclasses.replace(first_call, output=output, grads=grads)

    def _problems(self, actual: FirstCall, their_parameters: dict[str, torch.Tensor]) -> Iterator[str]:
        reference, judge = self._reference, self._judge
        if not any(tensor.numel() for tensor in reference.output.values()):
            raise AccelError(f"There is nothing to compare: {self.label} returns no tensor or number.")
        if len(actual.output) != len(reference.output):
            yield f"there are {len(actual.output)} outputs, expected {len(reference.output)}"
            return
        names = actual.output if actual.output.keys() == reference.output.keys() else reference.output
        for ours, theirs in zip(actual.output, names, strict=True):
            truth = judge.output.get(theirs) if judge else None
            if breach := self._tolerance.breach(actual.output[ours], reference.output[theirs], truth):
                yield f"{ours} {breach}"
        if not (actual.grads or reference.grads):
            return
        pairs = dict(zip(actual.inputs, reference.inputs, strict=True))
        for ours, theirs in (pairs | self._parameter_pairs(actual, their_parameters)).items():
            got, wanted = actual.grads.get(ours), reference.grads.get(theirs)
            if got is None:
                if wanted is not None and wanted.any():
                    yield f"the gradient of {ours} is missing"
                continue
            wanted = torch.zeros_like(got) if wanted is None else wanted
            if breach := self._tolerance.breach(got, wanted, judge.grads.get(theirs) if judge else None):
                yield f"the gradient of {ours} {breach}"

    def _parameter_pairs(self, actual: FirstCall, theirs: dict[str, torch.Tensor]) -> dict[str, str]:
        by_identity = {id(tensor): name for name, tensor in theirs.items()}
        pairs = {name: by_identity[id(each)] for name, each in actual.parameters.items() if id(each) in by_identity}
        ours = {name: each for name, each in actual.parameters.items() if name not in pairs}
        rest = {name: each for name, each in theirs.items() if name not in pairs.values()}
        matched = counterparts(ours, rest)
        if matched is None and (ours.keys() & actual.grads.keys() or rest.keys() & self._reference.grads.keys()):
            raise AccelError(
                f"The gradients of {', '.join(ours) or 'no parameters'} cannot be matched with those of "
                f"{', '.join(rest) or 'no parameters'} in {self.label}. Make both modules with parameters of the "
                "same shapes, or pass the weights as arguments."
            )
        return pairs | (matched or {})
