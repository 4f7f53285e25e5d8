"""Replace things deep inside an object, by copying only the objects that lead to them."""

import collections
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._compat.dynamo import adopt_compiled_wrapper
from .._util.containers import map_leaves
from .contents import IMMUTABLE, Contents, closure_of, container_type, fill
from .objects import Node, walk
from .tensors import alias_of


def holders(nodes: Iterable[Node], of: Iterable[object]) -> set[int]:
    """Return the ids of the given objects, and of all that hold one of them at any depth."""
    parents = collections.defaultdict(list)
    for node in nodes:
        for _, member in node.members:
            parents[id(member)].append(id(node.value))
    found: set[int] = set()
    pending = [id(each) for each in of]
    while pending:
        if (identity := pending.pop()) not in found:
            found.add(identity)
            pending += parents[identity]
    return found


class Copier:
    """Copies the nodes whose ids are `chosen`, and shares the rest with the original.

    It bypasses `__getstate__` and `__deepcopy__`, which drop such things as a module's compiled call. `made` maps the
    ids of old objects to new ones: the caller puts its replacements there, and the copies are added.
    """

    def __init__(self, nodes: Iterable[Node], chosen: set[int], made: dict[int, Any]) -> None:
        self._made = made
        self._pending = {id(node.value): node for node in nodes if id(node.value) in chosen and node.contents}
        mutable = [node for node in self._pending.values() if not isinstance(node.value, IMMUTABLE)]
        # Every mutable copy exists before any is filled, so that cycles are kept.
        for node in mutable:
            if id(node.value) not in made:
                made[id(node.value)] = _blank(node.value)
        for node in reversed(mutable):
            assert node.contents
            fill(made[id(node.value)], node.contents.mapped(self))

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._made and (node := self._pending.pop(id(value), None)):
            assert node.contents
            self._made[id(value)] = self._copy_immutable(value, node.contents)
        if type(value) is weakref.ref and id(value()) in self._made:
            return weakref.ref(self._made[id(value())])
        return self._made.get(id(value), value)

    def _copy_immutable(self, value: Any, contents: Contents) -> Any:
        if isinstance(value, types.FunctionType):
            return self._copy_function(value)
        new = contents.mapped(self)
        if isinstance(value, types.MethodType):
            return types.MethodType(new.attributes["__func__"], new.attributes["__self__"])
        if isinstance(value, functools.partial):
            function, args, keywords = new.attributes.values()
            partial = functools.partial.__new__(type(value), function, *args, **keywords)
            vars(partial).update(vars(value))
            return partial
        if new.keys is not None:
            return types.MappingProxyType(dict(zip(new.keys, new.items, strict=True)))
        try:
            built = (tuple if isinstance(value, tuple) else frozenset).__new__(type(value), new.items)
        except TypeError:  # A tuple written in C, such as torch.max returns.
            built = type(value)(new.items)
        fill(built, Contents(attributes=new.attributes))
        return built

    def _copy_function(self, old: types.FunctionType) -> types.FunctionType:
        replaced = {name: new for name, each in closure_of(old).items() if (new := self(each)) is not each}
        cells = zip(old.__code__.co_freevars, old.__closure__ or (), strict=True)
        closure = tuple(types.CellType(replaced[name]) if name in replaced else cell for name, cell in cells)
        function = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, closure)
        function.__kwdefaults__, function.__qualname__ = old.__kwdefaults__, old.__qualname__
        vars(function).update({name: self(each) for name, each in vars(old).items()})
        adopt_compiled_wrapper(function, old)
        return function


def _blank(value: Any) -> Any:
    """Return an object of the same type for `fill`, without running its `__init__`."""
    if isinstance(value, torch.Tensor):  # Its data is shared. Only an attribute is replaced.
        return alias_of(value, requires_grad=value.requires_grad)
    kind = type(value)
    try:
        blank = (container_type(value) or object).__new__(kind)
    except TypeError:  # It has a base class that is written in C.
        return copy.copy(value)
    if isinstance(value, collections.deque):
        collections.deque.__init__(blank, (), value.maxlen)
    if isinstance(value, collections.defaultdict):
        blank.default_factory = value.default_factory
    return blank


def replacing(root: Any, nodes: list[Node], replacements: dict[int, Any]) -> Any:
    """Return `root` with objects replaced by id, copying only what holds them. `nodes` is a walk of `root`."""
    if not replacements:
        return root
    chosen = holders(nodes, (node.value for node in nodes if id(node.value) in replacements))
    return Copier(nodes, chosen, dict(replacements))(root)


def detached_copy(root: Any, skip: Callable[[Any], bool]) -> Any:
    """Return a copy that later changes to `root` do not affect. What `skip` picks is shared, not copied."""
    if type(root) is torch.Tensor:
        return root.detach().clone()
    nodes = walk(root, skip=lambda value: skip(value) or isinstance(value, torch.Tensor) or callable(value))
    made = {}
    for value in (node.value for node in nodes):
        if isinstance(value, torch.Tensor):
            made[id(value)] = value.detach().clone()
        elif isinstance(value, bytearray) or hasattr(type(value), "__array_interface__"):
            made[id(value)] = copy.copy(value)
    changeable = [node.value for node in nodes if id(node.value) in made or container_type(node.value)]
    try:
        return Copier([node for node in nodes if id(node.value) not in made], holders(nodes, changeable), made)(root)
    except TypeError:  # It holds something that cannot be copied.
        return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf, root)
