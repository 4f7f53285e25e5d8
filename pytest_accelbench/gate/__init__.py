"""The presubmit gate: the other tree, pairing and verdicts."""
