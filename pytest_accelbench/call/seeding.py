"""Seed every random generator for a case, and restore their states afterwards."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..backends.base import Backend


def seed(value: int, backend: Backend | None) -> None:
    random.seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)
    torch.default_generator.manual_seed(value)  # torch.manual_seed would reach devices that are not the case's.
    if backend:
        backend.seed(value)


@contextmanager
def host_generators_restored() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextmanager
def seeded(value: int, backend: Backend) -> Iterator[None]:
    with host_generators_restored(), backend.rng_restored():
        seed(value, backend)
        yield
