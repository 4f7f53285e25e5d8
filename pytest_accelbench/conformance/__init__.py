"""Checks that a device's figures are right: `pytest --pyargs pytest_accelbench.conformance --accel=NAME`."""
