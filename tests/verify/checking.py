"""What the tests of reference checks share."""

import pytest
import torch

from pytest_accelbench import AccelError


class Box:
    """An object that is no container."""

    def __init__(self, **held):
        vars(self).update(held)


def operands():
    return torch.randn(8, 8), torch.randn(8, 8)


def fails(accelbench, pattern, reference, fn, *args, **using):
    with pytest.raises(AccelError, match=pattern):
        accelbench.using(reference=reference, **using)(fn, *args)


def passes(accelbench, reference, fn, *args, **using):
    """Return the notes, as one string."""
    return " ".join(accelbench.using(reference=reference, **using)(fn, *args).notes)
