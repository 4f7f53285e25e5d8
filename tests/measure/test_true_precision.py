"""A row's precision is that of its work, or the case fails."""

import pytest
import torch
import torch.nn.functional as F

from pytest_accelbench import AccelError

pytestmark = [pytest.mark.versions, pytest.mark.accel(precision="bf16")]

LAYER, SQUARE, ROW = torch.nn.Linear(16, 16), torch.ones(16, 16), torch.ones(16)


def untrue(pattern="in float32"):
    return pytest.raises(AccelError, match=rf'(?s)precision is \w+, but the call does .*{pattern}.*precision="keep"')


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: LAYER(SQUARE), id="a_closure"),
        pytest.param(lambda x: torch.ones(8, 8) @ torch.ones(8, 8), id="its_own_tensors"),
        pytest.param(lambda x: LAYER(x.float()).to(x.dtype), id="uncast_weights"),
        pytest.param(lambda x: (x @ x, LAYER(SQUARE)), id="one_of_two_products"),
        pytest.param(lambda x: (x + ROW).softmax(-1), id="a_promoted_result"),
        pytest.param(lambda x: x + SQUARE.exp().cos().to(x.dtype), id="elementwise_work"),
        pytest.param(lambda x: (LAYER(x.float()) for _ in range(2)), id="a_generator"),
    ],
)
def test_work_on_tensors_that_were_not_cast_fails(accelbench, fn):
    with untrue():
        accelbench(fn, torch.ones(16, 16))


@pytest.mark.accel(mode=["bwd", "fwd_bwd"])
def test_uncast_weights_fail_in_a_backward_mode(accelbench):
    with untrue():
        accelbench(lambda x: LAYER(x.float()), torch.ones(16, 16))


@pytest.mark.accel(precision="fp32")
def test_a_narrower_closure_fails_too(accelbench):
    weights = SQUARE.bfloat16()
    with untrue("in bfloat16"):
        accelbench(lambda x: x.to(weights.dtype) @ weights, torch.ones(16, 16))


@pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: x.float().softmax(-1), id="a_softmax"),
        pytest.param(lambda x: F.layer_norm(x.float(), [16], ROW).to(x.dtype), id="a_norm_with_float32_weights"),
        pytest.param(lambda x: x.float() @ x.float(), id="a_product"),
        pytest.param(lambda x: (x * ROW).to(x.dtype), id="promoted_and_cast_back"),
        pytest.param(lambda x: x @ SQUARE.to(x.dtype), id="master_weights"),
        pytest.param(lambda x: x @ x * ROW.cos().to(x.dtype), id="a_small_table"),
        pytest.param(lambda x: x * torch.arange(16.0).cos(), id="a_table_of_its_own"),
    ],
)
def test_a_call_that_upcasts_by_design_passes(accelbench, fn):
    assert accelbench(fn, torch.ones(16, 16)).counts.ops


def test_a_float32_table_that_the_module_builds_passes(accelbench):
    class Rotary(torch.nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(16.0).cos()
            return x * self.table

    assert accelbench(Rotary(), torch.ones(16, 16)).output.dtype == torch.float32


@pytest.mark.accel(precision=["amp", "keep"])
def test_a_precision_that_casts_nothing_takes_a_closure_as_it_is(accelbench, precision):
    assert accelbench(lambda: LAYER(SQUARE)).output.dtype == precision.dtype


def test_the_other_implementations_keep_their_rows(run):
    source = """
        @pytest.mark.accel(precision="bf16")
        def test_a(accelbench, w=torch.ones(4, 4)):
            accelbench.compare({"cast": lambda x: x @ x, "uncast": lambda x: (w @ w).to(x.dtype)}, w)
    """
    assert list(run(source).fails("test_a", "in float32", "'uncast'").rows) == ["test_a[cpu-fwd-bf16-eager]::cast"]
