"""MoCo: a query encoder, a momentum encoder, and a queue of keys gathered from every rank, under DDP."""

import copy
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_accelbench import AccelBench, Precision

MOMENTUM, TEMPERATURE, FEATURES = 0.999, 0.2, 128


class Config(NamedTuple):
    widths: tuple[int, ...]
    queue: int
    batch: int
    pixels: int


CONFIGS = {"small": Config((16, 32), 256, 8, 32), "full": Config((64, 256, 512, 1024, 2048), 65536, 32, 224)}


def encoder(widths: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in zip((3, *widths), widths, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], FEATURES))


class MoCo(nn.Module):
    queue: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.query = encoder(config.widths)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(config.queue, FEATURES), dim=1))

    def forward(self, view: Tensor, other_view: Tensor) -> Tensor:
        """Return each query's logits: against its own key first, then against the queue."""
        queries = F.normalize(self.query(view), dim=1)
        with torch.no_grad():
            if self.training:
                for ours, theirs in zip(self.key.parameters(), self.query.parameters(), strict=True):
                    ours.lerp_(theirs, 1 - MOMENTUM)
            keys = F.normalize(self.key(other_view), dim=1)
        logits = torch.cat(((queries * keys).sum(1, keepdim=True), queries @ self.queue.T), dim=1) / TEMPERATURE
        if self.training:
            self.enqueue(keys)
        return logits

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enqueue(self, keys: Tensor) -> None:
        """Add every rank's keys. Traced, the gather would lose its group on torch_xla."""
        gathered = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, keys)
        # A new tensor, since backward needs the old one. A write position would be a new graph for each value.
        self.queue = torch.cat((*gathered, self.queue))[: len(self.queue)].to(self.queue.dtype, copy=True)


def contrastive_loss(logits: Tensor) -> Tensor:
    return -logits.log_softmax(1)[:, 0].mean()


@pytest.fixture
def _can_gather(device: torch.device) -> None:
    if device.type == "mps":
        pytest.skip("torch has no all-gather for mps")


@pytest.mark.accel(mode=["fwd", "fwd_bwd"], compile=["eager", "default"])
@pytest.mark.usefixtures("_can_gather", "process_group")
def test_moco(accelbench: AccelBench, precision: Precision) -> None:
    config, training = CONFIGS[accelbench.case.size], accelbench.case.mode == "fwd_bwd"
    moco = accelbench.build(lambda: MoCo(config), on_device=True).train(training)
    model = nn.parallel.DistributedDataParallel(moco)
    views = (torch.randn(config.batch, 3, config.pixels, config.pixels, dtype=precision.dtype) for _ in range(2))

    step = accelbench.using(loss=contrastive_loss, optimizer=lambda each: torch.optim.SGD(each, lr=0.03, momentum=0.9))
    measured = step(model, *views)

    assert measured.output.cpu().isfinite().all()
    assert ("module.query.0.weight" in measured.grads) == training
    assert "module.key.0.weight" not in measured.grads
