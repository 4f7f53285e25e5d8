"""The hook through which a vendor supplies a backend. Provisional."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .backends.base import Backend


@pytest.hookspec
def pytest_accel_backends(config: pytest.Config) -> "Iterable[Backend] | None":
    """Return backends to select by their `name`. They take precedence over the built-in ones."""
