"""A BERT encoder with a masked-token head, called as Hugging Face models are: by keyword, for a dataclass."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_accelbench import AccelBench


class Config(NamedTuple):
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    batch: int
    length: int


CONFIGS = {"small": Config(2, 128, 2, 1024, 4, 64), "full": Config(12, 768, 12, 30522, 16, 512)}


@dataclass
class Output:
    logits: Tensor
    loss: Tensor | None


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.heads = config.hidden, config.heads
        self.qkv, self.mix = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.feed = nn.Sequential(nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden))
        self.after_attention, self.after_feed = nn.LayerNorm(hidden), nn.LayerNorm(hidden)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        x = self.after_attention(x + self.mix(attended.transpose(1, 2).flatten(2)))
        output: Tensor = self.after_feed(x + self.feed(x))
        return output


class Bert(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocabulary, config.hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(config.length, config.hidden))
        self.norm = nn.LayerNorm(config.hidden)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.head = nn.Linear(config.hidden, config.vocabulary)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None) -> Output:
        x = self.norm(self.words(input_ids) + self.positions)
        for layer in self.layers:
            x = layer(x, attention_mask)
        logits = self.head(x)
        return Output(logits, None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


@pytest.mark.accel(mode=["fwd", "fwd_bwd"], compile=["eager", "default"])
def test_bert(accelbench: AccelBench) -> None:
    config, training = CONFIGS[accelbench.case.size], accelbench.case.mode == "fwd_bwd"
    model = accelbench.build(lambda: Bert(config)).train(training)
    ids, labels = torch.randint(config.vocabulary, (2, config.batch, config.length))
    mask = torch.arange(config.length) < torch.randint(config.length // 2, config.length, (config.batch, 1))

    step = accelbench.using(loss=lambda output: output.loss, optimizer=lambda each: torch.optim.AdamW(each, lr=1e-4))
    measured = step(model, input_ids=ids, attention_mask=mask, labels=labels if training else None)

    assert measured.output.logits.cpu().isfinite().all()
    assert len(measured.grads) == training * len(list(model.parameters()))
