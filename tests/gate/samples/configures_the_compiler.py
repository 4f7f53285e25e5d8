import sys

import lib
import pytest
import scripted
from notes import IS_HEAD, note

if IS_HEAD:  # Each side preloads for itself, so the base can do without torch.
    import torch


@pytest.mark.benchmark(timer=scripted.clock)
def test_a(benchmark, monkeypatch):
    if IS_HEAD:
        note("loaded" if "torch._dynamo" in sys.modules else "absent")
        monkeypatch.setenv("TORCHDYNAMO_VERBOSE", "1")
        assert torch._dynamo.config.verbose
    benchmark(lib.work, "a")
