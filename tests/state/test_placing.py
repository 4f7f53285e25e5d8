"""Placing changes a call's device and dtype and nothing else, and leaves the user's objects alone."""

import pytest
import torch
from torch import nn

from pytest_accelbench import AccelError

pytestmark = pytest.mark.accel(precision="bf16")


class Tagged(torch.Tensor):
    pass


class Scaled(nn.Parameter):
    pass


@pytest.mark.versions
def test_a_tensor_keeps_its_class_and_its_attributes_are_cast(every_call_returns):
    x, w = torch.ones(2).as_subclass(Tagged), Scaled(torch.ones(2))
    w.scale, w.axis, w.grad = torch.ones(1), 1, torch.ones(2)

    def fn(x, w):
        return type(x), type(w), x.dtype, w.scale.dtype, w.grad.dtype, w.axis

    assert every_call_returns(fn, x, w) == (Tagged, Scaled, *[torch.bfloat16] * 3, 1)


@pytest.mark.versions
def test_float8_is_not_cast_but_its_attributes_are(every_call_returns):
    w = torch.ones(2).to(torch.float8_e5m2)
    w.scale = torch.ones(1)
    assert every_call_returns(lambda w: (w.dtype, w.scale.dtype), w) == (torch.float8_e5m2, torch.bfloat16)
    assert w.scale.dtype == torch.float32


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.jagged], ids=str)
def test_a_sparse_or_jagged_tensor_keeps_its_layout(every_call_returns, layout):
    if layout == torch.jagged:
        x = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)
    else:
        x = torch.eye(2).to_sparse(layout=layout)

    def fn(x):
        return x.layout, x.dtype, x.values().mul_(2).sum().item()

    assert every_call_returns(fn, x) == (layout, torch.bfloat16, 2 * x.values().sum().item())


@pytest.fixture
def built(accelbench):
    model = accelbench.build(unusual_model)
    accelbench(model, torch.ones(4))
    return model


def unusual_model():
    model = nn.Linear(4, 4)
    model.register_buffer("packed", torch.ones(4).to(torch.float8_e4m3fn))
    model.register_buffer("phase", torch.ones(4, dtype=torch.complex64))
    model.register_buffer("row", model.weight.data[1, ::2])
    model.table, model.weight.tag = torch.ones(2), "kept"
    return model


@pytest.mark.versions
def test_build_casts_only_ordinary_floats(built):
    assert (built.weight.dtype, built.table.dtype) == (torch.bfloat16, torch.bfloat16)
    assert (built.packed.dtype, built.phase.dtype) == (torch.float8_e4m3fn, torch.complex64)


@pytest.mark.versions
def test_build_keeps_views_and_attributes(built):
    assert (built.row.data_ptr(), built.row.stride(), built.weight.tag) == (built.weight[1].data_ptr(), (2,), "kept")


def test_the_precision_fixture_casts_inside_containers(precision):
    assert precision.cast([torch.ones(1)])[0].dtype == torch.bfloat16


def test_the_object_behind_a_bound_method_is_cast(accelbench):
    class Engine:
        def __init__(self):
            self.layers, self.gain = [nn.Linear(2, 2)], torch.ones(2)

        def step(self, x):
            return self.layers[0](x) * self.gain

    assert accelbench(Engine().step, torch.ones(2)).output.dtype == torch.bfloat16


def test_the_module_behind_a_bound_method_is_cast(accelbench):
    class Generator(nn.Linear):
        def generate(self, *, prompt):
            return self(prompt)

    assert accelbench(Generator(2, 2).generate, prompt=torch.ones(2)).output.dtype == torch.bfloat16


def with_patched_forward(model):
    original = model.forward
    model.forward = lambda x: original(x)
    return model


HARD_TO_COPY = {
    "script": lambda: torch.jit.script(nn.Linear(2, 2)),
    "patched": lambda: with_patched_forward(nn.Linear(2, 2)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    "rnn": lambda: nn.GRU(2, 2),
    "fx": lambda: torch.fx.symbolic_trace(nn.Linear(2, 2)),
}


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", HARD_TO_COPY)
def test_a_module_that_is_hard_to_copy_is_cast_and_the_original_is_not(accelbench, kind):
    model = HARD_TO_COPY[kind]()
    assert accelbench(model, torch.ones(1, 2)).output[0].dtype == torch.bfloat16
    assert all(each.dtype == torch.float32 for each in model.parameters())


def test_a_copy_shares_no_submodule(precision):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    precision.cast(model).eval()
    assert model[1].training


@pytest.mark.accel(mode="fwd_bwd", precision=["bf16", "fp32"])
def test_shared_tensors_stay_shared_and_a_module_is_copied_only_to_cast_it(accelbench, precision):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)), torch.randn(3, 4)
    model[2].weight = model[0].weight

    def fn(module, x, same, ids):
        assert module[2].weight is module[0].weight
        assert x is same
        assert module.training
        assert (x.dtype, module[0].bias.dtype, ids.dtype) == (precision.dtype, precision.dtype, torch.int64)
        assert (module is model) == (precision.name == "fp32")
        return module(x).square().sum()

    accelbench(fn, model, x, x, ids=torch.arange(2))


def test_a_write_to_a_view_that_casting_separates_is_refused(accelbench):
    x = torch.ones(2)
    with pytest.raises(AccelError, match="has to separate"):
        accelbench(lambda x, bits: bits.zero_() + x, x, x.view(torch.int32))


def test_a_tensor_in_a_closure_is_not_cast_and_fails_the_case(accelbench):
    x = torch.ones(2)
    with pytest.raises(AccelError, match=r"precision is bf16.*in float32"):
        accelbench(lambda: x + x)


@pytest.mark.versions
def test_the_users_own_compile_survives_a_cast_and_shows_in_the_row(run, sample):
    ran = run(sample("compiled_by_the_user")).passes(5)
    assert ran.figures("test_compiled[cpu-fwd-bf16-eager-forward]")["compile"] == "aot_eager"
    assert {row["params"]["compile"] for row in ran.rows.values()} == {"aot_eager"}
