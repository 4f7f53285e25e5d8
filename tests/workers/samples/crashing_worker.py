"""Tests that record each worker's device. The first worker crashes."""

import os
import pathlib
import time

import pytest


@pytest.mark.parametrize("n", range(12))
def test_a(device, worker_id, n):
    pathlib.Path(f"{worker_id}.lease").write_text(os.environ["LEASED"])
    if worker_id == "gw0":
        os._exit(1)
    deadline = time.monotonic() + 120
    while not os.path.exists("gw2.lease") and time.monotonic() < deadline:
        time.sleep(0.05)
