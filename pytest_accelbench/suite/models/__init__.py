"""Whole-model benchmarks, with random weights and no downloads."""
