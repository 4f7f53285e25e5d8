import os
import time
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def server():
    yield
    Path("torn down").write_text(str(os.getpid()))


def test_waits(server):
    Path("waiting").touch()
    time.sleep(1000)
