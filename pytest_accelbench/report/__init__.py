"""Where results go: pytest-benchmark, the terminal and report files."""
