"""The assertions on the collectives in XLA's programs."""

import pytest
import torch

from pytest_accelbench import shard

pytestmark = pytest.mark.spmd


def fails(pattern):
    return pytest.raises(AssertionError, match=pattern)


def factors(mesh):
    return shard(torch.randn(8, 16), mesh, (None, "data")), shard(torch.randn(16, 8), mesh, ("data", None))


def test_compiles_it_first(mesh):
    torch.mm(*factors(mesh)).cpu()


def test_cache_hit(mesh, accel_metrics):
    a, b = factors(mesh)
    for _ in range(2):
        torch.mm(a, b).cpu()
    accel_metrics.assert_counter("UncachedCompile", equals=0)
    accel_metrics.assert_collectives(all_reduce=2, all_gather=0)
    with fails("expected all_reduce=1, got all_reduce=2"):
        accel_metrics.assert_collectives(all_reduce=1)


def test_openxla(mesh, accel_metrics):
    a, b = factors(mesh)
    _kept = torch.compile(lambda a, b: (a @ b).relu(), backend="openxla")(a, b)
    accel_metrics.assert_collectives(all_reduce=1)
    accel_metrics.assert_counter("VirtualDeviceUsage", equals=2)


def test_never_computed(mesh, accel_metrics):
    torch.mm(*factors(mesh))
    with fails("no graph was executed"):
        accel_metrics.assert_collectives(all_reduce=0)


def test_per_call(accelbench, mesh):
    assert accelbench(torch.mm, *factors(mesh)).counts.collectives == 1
