"""Sharding tests and sharded benchmarks."""
