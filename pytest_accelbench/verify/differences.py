"""Pair what a call did with what its reference did, and say where they differ."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import AccelError
from ..state.weights import counterparts
from .effects import SELF, Effects
from .host_values import Write
from .tolerance import Tolerance

__tracebackhide__ = True


@dataclass(frozen=True)
class Problem:
    #: The reference's name for what differs.
    key: str
    text: str
    #: It is a string or a number within an object, not an array.
    is_detail: bool = False


@dataclass
class Comparison:
    label: str
    actual: Effects
    reference: Effects
    #: The reference's run in float64.
    judge: Effects | None
    tolerance: Tolerance
    #: The reference's parameters, as the objects that the call would have used for them.
    their_parameters: dict[str, torch.Tensor]
    #: Tells whether the reference uses the tensor at a path.
    reads: Callable[[str], bool] = lambda path: True
    #: Details that the reference itself does not repeat, such as a time.
    unstable: Collection[str] = ()
    #: What could not be compared, once `problems` has run.
    left_out: list[str] = field(default_factory=list)

    def problems(self) -> list[Problem]:
        written = (write.after for write in self.reference.writes.values() if isinstance(write.after, torch.Tensor))
        output = self.reference.output
        if not (output.details or any(each.numel() for each in (*output.arrays.values(), *written))):
            what = "".join(f" {path} is a {kind}." for path, kind in output.opaque.items())
            raise AccelError(f"There is nothing to compare: {self.label} returns and writes no tensor or number.{what}")
        found = [*self._outputs(), *self._details(), *self._writes(), *self._gradients()]
        return [problem for problem in found if problem.key not in self.unstable]

    def output_pairs(self) -> dict[str, str] | None:
        """Map our arrays to the reference's: by path, or else by order. We may return more, within objects."""
        ours, theirs = self.actual.output, self.reference.output
        if ours.arrays.keys() == theirs.arrays.keys():
            return {path: path for path in ours.arrays}
        for paths in (list(ours.arrays), [path for path in ours.arrays if path in ours.listed | theirs.arrays.keys()]):
            if len(paths) == len(theirs.arrays):
                return dict(zip(paths, paths if theirs.arrays.keys() == set(paths) else theirs.arrays, strict=True))
        return None

    def _outputs(self) -> Iterator[Problem]:
        ours, theirs = self.actual.output, self.reference.output
        self.left_out += [f"{path} (a {kind})" for path, kind in (theirs.opaque | ours.opaque).items()]
        if (pairs := self.output_pairs()) is None:
            if theirs.arrays or not self.actual.in_place:
                yield Problem("output", f"there are {len(ours.arrays)} outputs, expected {len(theirs.arrays)}")
            return
        self.left_out += [f"{path} ({self.label} has none)" for path in ours.arrays if path not in pairs]
        for path, key in pairs.items():
            truth = self.judge.output.arrays.get(key) if self.judge else None
            values = ours.arrays[path], theirs.arrays[key], truth
            if key not in theirs.listed:  # A cache may have room that neither side has written yet.
                values = _without(theirs.arrays[key].isnan(), *values) if _has_gaps(theirs.arrays[key]) else values
            if breach := self.tolerance.breach(*values):
                yield Problem(key, f"{path} {breach}")

    def _details(self) -> Iterator[Problem]:
        ours, theirs = self.actual.output.details, self.reference.output.details
        for path in {**ours, **theirs}:
            if path not in ours or path not in theirs:
                self.left_out.append(f"{path} (only one side returns it)")
            elif path in self.unstable:
                self.left_out.append(f"{path} (it differs from run to run)")
            elif not self._alike(ours[path], theirs[path]):
                yield Problem(path, f"{path} is {ours[path]!r:.80}, expected {theirs[path]!r:.80}", is_detail=True)

    def _alike(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(self._alike, ours, theirs))
        if isinstance(ours, float) and isinstance(theirs, float):
            values = (torch.tensor(each, device="cpu") for each in (ours, theirs))
            return math.isnan(ours) == math.isnan(theirs) and (
                math.isnan(ours) or not self.tolerance.breach(*values, None)  # type: ignore[call-arg]
            )
        return not isinstance(ours, torch.Tensor) and not isinstance(theirs, torch.Tensor) and bool(ours == theirs)

    def _writes(self) -> Iterator[Problem]:
        actual, reference = self.actual, self.reference
        ours_for = self._buffer_pairs()
        for key, wanted in reference.writes.items():
            path = ours_for.get(key, key)
            if path in actual.writes:
                yield from self._written(path, key, actual.writes[path], wanted)
            elif key.startswith(SELF) and (path not in actual.paths or not isinstance(wanted.after, torch.Tensor)):
                self.left_out.append(f"{key} (only {self.label} writes it)")
            elif key not in reference.in_place:  # Working in place is one way to return a result.
                yield from self._written(path, key, Write(wanted.before, wanted.before), wanted)
        theirs_for = {path: key for key, path in ours_for.items()}
        for path, got in actual.writes.items():
            key = theirs_for.get(path, path)
            if key in reference.writes or path in actual.in_place:
                continue
            was_tensor = isinstance(got.before, torch.Tensor)
            if was_tensor and key in reference.paths and path not in actual.donated and self.reads(key):
                yield Problem(key, f"{actual.shown(path)} is overwritten, and {self.label} leaves it as it is")
            elif was_tensor or isinstance(got.after, torch.Tensor):
                self.left_out.append(f"{actual.shown(path)} ({self.label} does not write it)")

    def _buffer_pairs(self) -> dict[str, str]:
        ours, theirs = self.actual.buffers, self.reference.buffers
        if ours.keys() == theirs.keys() or list(ours.values()) != list(theirs.values()):
            return {}
        return dict(zip(theirs, ours, strict=True))

    def _written(self, path: str, key: str, got: Write, wanted: Write) -> Iterator[Problem]:
        name = f"after the call, {self.actual.shown(path)}"
        if not (isinstance(got.after, torch.Tensor) and isinstance(wanted.after, torch.Tensor)):
            if not self._alike(got.after, wanted.after):
                is_detail = not any(isinstance(each, torch.Tensor) for each in (got.after, wanted.after))
                yield Problem(key, f"{name} is {_described(got.after)}, expected {_described(wanted.after)}", is_detail)
            return
        truth = self.judge.writes[key].after if self.judge and key in self.judge.writes else None
        values = got.after, wanted.after, truth
        if isinstance(wanted.before, torch.Tensor) and wanted.before.shape == wanted.after.shape == got.after.shape:
            # What neither side wrote may hold anything, and must not widen the allowance.
            values = _without(_kept(wanted.before, wanted.after) & _kept(wanted.before, got.after), *values)
        elif _has_gaps(wanted.after):
            values = _without(wanted.after.isnan(), *values)
        if breach := self.tolerance.breach(*values):
            yield Problem(key, f"{name} {breach}")

    def _gradients(self) -> Iterator[Problem]:
        actual, reference = self.actual, self.reference
        if not (actual.grads or reference.grads):
            return
        pairs = dict(zip(actual.inputs, reference.inputs, strict=True)) | self._parameter_pairs()
        for ours, theirs in pairs.items():
            got, wanted, key = actual.grads.get(ours), reference.grads.get(theirs), f"the gradient of {theirs}"
            if got is None:
                if wanted is not None and wanted.any():
                    yield Problem(key, f"the gradient of {ours} is missing")
                continue
            wanted = torch.zeros_like(got) if wanted is None else wanted
            if breach := self.tolerance.breach(got, wanted, self.judge.grads.get(theirs) if self.judge else None):
                yield Problem(key, f"the gradient of {ours} {breach}")

    def _parameter_pairs(self) -> dict[str, str]:
        actual, theirs = self.actual, self.their_parameters
        by_identity = {id(tensor): name for name, tensor in theirs.items()}
        pairs = {name: by_identity[id(each)] for name, each in actual.parameters.items() if id(each) in by_identity}
        ours = {name: each for name, each in actual.parameters.items() if name not in pairs}
        rest = {name: each for name, each in theirs.items() if name not in pairs.values()}
        matched = counterparts(ours, rest)
        if matched is None:
            matched = counterparts(_weights(ours, actual.grads), _weights(rest, self.reference.grads))
        if matched is None and (ours.keys() & actual.grads.keys() or rest.keys() & self.reference.grads.keys()):
            raise AccelError(
                f"The gradients of {', '.join(ours) or 'no parameters'} cannot be matched with those of "
                f"{', '.join(rest) or 'no parameters'} in {self.label}. Make both modules with parameters of the "
                "same shapes, or pass the weights as arguments."
            )
        return pairs | (matched or {})


def _weights(leaves: dict[str, torch.Tensor], grads: Collection[str]) -> dict[str, torch.Tensor]:
    """Leave out what a module holds and backward does not reach. In a copy, a stored activation is a leaf too."""
    return {name: leaf for name, leaf in leaves.items() if name in grads or isinstance(leaf, torch.nn.Parameter)}


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Tell whether some of a reference's tensor is NaN, as unwritten memory is there, and some is not."""
    return tensor.is_floating_point() and 0 < int(tensor.isnan().sum()) < tensor.numel()


def _kept(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    before, after = (each.double() if each.is_floating_point() else each for each in (before, after))
    return (before == after) | (before.isnan() & after.isnan())


def _without(mask: torch.Tensor, *tensors: Any) -> tuple[Any, Any, Any]:
    def zeroed(tensor: torch.Tensor) -> torch.Tensor:
        bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # Float8 has few operators.
        return torch.where(mask, bits.new_zeros(()), bits).view(tensor.dtype)

    actual, reference, judge = (
        zeroed(each) if each is not None and each.shape == mask.shape else each for each in tensors
    )
    return actual, reference, judge


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "not there" if value is None else f"{value!r:.80}"
