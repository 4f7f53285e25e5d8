"""Helpers that know nothing of pytest or torch."""
