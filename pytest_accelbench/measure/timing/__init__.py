"""Sampling a warm call: how many samples, in what order, and what disturbs them."""
