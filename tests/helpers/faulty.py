"""`fakedev` on a scripted clock, with all that the conformance suite looks for, and faults to switch on.

Load it with `-p faulty`. As a script, it runs the suite once for each `FAULT=KEYWORDS` argument.
"""

import itertools
import os
import sys
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import fakedev
import pytest
import scripted
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from pytest_accelbench import Backend
from pytest_accelbench.backends.work import Work
from pytest_accelbench.conformance import ratios
from pytest_accelbench.verify.checks import Check

aten, module = torch.ops.aten, fakedev.module
generator, counter = torch.Generator(), itertools.count()
memory = {"level": 0, "peak": 0}


def has(fault):
    return os.environ.get("FAULT") == fault


def spin():
    scripted.spend(max(0, module.busy_until - scripted.now))


def hold(size):
    memory["level"] += size
    memory["peak"] = max(memory.values())


def execute(operator, *args, **kwargs):
    scripted.spend(1e-6)
    if operator is aten.mm.default or operator is aten.mm.out:
        fakedev.occupy(args[0].numel() * args[1].shape[1] * 8e-9)  # 2 ms at a width of 64.
        if has("crashing kernel") and args[0].dtype == torch.bfloat16:
            raise RuntimeError("an illegal memory access")
        if has("coarse products"):
            args = [each.bfloat16().to(each.dtype) for each in args]
    elif operator is aten._local_scalar_dense.default:
        spin()
    elif operator is aten.uniform_.default:
        kwargs["generator"] = generator
    given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
    try:
        result = operator(*args, **kwargs)
    except RuntimeError:
        if has("obscure error"):
            raise RuntimeError("error 2") from None
        raise
    if "relu" in str(operator) and has("wrong relu"):
        result += 0.1
    if "index_add" in str(operator) and has("racing additions"):
        result += next(counter)
    if torch.is_tensor(result) and (storage := result.untyped_storage()).data_ptr() not in given:
        hold(storage.nbytes())
        weakref.finalize(storage, hold, 0 if has("no frees") else -storage.nbytes())
    return result


def autocast_matmul(*args):
    dtype = torch.float32 if has("idle autocast") else torch.get_autocast_dtype(fakedev.NAME)
    with torch.autocast(fakedev.NAME, enabled=False):
        return torch.matmul(*(each.to(dtype) for each in args))


_autocast = torch.library.Library("aten", "IMPL")
_autocast.impl("matmul", autocast_matmul, "AutocastPrivateUse1")
ratios.clock = module.clock = scripted.clock
module.execute = execute
module.spin = lambda: has("early wait") or spin()
module.manual_seed = lambda seed: has("ignored seed") or generator.manual_seed(seed)
module.get_rng_state = generator.get_state
module.set_rng_state = lambda state: has("lost generator") or generator.set_state(state)
module.memory_allocated = lambda: memory["level"]
module.max_memory_allocated = lambda: 0 if has("no statistics") else memory["peak"] // (1 + has("halved peak"))
module.reset_peak_memory_stats = lambda: has("stale peak") or memory.update(peak=memory["level"])


class Faulty(Backend):
    def timer(self, name, work, clock):
        if has("timed preparation") and (whole := work).prepare:
            work = Work(lambda: (whole.prepare(), whole.run()), context=whole.context)
        timer = super().timer(name, work, scripted.clock)
        if has("constant time"):
            return lambda calls: 0.05
        return (lambda calls: timer(1) / calls) if has("merged calls") else timer

    @contextmanager
    def float32_matmuls(self, *, tf32):
        with super().float32_matmuls(tf32=tf32):
            yield
        if has("leaked flag"):
            torch.backends.cudnn.benchmark = not torch.backends.cudnn.benchmark


def pytest_accel_backends():
    return [Faulty(fakedev.NAME)]


@pytest.fixture(autouse=True)
def _faults_of_the_plugin():
    patches = {
        "blind meter": mock.patch("pytest_accelbench.backends.dispatcher.DispatcherMeter._copied"),
        "wrong formula": mock.patch.dict(flop_registry, {aten.mm: lambda *args, **kwargs: 1}),
        "blind check": mock.patch.multiple(Check, first=mock.DEFAULT, again=mock.DEFAULT),
    }
    with patches.get(os.environ.get("FAULT"), nullcontext()):
        yield


if __name__ == "__main__":
    for fault, _, keywords in (argument.partition("=") for argument in sys.argv[1:]):
        os.environ["FAULT"] = fault
        print(f"\nFAULT {fault}")
        flags = ["--pyargs", "pytest_accelbench.conformance", "--accel=fakedev", "--tb=line", "-k", keywords]
        print(f"STATUS {int(pytest.main(flags, [sys.modules[__name__]]))}")
