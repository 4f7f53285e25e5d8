"""Operator benchmarks. Any file here is an example to copy."""
