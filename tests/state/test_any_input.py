"""Whatever the arguments and whatever is done to them, each timed call sees what a direct call sees."""

import collections
import dataclasses
import types

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelbench.call.mode import Mode
from pytest_accelbench.call.precision import Precision
from pytest_accelbench.measure.compile.compiler import Compiler
from pytest_accelbench.measure.config import MeasureConfig
from pytest_accelbench.measure.pipeline import Pipeline
from pytest_accelbench.measure.plan import UNMEASURED
from pytest_accelbench.measure.timing.sampling import Coordination, SamplingConfig, Timing
from pytest_accelbench.verify.reference import host

ORDINARY = [torch.float32, torch.float64, torch.bfloat16]
DTYPES = [*ORDINARY, torch.float8_e4m3fn, torch.int32, torch.complex64]


class Tagged(torch.Tensor):
    pass


class Slotted:
    __slots__ = ("held", "spare")

    def __init__(self, held):
        self.held = held


@dataclasses.dataclass(frozen=True)
class Frozen:
    held: object


def as_module(held):
    module = torch.nn.Module()
    module.held = held
    return module


def cyclic(held):
    box = types.SimpleNamespace(held=held)
    box.itself = box
    return box


def attached(held):
    tensor = torch.zeros(1, dtype=torch.int8)
    tensor.held = held
    return tensor


Named = collections.namedtuple("Named", "held")
VIEWS = {
    "whole": lambda base: base,
    "row": lambda base: base[2],
    "gaps": lambda base: base[1:, ::2],
    "transposed": lambda base: base.t(),
    "expanded": lambda base: base[1:2].expand(3, -1),
    "scalar": lambda base: base[3, 1],
    "empty": lambda base: base[:0],
    "subclass": lambda base: base[:2].as_subclass(Tagged),
}
#: How to put a value into a container, and how to get it out.
NESTS = {
    "tuple": (lambda held: (held, 1), lambda nest: nest[0]),
    "list": (lambda held: [held], lambda nest: nest[0]),
    "deque": (lambda held: collections.deque([held], 4), lambda nest: nest[0]),
    "defaultdict": (lambda held: collections.defaultdict(list, held=held), lambda nest: nest["held"]),
    "userdict": (lambda held: collections.UserDict(held=held), lambda nest: nest["held"]),
    **{each.__name__: (each, lambda nest: nest.held) for each in (Named, Slotted, Frozen, as_module, cyclic, attached)},
}


def write(tensor, value):
    (tensor[:1] if 0 in tensor.stride() else tensor).copy_(torch.tensor(value))


CHANGES = {
    "nothing": lambda box: None,
    "write": lambda box: write(box.tensor, 7),
    "write unseen": lambda box: write(box.tensor.data, 5),
    "rebind": lambda box: setattr(box, "tensor", box.tensor[None]),
    "reshape": lambda box: box.tensor.unsqueeze_(0),
    "grow": lambda box: box.log.append(box.tensor),
    "count": lambda box: setattr(box, "count", box.count + 1),
    "attach": lambda box: setattr(box.tensor, "mark", "set"),
}
ARGUMENT = st.tuples(
    st.integers(0, 1),
    st.sampled_from(list(VIEWS)),
    st.lists(st.sampled_from(list(NESTS)), max_size=3),
    st.sampled_from(list(CHANGES)),
)


def made(dtypes, plan):
    bases = [(torch.arange(16).reshape(4, 4) % 5).to(dtype).clone() for dtype in dtypes]
    arguments = []
    for base, view, nests, _ in plan:
        value = types.SimpleNamespace(tensor=VIEWS[view](bases[base]), log=[], count=0)
        for nest in nests:
            value = NESTS[nest][0](value)
        arguments.append(value)
    return arguments


def call(plan, arguments, *, is_timed=False):
    """Make the changes, and return all that can be seen before and after each.

    A module's counter goes on between timed calls, so in those it is given as the change since the call began.
    """
    boxes, types_seen = [], []
    for (_, _, nests, _), value in zip(plan, arguments, strict=True):
        for nest in reversed(nests):
            types_seen.append(type(value))
            value = NESTS[nest][1](value)
        boxes.append(value)

    in_modules = [box for (_, _, nests, _), box in zip(plan, boxes, strict=True) if "as_module" in nests]
    starts = {id(box): box.count for box in in_modules if is_timed}

    def described(box):
        tensor = box.tensor
        layout = type(tensor), tensor.dtype, tensor.shape, [tensor is other.tensor for other in boxes]
        strides = tensor.numel() and (tensor.stride(), tensor.storage_offset())
        count = box.count - starts.get(id(box), 0)
        return layout, strides, tensor.to(torch.complex128).tolist(), dict(vars(tensor)), len(box.log), count

    seen = [types_seen, [described(box) for box in boxes]]
    for (*_, change), box in zip(plan, boxes, strict=True):
        if not (change.startswith("write") and box.tensor.ndim > 2):
            CHANGES[change](box)
        seen.append([described(box) for box in boxes])
    return seen


def across_a_move(targets, *_):
    """Take samples as the gate does."""
    (target,) = targets
    target.time(2)
    target.reallocate()
    target.time(2)
    return [Timing([1.0], 1)]


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(
    st.lists(st.sampled_from(DTYPES), min_size=2, max_size=2),
    st.lists(ARGUMENT, min_size=1, max_size=3),
    st.sampled_from(["keep", "fp32", "bf16"]),
)
def test_timed_calls_and_the_references_see_what_a_direct_call_sees(dtypes, plan, name):
    backend, timed, referred = host(), [], []
    backend.peak_memory = lambda work: None  # The profiler would take most of the time.
    precision = Precision(name, backend)
    cast = [precision.cast_dtype or dtype if dtype in ORDINARY else dtype for dtype in dtypes]
    direct, arguments = call(plan, made(cast, plan)), made(dtypes, plan)

    def recording(seen):
        return lambda *arguments: seen.append(call(plan, arguments, is_timed=seen is timed)) or 1

    coordination = Coordination(sampler=across_a_move)
    config = MeasureConfig(Mode("fwd", backend, precision), Compiler("eager"), "wall", SamplingConfig(), coordination)
    Pipeline(config).run({"": recording(timed)}, (arguments, {}))
    assert len(timed) > 6
    assert [each for each in timed if each != direct] == []
    Pipeline(config, reference=recording(referred), plan=UNMEASURED).run({"": recording([])}, (arguments, {}))
    assert referred[0] == direct
    assert call(plan, arguments) == call(plan, made(dtypes, plan))
