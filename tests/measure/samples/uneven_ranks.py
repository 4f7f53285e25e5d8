"""Ranks that do different work."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pytest_accelbench import AccelError

pytestmark = [pytest.mark.spmd, pytest.mark.usefixtures("mesh")]


def test_each_figure_is_the_worst_ranks(accelbench):
    rows, turns = [(2, 3), (64, 1)][dist.get_rank()]
    measured = accelbench(lambda x: [x[:rows] @ x for _ in range(turns)], torch.ones(64, 64))
    assert (measured.peak_memory, measured.flops, measured.counts.ops) == (64 * 64 * 4, 2 * 64**3, 6)


def test_a_figure_that_one_rank_lacks_is_unknown(accelbench):
    assert accelbench(lambda x: (-x, np.ones(2**20 * dist.get_rank())), torch.ones(4)).peak_memory is None


@pytest.mark.accel(precision="bf16")
def test_one_ranks_untrue_precision_fails_them_all(accelbench):
    uncast = torch.ones(8, 8)
    with pytest.raises(AccelError, match="precision is bf16"):
        accelbench(lambda x: uncast @ uncast if dist.get_rank() else x @ x, uncast)
