"""Pair what a call did with what its reference did, and say where they differ."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import AccelError
from ..state.weights import counterparts
from .effects import Effects, Write, is_in_module
from .tolerance import Tolerance

__tracebackhide__ = True


class ResultKey(NamedTuple):
    """Identifies one result of a call, by the reference's path for it: an output, a written value or a gradient."""

    path: str
    is_gradient: bool = False


@dataclass(frozen=True)
class Mismatch:
    """A result on which two runs disagree."""

    key: ResultKey
    #: For messages only.
    text: str
    #: The result is a string or a number within an object, not an array.
    is_detail: bool = False


@dataclass
class EffectsDiff:
    """Compares two runs' outputs, writes and gradients. "Ours" is the call's, and "theirs" the reference's."""

    #: What messages call the reference.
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
    #: Details that differ between two runs of the reference, such as a timestamp.
    unstable: Collection[ResultKey] = ()
    #: What could not be compared, once `mismatches` has run.
    not_compared: list[str] = field(default_factory=list)

    def mismatches(self) -> list[Mismatch]:
        written = (write.after for write in self.reference.writes.values() if isinstance(write.after, torch.Tensor))
        output = self.reference.output
        if not (output.details or any(each.numel() for each in (*output.arrays.values(), *written))):
            what = "".join(f" {path} is a {kind}." for path, kind in output.opaque.items())
            raise AccelError(f"There is nothing to compare: {self.label} returns and writes no tensor or number.{what}")
        found = [*self._outputs(), *self._details(), *self._writes(), *self._gradients()]
        return [mismatch for mismatch in found if mismatch.key not in self.unstable]

    def output_pairs(self) -> dict[str, str] | None:
        """Pair the two sides' arrays by path, or else by order. The call may return extra ones within objects."""
        ours, theirs = self.actual.output, self.reference.output
        if ours.arrays.keys() == theirs.arrays.keys():
            return {path: path for path in ours.arrays}
        for paths in (list(ours.arrays), [path for path in ours.arrays if path in ours.listed | theirs.arrays.keys()]):
            if len(paths) == len(theirs.arrays):
                return dict(zip(paths, paths if theirs.arrays.keys() == set(paths) else theirs.arrays, strict=True))
        return None

    def _outputs(self) -> Iterator[Mismatch]:
        ours, theirs = self.actual.output, self.reference.output
        self.not_compared += [f"{path} (a {kind})" for path, kind in (theirs.opaque | ours.opaque).items()]
        if (pairs := self.output_pairs()) is None:
            if theirs.arrays or not self.actual.in_place:
                yield Mismatch(
                    ResultKey("output"), f"there are {len(ours.arrays)} outputs, expected {len(theirs.arrays)}"
                )
            return
        self.not_compared += [f"{path} ({self.label} has none)" for path in ours.arrays if path not in pairs]
        for path, key in pairs.items():
            truth = self.judge.output.arrays.get(key) if self.judge else None
            values = ours.arrays[path], theirs.arrays[key], truth
            if key not in theirs.listed:  # A cache may have room that neither side has written yet.
                values = (
                    _zeroed_at(theirs.arrays[key].isnan(), *values) if _is_partly_nan(theirs.arrays[key]) else values
                )
            if violation := self.tolerance.violation(*values):
                yield Mismatch(ResultKey(key), f"{path} {violation}")

    def _details(self) -> Iterator[Mismatch]:
        ours, theirs = self.actual.output.details, self.reference.output.details
        for path in {**ours, **theirs}:
            if path not in ours or path not in theirs:
                self.not_compared.append(f"{path} (only one side returns it)")
            elif ResultKey(path) in self.unstable:
                self.not_compared.append(f"{path} (it differs from run to run)")
            elif not self._equal(ours[path], theirs[path]):
                yield Mismatch(
                    ResultKey(path), f"{path} is {ours[path]!r:.80}, expected {theirs[path]!r:.80}", is_detail=True
                )

    def _equal(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(self._equal, ours, theirs))
        if isinstance(ours, float) and isinstance(theirs, float):
            values = (torch.tensor(each, device="cpu") for each in (ours, theirs))
            return math.isnan(ours) == math.isnan(theirs) and (
                math.isnan(ours) or not self.tolerance.violation(*values, None)  # type: ignore[call-arg]
            )
        return not isinstance(ours, torch.Tensor) and not isinstance(theirs, torch.Tensor) and bool(ours == theirs)

    def _writes(self) -> Iterator[Mismatch]:
        actual, reference = self.actual, self.reference
        ours_for = self._buffer_pairs()
        for key, wanted in reference.writes.items():
            path = ours_for.get(key, key)
            if path in actual.writes:
                yield from self._compare_write(path, key, actual.writes[path], wanted)
            elif is_in_module(key) and (path not in actual.paths or not isinstance(wanted.after, torch.Tensor)):
                self.not_compared.append(f"{key} (only {self.label} writes it)")
            elif key not in reference.in_place:  # Working in place is one way to return a result.
                yield from self._compare_write(path, key, Write(wanted.before, wanted.before), wanted)
        theirs_for = {path: key for key, path in ours_for.items()}
        for path, got in actual.writes.items():
            key = theirs_for.get(path, path)
            if key in reference.writes or path in actual.in_place:
                continue
            was_tensor = isinstance(got.before, torch.Tensor)
            if was_tensor and key in reference.paths and path not in actual.donated and self.reads(key):
                yield Mismatch(
                    ResultKey(key), f"{actual.display_name(path)} is overwritten, and {self.label} leaves it as it is"
                )
            elif was_tensor or isinstance(got.after, torch.Tensor):
                self.not_compared.append(f"{actual.display_name(path)} ({self.label} does not write it)")

    def _buffer_pairs(self) -> dict[str, str]:
        """Map the reference's buffers to the call's by order, if their names differ and their shapes agree."""
        ours, theirs = self.actual.buffers, self.reference.buffers
        if ours.keys() == theirs.keys() or list(ours.values()) != list(theirs.values()):
            return {}
        return dict(zip(theirs, ours, strict=True))

    def _compare_write(self, path: str, key: str, got: Write, wanted: Write) -> Iterator[Mismatch]:
        name = f"after the call, {self.actual.display_name(path)}"
        if not (isinstance(got.after, torch.Tensor) and isinstance(wanted.after, torch.Tensor)):
            if not self._equal(got.after, wanted.after):
                is_detail = not any(isinstance(each, torch.Tensor) for each in (got.after, wanted.after))
                yield Mismatch(
                    ResultKey(key), f"{name} is {_described(got.after)}, expected {_described(wanted.after)}", is_detail
                )
            return
        truth = self.judge.writes[key].after if self.judge and key in self.judge.writes else None
        values = got.after, wanted.after, truth
        if isinstance(wanted.before, torch.Tensor) and wanted.before.shape == wanted.after.shape == got.after.shape:
            # What neither side wrote may hold anything, and must not widen the allowance.
            values = _zeroed_at(_unchanged(wanted.before, wanted.after) & _unchanged(wanted.before, got.after), *values)
        elif _is_partly_nan(wanted.after):
            values = _zeroed_at(wanted.after.isnan(), *values)
        if violation := self.tolerance.violation(*values):
            yield Mismatch(ResultKey(key), f"{name} {violation}")

    def _gradients(self) -> Iterator[Mismatch]:
        actual, reference = self.actual, self.reference
        if not (actual.grads or reference.grads):
            return
        pairs = dict(zip(actual.inputs, reference.inputs, strict=True)) | self._parameter_pairs()
        for ours, theirs in pairs.items():
            got, wanted, key = actual.grads.get(ours), reference.grads.get(theirs), ResultKey(theirs, is_gradient=True)
            if got is None:
                if wanted is not None and wanted.any():
                    yield Mismatch(key, f"the gradient of {ours} is missing")
                continue
            wanted = torch.zeros_like(got) if wanted is None else wanted
            if violation := self.tolerance.violation(got, wanted, self.judge.grads.get(theirs) if self.judge else None):
                yield Mismatch(key, f"the gradient of {ours} {violation}")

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
    """Keep parameters, and other leaves that got a gradient. A copied module's stored activations are leaves too."""
    return {name: leaf for name, leaf in leaves.items() if name in grads or isinstance(leaf, torch.nn.Parameter)}


def _is_partly_nan(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor of the reference's is partly unwritten. The reference's new memory is filled with NaN."""
    return tensor.is_floating_point() and 0 < int(tensor.isnan().sum()) < tensor.numel()


def _unchanged(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    before, after = (each.double() if each.is_floating_point() else each for each in (before, after))
    return (before == after) | (before.isnan() & after.isnan())


def _zeroed_at(mask: torch.Tensor, *tensors: Any) -> tuple[Any, Any, Any]:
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


def check_failure(heading: str, mismatches: list[Mismatch], advice: str = "") -> AccelError:
    """Return the error for a failed check, which lists the first few mismatches."""
    lines = [heading, *(mismatch.text for mismatch in mismatches[:4])]
    if len(mismatches) > 4:
        lines.append(f"and {len(mismatches) - 4} more")
    return AccelError("\n  ".join(lines) + (f"\n{advice}" if advice else ""))
