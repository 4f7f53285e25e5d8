"""The arguments of each call: placed, detached, and restored if the call changes them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .._compat.torch import version_of
from .._util.containers import leaves, map_leaves
from ..backends.base import Backend
from ..errors import AccelError
from .placing import tensors_in

__tracebackhide__ = True

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def made_by(setup: Callable[[], Any], given: Arguments) -> Arguments:
    """Call `setup`, which returns the arguments, or `None` to keep the given ones."""
    made = setup()
    if made is None:
        return given
    if given[0] or given[1]:
        raise AccelError("setup= returns the arguments, so pass none to accelbench().")
    match made:
        case (tuple() | list() as args, Mapping() as kwargs):
            return tuple(args), kwargs
    raise AccelError(f"setup= must return (args, kwargs), such as ((x,), {{}}), not {type(made).__name__}.")


class Inputs:
    def __init__(
        self,
        placed: Arguments,
        fresh: Callable[[], Arguments] | None,
        backend: Backend,
        *,
        differentiate: bool,
    ) -> None:
        self._fresh = fresh
        self._backend = backend
        self._differentiate = differentiate
        self._changed: set[int] = set()
        self._containers_changed = False
        self.adopt(placed)

    @property
    def stable(self) -> bool:
        """Tell whether every call can be given the very same objects."""
        return not (self._fresh or self._changed or self._containers_changed)

    @property
    def replayable(self) -> bool:
        return self._fresh is None

    def adopt(self, placed: Arguments) -> None:
        self._placed = placed
        self._sources = list({id(tensor): tensor for tensor in tensors_in(placed).values()}.values())
        floating = [tensor for tensor in self._sources if tensor.is_floating_point() or tensor.is_complex()]
        chosen = [tensor for tensor in floating if tensor.requires_grad] or floating
        wanted = {id(tensor) for tensor in chosen} if self._differentiate else set()
        #: What gradients flow to. They share memory with the user's tensors, but not `.grad`.
        self.leaves = [source.detach().requires_grad_(id(source) in wanted) for source in self._sources]
        self._build()

    def renew(self) -> None:
        if self._fresh:
            self.adopt(self._fresh())
        elif not self.stable:
            self._build()

    def _build(self) -> None:
        given = {
            id(source): _copy(leaf, self._backend) if position in self._changed else leaf
            for position, (source, leaf) in enumerate(zip(self._sources, self.leaves, strict=True))
        }
        self.args, self.kwargs = map_leaves(lambda leaf: given.get(id(leaf), leaf), self._placed)

    def pass_copies(self) -> None:
        """Give the call copies of the leaves, since autograd refuses to change a leaf in place."""
        self._changed |= {position for position, leaf in enumerate(self.leaves) if leaf.requires_grad}
        self._build()

    def named(self, fn: Callable[..., Any]) -> dict[str, torch.Tensor]:
        """Return the leaves, each under the name that `fn` first receives it by."""
        names: list[str] = []
        with suppress(TypeError, ValueError):  # Built-in functions have no signature.
            parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
            names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        args, kwargs = self._placed
        by_name = {names[at] if at < len(names) else f"args[{at}]": arg for at, arg in enumerate(args)}
        paths: dict[int, str] = {}
        for name, value in {**by_name, **kwargs}.items():
            for path, tensor in tensors_in(value, name).items():
                paths.setdefault(id(tensor), path)
        return {paths[id(source)]: leaf for source, leaf in zip(self._sources, self.leaves, strict=True)}

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Find out what the first call changes, and put it back."""
        layout = self._layout()
        snapshots = [Snapshot(source, self._backend) for source in self._sources]
        try:
            yield
        finally:
            self._containers_changed = self._layout() != layout
            for position, snapshot in enumerate(snapshots):
                if snapshot.restore():
                    self._changed.add(position)
            if not self.stable:
                self.adopt(self._placed)

    def _layout(self) -> list[tuple[str, int]]:
        return [(path, id(leaf)) for path, leaf in leaves((self.args, self.kwargs))]


def _is_plain(tensor: torch.Tensor, backend: Backend) -> bool:
    return type(tensor.detach()) is torch.Tensor and tensor.layout == torch.strided and not backend.lazy


def _copy(leaf: torch.Tensor, backend: Backend) -> torch.Tensor:
    with torch.enable_grad():
        if leaf.is_contiguous() or 0 in leaf.stride() or not _is_plain(leaf, backend):
            return leaf.clone()
        return leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf)  # clone() would close the gaps.


class Snapshot:
    """A tensor's values, to be put back."""

    def __init__(self, tensor: torch.Tensor, backend: Backend) -> None:
        self._tensor = tensor = tensor.detach()
        self._version = version_of(tensor)
        # A hand-written kernel can write to a tensor without torch knowing, so the values are compared too.
        self._by_value = _is_plain(tensor, backend) and not tensor.is_quantized
        self._backend = backend
        with backend.meter.unseen():
            self._values = tensor.to("cpu", copy=True) if self._by_value else tensor.clone()

    def restore(self) -> bool:
        """Put the values back if they changed, and tell whether they had."""
        with self._backend.meter.unseen():
            changed = version_of(self._tensor) != self._version or (
                self._by_value and not torch.equal(_bits(self._tensor.cpu()), _bits(self._values))
            )
            if changed:
                with torch.inference_mode(self._tensor.is_inference()):
                    self._tensor.copy_(self._values)
        return changed


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)  # As bytes, NaN equals itself.
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
