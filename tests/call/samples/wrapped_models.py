import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.spmd


class Counting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))  # The shards are uneven.
        self.calls, self.log = 0, []

    def forward(self, x):
        self.calls += 1
        self.log.append(len(x))
        return super().forward(x)


def shards(model):
    tensors = (*model.parameters(), *model.buffers())
    return [(each.to_local() if hasattr(each, "to_local") else each).tolist() for each in tensors]


@pytest.mark.fwd_bwd
def test_ddp(accelbench, process_group):
    """DDP broadcasts twice more in its second step."""
    assert accelbench(DistributedDataParallel(nn.Linear(4, 4)), torch.randn(2, 4)).counts.collectives == 1


@pytest.mark.accel(mode=["fwd", "fwd_bwd"])
def test_fully_shard(accelbench, mesh):
    model, x = Counting(), torch.randn(8, 4)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    before = shards(model)
    accelbench.using(optimizer=torch.optim.Adam)(model, x)
    assert (shards(model), model.calls) == (before, 0)
    model(x).sum().backward()  # It still works.


@pytest.mark.fwd_bwd
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_older_wrapper(accelbench, process_group, use_orig_params):
    model = FullyShardedDataParallel(Counting(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    before = shards(model)
    accelbench.using(optimizer=torch.optim.Adam)(model, torch.randn(8, 4))
    assert (shards(model), model.module.calls, model.module.log) == (before, 0, [])
    model(torch.randn(8, 4)).sum().backward()
