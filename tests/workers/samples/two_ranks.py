"""Tests on two ranks, which pass, fail, die or hang. Each run selects some of them."""

import os
import signal
import time

import pytest
import scripted
import torch
import torch.distributed as dist

from pytest_accelbench import shard

RANK = int(os.environ.get("RANK", -1))


def together():
    with open("pids", "a") as pids:
        print(os.getpid(), file=pids)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2


@pytest.mark.spmd
@pytest.mark.benchmark(timer=scripted.clock)
def test_slowest(accelbench, mesh):
    def step(x):
        scripted.spend([0.001, 0.007][RANK])
        dist.all_reduce(x.clone())

    (shard(torch.ones(4), mesh, ("data",)) * 2).full_tensor()
    measured = accelbench(step, torch.ones(2))
    assert measured.median == pytest.approx(0.007)
    assert measured.counts.collectives == 1


@pytest.mark.spmd
def test_fails():
    assert RANK != 1, "only here"
    together()


@pytest.mark.spmd
def test_after(mesh):
    together()
    assert (shard(torch.ones(4), mesh, ("data",)) * 2).full_tensor().tolist() == [2] * 4


@pytest.mark.spmd
def test_dies():
    together()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGABRT)
    together()


@pytest.mark.spmd
def test_hangs():
    together()
    if RANK == 1:
        time.sleep(1000)
    together()


@pytest.mark.spmd
def test_last():
    together()


@pytest.mark.spmd
@pytest.mark.parametrize("n", range(3))
def test_all_fail_once(n):
    together()
    assert n != 1


def test_unsharded(accelbench):
    assert RANK == 0
    accelbench(int)


def test_group(process_group):
    together()
