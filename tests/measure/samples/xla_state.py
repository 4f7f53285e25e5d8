import pytest
import torch

from pytest_accelbench import AccelError


class Trainer:
    def __init__(self, use):
        self.model, self.steps, self.use = torch.nn.Linear(16, 16), 0, use

    def step(self, x):
        self.steps += 1
        return self.use(self.model(x), self.steps)


@pytest.mark.parametrize("run", ["cold", "with_its_programs_cached"])
def test_rolled(accelbench, run):
    with pytest.raises(AccelError, match=r"every step.*self\.steps"):
        accelbench(Trainer(lambda x, steps: x.roll(steps, 1)).step, torch.ones(2, 16))


@pytest.mark.parametrize("in_place", [True, False])
def test_rolled_by_a_counter_in_a_tensor(accelbench, in_place):
    class Rolling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.tensor(0))

        def forward(self, x):
            self.steps = self.steps.add_(1) if in_place else self.steps + 1
            return x.roll(self.steps.item(), 1)

    with pytest.raises(AccelError, match=r"every step, because it changes self.*steps"):
        accelbench(Rolling(), torch.ones(2, 16))


def test_scaled(accelbench):
    """XLA uploads a number as data, so one program serves every step."""
    assert accelbench(Trainer(lambda x, steps: x * steps).step, torch.ones(2, 16)).samples


def test_table(accelbench):
    class Lazy(torch.nn.Module):
        table = memo = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.ones(8, 8, device=x.device, dtype=x.dtype).cumsum(0).cos()
                self.table = self.table @ self.table
            if self.memo is None:
                self.memo = x.T @ x
            return self.memo * self.table

    assert accelbench(Lazy(), torch.ones(2, 8)).flops == 2 * 8 * 2 * 8


@pytest.mark.accel(mode="fwd_bwd", precision="amp_bf16")
def test_attention_after_a_float32_rotation(accelbench):
    def attend(x, weight, angles):
        projected = x @ weight
        return torch.nn.functional.scaled_dot_product_attention(projected * angles, projected * angles, projected)

    assert accelbench(attend, torch.ones(1, 1, 4, 8), torch.ones(8, 8), torch.ones(8)).output.dtype == torch.bfloat16
