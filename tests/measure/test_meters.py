"""The figures that need no timer: peak memory and FLOPs, and the table of meters."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import flop_registry

from pytest_accelbench.backends.base import Backend
from pytest_accelbench.backends.work import Work
from pytest_accelbench.count.operators import OperatorCounter
from pytest_accelbench.measure.figures import FIGURES
from pytest_accelbench.measure.meters import METERS
from pytest_accelbench.results import Measurement

pytestmark = pytest.mark.versions

MIB = 2**20


def test_every_gated_figure_has_a_meter_and_every_meter_a_figure():
    assert {each.name for each in FIGURES if each.gate} <= set(METERS) <= {each.name for each in FIGURES}


def test_each_metered_figure_has_a_place_in_the_measurement():
    metered = [each for each in FIGURES if each.name in METERS]
    assert [each.value_in(each.with_value(Measurement(), 7)) for each in metered] == [7] * len(METERS)


def test_peak_memory_is_the_calls_own(accelbench):
    def fn(x):
        a, b = x + 1, x + 2  # 4 MiB each.
        return (a * b).sum()  # A third, briefly.

    _earlier = torch.ones(20 * MIB)
    assert accelbench(fn, torch.ones(MIB)).peak_memory == pytest.approx(12 * MIB, rel=0.001)


@pytest.mark.bwd
def test_the_peak_of_backward_leaves_forward_out(accelbench):
    assert accelbench(torch.relu, torch.ones(MIB)).peak_memory == 4 * MIB


@pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"], compile=["eager", "aot_eager"])
def test_flops_are_those_of_the_mode(accelbench):
    measured = accelbench(torch.matmul, torch.ones(8, 16), torch.ones(16, 4))
    assert measured.flops == 2 * 8 * 16 * 4 * {"fwd": 1, "bwd": 2, "fwd_bwd": 3}[accelbench.case.mode]
    assert (measured.tflops, measured.gbps) == (measured.flops / measured.median / 1e12, None)


def test_attention_has_flops(accelbench):
    q = torch.ones(1, 2, 8, 4)
    assert accelbench(F.scaled_dot_product_attention, q, q, q).flops == 2 * 2 * 2 * 8 * 8 * 4


def test_flops_are_counted_in_inference_mode(accelbench):
    with torch.inference_mode():
        assert accelbench(F.linear, torch.ones(2, 2), torch.ones(2, 2)).flops == 16


def test_counting_leaves_the_users_compiled_function_compiled(accelbench):
    runs = []
    fn = torch.compile(lambda x: x @ x, backend=lambda graph, _: lambda x: runs.append(1) or graph(x))
    measured = accelbench(fn, torch.ones(2, 2))
    assert measured.flops == 16
    assert len(runs) > len(measured.samples)


@pytest.mark.parametrize("fn", [torch.sin, lambda x: torch.linalg.inv(x @ x)], ids=["none", "partly"])
def test_flops_without_a_formula_are_unknown(accelbench, fn):
    assert accelbench(fn, torch.eye(2)).flops is None


def test_declared_sizes_are_used(accelbench):
    measured = accelbench.using(flops=7, bytes="1KiB")(int)
    assert (measured.flops, measured.gbps) == (7, 1024 / measured.median / 1e9)


def test_a_positional_out_dtype_is_counted():
    x, counter = torch.ones(2, 2), OperatorCounter(Work(int), None)
    counter._seen(torch.ops.aten.addmm.default, (x, x, x, torch.float32), {}, x)  # Only CUDA runs this form.
    assert counter.flops == 16


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch has out_dtype only on a GPU")
def test_products_with_an_out_dtype_are_counted_and_a_failing_formula_is_unknown(monkeypatch):
    x = torch.ones(2, 2, dtype=torch.bfloat16, device="meta")
    work = Work(lambda: (torch.addmm(x, x, x, out_dtype=torch.float32), torch.mm(x, x, out_dtype=torch.float32)))
    assert OperatorCounter(work, Backend("meta")).flops == 32
    monkeypatch.setitem(flop_registry, torch.ops.aten.mm, mock.Mock(side_effect=RuntimeError))
    assert OperatorCounter(work, Backend("meta")).flops is None


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.mm, torch.sparse.mm, lambda a, b: torch.addmm(b, a, b)])
def test_sparse_operands_get_no_dense_flops(accelbench, layout, product):
    sparse = torch.eye(8).to_sparse(layout=layout)
    assert accelbench(lambda a, b: product(a, b) @ b, sparse, torch.eye(8)).flops is None


@pytest.mark.bwd
@pytest.mark.parametrize(("kind", "positions"), [(torch.nn.Conv1d, 8), (torch.nn.ConvTranspose1d, 10)])
@pytest.mark.parametrize("frozen", [False, True])
def test_each_gradient_of_a_grouped_convolution_costs_what_forward_does(accelbench, kind, positions, frozen):
    forward = 2 * positions * 4 * 6 * 3 // 2
    layer = kind(4, 6, 3, groups=2).requires_grad_(not frozen)
    assert accelbench(layer, torch.randn(1, 4, 10)).flops == forward * (1 if frozen else 2)
