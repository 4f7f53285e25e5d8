"""Check a call against a reference. Start reading at `checks.py`."""
