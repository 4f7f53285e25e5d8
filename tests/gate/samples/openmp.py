import sys

import lib
import pytest
import scripted
import torch
from notes import note

pytestmark = pytest.mark.benchmark(timer=scripted.clock)
X = torch.ones(256, 256).sin()  # It starts OpenMP's threads.


def test_compiler(benchmark):
    note("loaded" if "torch._dynamo" in sys.modules else "absent")
    import torch._dynamo

    assert not torch._dynamo.config.verbose
    benchmark(lib.work, "a")


def test_checked(accelbench):
    def reference(x):
        return note("reference") or x @ x

    note("run")
    found = accelbench.using(reference=reference)(lambda x: lib.work("a") and x @ x, X)
    assert (found.flops, found.counts.ops, found.peak_memory, found.output.shape) == (2**25, 1, 2**18, X.shape)
