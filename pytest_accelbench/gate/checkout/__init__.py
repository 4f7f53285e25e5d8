"""The two trees: their files, what changed, and what each side loaded."""
