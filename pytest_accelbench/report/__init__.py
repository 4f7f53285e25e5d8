"""Where results go: pytest-benchmark and the terminal."""
