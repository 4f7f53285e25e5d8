"""Layouts, which mean the same on torch_xla and on DTensor."""

from typing import Any

import pytest
import torch

from pytest_accelbench import assert_replicated, assert_sharded, shard


@pytest.mark.spmd
@pytest.mark.parametrize("spec", [("data", None), (None, "data")], ids=["rows", "columns"])
def test_one_axis(mesh: Any, spec: tuple[str | None, ...]) -> None:
    tensor = shard(torch.randn(32, 64), mesh, spec)
    assert_sharded(tensor, mesh, spec)
    assert_sharded(tensor.relu(), mesh, spec)
    with pytest.raises(AssertionError, match="is not sharded as"):
        assert_sharded(tensor, mesh, spec[::-1])


@pytest.mark.spmd(data=2, model=-1)
def test_two_axes(mesh: Any) -> None:
    tensor = shard(torch.randn(32, 64), mesh, ("data", "model"))
    assert_sharded(tensor, mesh, ("data", "model"))
    with pytest.raises(AssertionError, match="is not sharded as"):
        assert_sharded(tensor, mesh, ("model", "data"))


@pytest.mark.spmd(data=2, model=-1)
def test_partly_replicated(mesh: Any) -> None:
    tensor = shard(torch.randn(32, 64), mesh, ("data", None))
    assert_sharded(tensor, mesh, ("data", None))
    with pytest.raises(AssertionError, match="is not replicated"):
        assert_replicated(tensor, mesh)


@pytest.mark.spmd
def test_replicated(mesh: Any) -> None:
    tensor = shard(torch.randn(32, 64), mesh, (None, None))
    assert_replicated(tensor, mesh)
    with pytest.raises(AssertionError, match="is not sharded as"):
        assert_sharded(tensor, mesh, ("data", None))
