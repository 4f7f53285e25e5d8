"""A clock that moves only when told to, so that no test depends on a real one."""

now = 0.0


def clock():
    return now


def spend(seconds):
    global now
    now += seconds


def pytest_benchmark_generate_machine_info():
    return {"node": "test"}  # The real answer takes a second.
