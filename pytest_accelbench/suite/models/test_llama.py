"""A Llama-style decoder with random weights: prefill, one decode step with a KV cache, and a training step."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_accelbench import AccelBench

eager_and_compiled = pytest.mark.accel(compile=["eager", "default"])


class Config(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    batch: int
    length: int


# `full` has the layers of Llama 2 7B, with grouped queries, and few enough of them to train on one device.
CONFIGS = {"small": Config(2, 128, 352, 4, 2, 1024, 2, 64), "full": Config(4, 4096, 11008, 32, 8, 32000, 4, 1024)}
#: A layer's keys and values, each of batch × heads × length × width.
Cache = list[tuple[Tensor, Tensor]]


class Norm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(hidden))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * self.scale


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.heads = config.hidden, (config.heads, config.kv_heads, config.kv_heads)
        self.before_attention, self.before_feed = Norm(hidden), Norm(hidden)
        self.qkv = nn.Linear(hidden, sum(self.heads) * hidden // config.heads, bias=False)
        self.mix = nn.Linear(hidden, hidden, bias=False)
        self.gate_up = nn.Linear(hidden, 2 * config.inner, bias=False)
        self.down = nn.Linear(config.inner, hidden, bias=False)

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor, cached: tuple[Tensor, Tensor] | None) -> Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        q, k, v = heads.split(self.heads, dim=1)
        q, k, mask = rotated(q, angles), rotated(k, angles), None
        if cached:
            whole = [old.index_copy_(2, positions, new.to(old.dtype)) for old, new in zip(cached, (k, v), strict=True)]
            if len(positions) == 1:  # A prompt attends to itself alone, and a later token to the cache.
                k, v = whole
                mask = torch.arange(k.shape[2], device=x.device) <= positions[:, None]
        k, v = (each.repeat_interleave(self.heads[0] // self.heads[1], dim=1) for each in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.before_feed(x)).chunk(2, dim=-1)
        output: Tensor = x + self.down(F.silu(gate) * up)
        return output


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.width = config.hidden // config.heads
        self.words = nn.Embedding(config.vocabulary, config.hidden)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = Norm(config.hidden)
        self.head = nn.Linear(config.hidden, config.vocabulary, bias=False)

    def forward(self, ids: Tensor, positions: Tensor, cache: Cache | None = None) -> Tensor:
        """Return the logits of every position or, with a cache to fill, of the last."""
        angles = positions[:, None] * 10000 ** -(torch.arange(0, self.width, 2, device=ids.device) / self.width)
        x = self.words(ids)
        for number, layer in enumerate(self.layers):
            x = layer(x, positions, angles, cache[number] if cache else None)
        logits: Tensor = self.head(self.norm(x[:, -1:] if cache else x))
        return logits


def prepared(accelbench: AccelBench) -> tuple[Config, Llama, Tensor, Tensor]:
    config, device = CONFIGS[accelbench.case.size], accelbench.case.device
    ids = torch.randint(config.vocabulary, (config.batch, config.length))
    return config, accelbench.build(lambda: Llama(config)), ids.to(device), torch.arange(config.length).to(device)


def empty_cache(config: Config, model: Llama) -> Cache:
    """Its size is fixed, so that one compiled step serves every position."""
    weight, shape = model.head.weight, (config.batch, config.kv_heads, config.length, model.width)
    return [(weight.new_zeros(shape), weight.new_zeros(shape)) for _ in model.layers]


def assert_close(logits: Tensor, expected: Tensor) -> None:
    error = (logits.cpu().float() - expected.cpu().float()).norm() / expected.cpu().float().norm()
    assert error < 0.05  # Loose enough for bfloat16. Another token, or an empty cache, is off by far more.


@eager_and_compiled
def test_llama_prefill(accelbench: AccelBench) -> None:
    config, model, ids, positions = prepared(accelbench)

    measured = accelbench.using(items=ids.numel(), unit="tokens")(model, ids, positions, empty_cache(config, model))

    with torch.no_grad():
        assert_close(measured.output, model(ids, positions)[:, -1:])


@eager_and_compiled
def test_llama_decode(accelbench: AccelBench) -> None:
    config, model, ids, positions = prepared(accelbench)
    cache = empty_cache(config, model)
    with torch.no_grad():
        model(ids[:, :-1], positions[:-1], cache)

    step = accelbench.using(items=config.batch, unit="tokens")
    measured = step(model, ids[:, -1:].clone(), positions[-1:].clone(), cache)

    with torch.no_grad():
        assert_close(measured.output, model(ids, positions)[:, -1:])


@eager_and_compiled
@pytest.mark.fwd_bwd
def test_llama_train(accelbench: AccelBench) -> None:
    _, model, ids, positions = prepared(accelbench)
    following = ids.roll(-1, dims=1).flatten()

    step = accelbench.using(
        loss=lambda logits: F.cross_entropy(logits.flatten(0, 1).float(), following),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-4),
        items=ids.numel(),
        unit="tokens",
    )
    measured = step(model, ids, positions)

    assert measured.output.cpu().isfinite().all()
    assert len(measured.grads) == len(list(model.parameters()))
