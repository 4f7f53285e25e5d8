"""Counters, compiles, sharding and collectives."""
