"""The process group of a test that runs on one rank."""

import gc
import weakref

import pytest
import torch.distributed as dist

from pytest_accelbench.verify.reference import host
from pytest_accelbench.workers.ranks import default_group

pytestmark = pytest.mark.versions


def test_it_is_freed_only_once_the_next_has_started():
    with default_group(host()):
        first = weakref.ref(dist.group.WORLD)
    gc.collect()
    assert not dist.is_initialized()
    assert first() is not None
    with default_group(host()):
        gc.collect()
        assert first() is None
