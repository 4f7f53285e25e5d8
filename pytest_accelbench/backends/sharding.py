"""What a sharding stack has to offer, and DTensor's answer."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from .._compat.torch import distribute_without_sending, finish_collective
from ..errors import AccelError
from .counters import Meter

#: For each dimension of a tensor, the mesh axes that split it, outermost first.
PartitionSpec = Sequence[tuple[str, ...]]
#: For each device, the start and stop of its shard along each dimension.
Layout = dict[int, tuple[tuple[int, int], ...]]


def chunk(start: int, stop: int, parts: int, index: int) -> tuple[int, int]:
    """Return one of `parts` equal pieces of a range. The last ones are short or empty if it is uneven."""
    size = math.ceil((stop - start) / parts)
    return min(start + index * size, stop), min(start + (index + 1) * size, stop)


class Sharding(Protocol):
    def device_count(self) -> int: ...

    def make_mesh(self, axes: Mapping[str, int]) -> Any: ...

    def describe(self, mesh: Any) -> tuple[tuple[str, ...], torch.Tensor]:
        """Return a mesh's axis names, and its device numbers in its shape."""

    def shard(self, tensor: torch.Tensor, mesh: Any, spec: PartitionSpec) -> torch.Tensor: ...

    def piece(self, length: int, splits: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """Return the range that a device should hold, given each splitting axis's size and its place on it."""

    def layout(self, tensor: torch.Tensor) -> Layout:
        """Return what each device really holds."""

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the part that this process holds, as a plain tensor."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return all of it, as a plain tensor."""

    def like(self, values: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """Return host values, which every process has, laid out to be the gradient of `other`."""

    def settle(self, tensor: torch.Tensor) -> None:
        """Wait for communication that would otherwise finish after the call."""


def _dtensor() -> Any:
    import torch.distributed.tensor

    return torch.distributed.tensor


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return "torch.distributed.tensor" in sys.modules and isinstance(tensor, _dtensor().DTensor)


class Device(Protocol):
    """What sharding needs of a backend."""

    device_type: str
    device: torch.device

    @property
    def meter(self) -> Meter: ...


class DTensorSharding:
    def __init__(self, backend: Device) -> None:
        self._backend = backend
        self._meshes: dict[object, Any] = {}

    def device_count(self) -> int:
        return torch.distributed.get_world_size()

    def make_mesh(self, axes: Mapping[str, int]) -> Any:
        # Each new mesh opens connections that last as long as the world does.
        key = tuple(axes.items())
        if key not in self._meshes:
            self._meshes[key] = _dtensor().init_device_mesh(
                self._backend.device_type, tuple(axes.values()), mesh_dim_names=tuple(axes)
            )
        return self._meshes[key]

    def forget_meshes(self) -> None:
        self._meshes.clear()

    def describe(self, mesh: Any) -> tuple[tuple[str, ...], torch.Tensor]:
        return tuple(mesh.mesh_dim_names or ()), mesh.mesh

    def shard(self, tensor: torch.Tensor, mesh: Any, spec: PartitionSpec) -> torch.Tensor:
        api, names = _dtensor(), mesh.mesh_dim_names
        for axes in spec:
            if list(axes) != sorted(axes, key=names.index):
                raise AccelError(f"DTensor splits a dimension in the mesh's order: write {axes} as in {names}.")
        dimensions = {axis: dimension for dimension, axes in enumerate(spec) for axis in axes}
        placements = [api.Shard(dimensions[name]) if name in dimensions else api.Replicate() for name in names]
        sharded: torch.Tensor
        if _is_dtensor(tensor):
            sharded = api.DTensor.redistribute(tensor, mesh, placements)
        else:
            with self._backend.meter.unseen():  # Handing out the shards is an upload on XLA, not a collective.
                sharded = api.distribute_tensor(tensor.detach().to(self._backend.device), mesh, placements)
            sharded.requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            sharded = torch.nn.Parameter(sharded.detach(), tensor.requires_grad)
        return sharded

    def piece(self, length: int, splits: Sequence[tuple[int, int]]) -> tuple[int, int]:
        start, stop = 0, length
        for parts, index in splits:
            start, stop = chunk(start, stop, parts, index)
        return start, stop

    def layout(self, tensor: Any) -> Layout:
        if not _is_dtensor(tensor):
            raise AccelError("The tensor is not a DTensor, so each rank has one of its own. Pass it to shard().")
        if any(not (each.is_shard() or each.is_replicate()) for each in tensor.placements):
            raise AccelError(f"The tensor is neither sharded nor replicated: it is {tensor.placements}.")
        ranks = tensor.device_mesh.mesh
        layout = {}
        for rank in ranks.flatten().tolist():
            splits = list(zip(tensor.placements, ranks.shape, (ranks == rank).nonzero()[0].tolist(), strict=True))
            layout[rank] = tuple(
                self.piece(length, [(parts, index) for each, parts, index in splits if each.is_shard(dimension)])
                for dimension, length in enumerate(tensor.shape)
            )
        promised = [stop - start for start, stop in layout.get(torch.distributed.get_rank(), ())]
        held = list(tensor.to_local().shape)
        if promised and held != promised and (math.prod(held) or math.prod(promised)):
            raise AccelError(f"This rank holds a shard of shape {held}, but {tensor.placements} means {promised}.")
        return layout

    def local(self, tensor: Any) -> torch.Tensor:
        local: torch.Tensor = tensor.to_local() if _is_dtensor(tensor) else tensor
        return local

    def whole(self, tensor: Any) -> torch.Tensor:
        whole: torch.Tensor = tensor.full_tensor() if _is_dtensor(tensor) else tensor
        return whole

    def like(self, values: torch.Tensor, other: Any) -> torch.Tensor:
        values = values.to(other.dtype).to(other.device)
        if _is_dtensor(other):
            api = _dtensor()
            placements = [api.Replicate() if each.is_partial() else each for each in other.placements]
            values = distribute_without_sending(values, other.device_mesh, placements)
        return values

    def settle(self, tensor: torch.Tensor) -> None:
        finish_collective(tensor)
