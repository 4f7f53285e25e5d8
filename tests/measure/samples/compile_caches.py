"""These run in order. A lone product needs no C++ kernel, so Inductor compiles it quickly, and caches it as usual."""

import os
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.accel(compile="inductor")
CACHE = os.environ["TORCHINDUCTOR_CACHE_DIR"]


def files():
    return sorted(path for path in Path(CACHE).rglob("*") if path.is_file())


def product(x):
    return x @ x


def reads_and_writes(accelbench):
    before, flags = files(), accelbench(product, torch.ones(32, 32)).flags
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == CACHE
    return "compile cached" in flags, files() != before


def test_first(accelbench):
    assert reads_and_writes(accelbench) == (False, True)


def test_again(accelbench):
    assert reads_and_writes(accelbench) == (True, False)


@pytest.mark.accel(compile_cache="cold")
def test_cold(accelbench):
    assert reads_and_writes(accelbench) == (False, False)


@pytest.mark.accel_budget(compile_time="1h")
def test_budget(accelbench):
    assert reads_and_writes(accelbench) == (False, False)


def test_still_cached(accelbench):
    assert reads_and_writes(accelbench)[0]
