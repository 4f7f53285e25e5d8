"""A clock that moves only when told to, so that no test depends on a real one. Every run loads it as a plugin.

PYTEST_DONT_REWRITE, since a test may import it before a run loads it.
"""

import gc

# Hundreds of processes import torch, and collecting is a quarter of that.
gc.set_threshold(max(100_000, gc.get_threshold()[0]))
now = 0.0


def clock():
    return now


def spend(seconds):
    global now
    now += seconds


def pytest_benchmark_generate_machine_info():
    return {"node": "test"}  # The real answer takes a second.


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python would each go through all of torch's objects several times on the way out.
