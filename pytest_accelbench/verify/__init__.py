"""Check what a call does against a reference."""
