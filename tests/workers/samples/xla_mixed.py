"""Plain and sharded XLA tests, each of which logs its process."""

import os
import signal

import pytest
import torch
import torch_xla.runtime as xr

from pytest_accelbench import shard


def note(kind):
    with open("log", "a") as log:
        print(kind, os.getpid(), xr.is_spmd(), file=log)


def test_plain(device):
    assert (torch.ones(2).to(device) + 1).sum().item() == 4
    note("plain")


@pytest.mark.spmd
@pytest.mark.parametrize("step", ["first", "second", "crash", "last"])
def test_sharded(accelbench, mesh, step):
    note(step)
    if step == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    accelbench(torch.neg, shard(torch.randn(8), mesh, ("data",)))


def test_unmarked():
    note("plain")
