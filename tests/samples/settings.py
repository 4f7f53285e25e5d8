"""A failing case, between two readings of all that a case sets."""

import os
import random

import pytest
import torch
import torch._functorch.config
import torch.compiler.config


def state():
    return (
        torch._functorch.config.donated_buffer,
        torch.compiler.config.cache_key_tag,
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.deterministic,
        (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
        if torch.__version__ >= "2.9"
        else torch.get_float32_matmul_precision(),
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
        random.getstate(),
        {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "TORCHINDUCTOR"))},
    )


seen = []


def test_before():
    seen.append(state())


@pytest.mark.accel(mode="bwd", precision="tf32", deterministic=True)
def test_fails(accelbench):
    def fail(x):
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.get_float32_matmul_precision() == "high"
        raise KeyError("as planned")

    accelbench(fail, torch.randn(2))


def test_after():
    assert state() == seen[0]
