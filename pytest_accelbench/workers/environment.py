"""The environment that pytest started with, before a device's runtime added to it. Other processes start from it."""

import pytest

ENVIRONMENT = pytest.StashKey[dict[str, str]]()
#: When pytest began to load the project's code, by `time.time()`.
STARTED = pytest.StashKey[float]()
