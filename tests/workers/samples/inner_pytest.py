"""A case that starts a pytest which times another."""

import subprocess
import sys


def test_inner(accelbench):
    accelbench(int)


def test_outer(device):
    subprocess.run([sys.executable, "-m", "pytest", "-k", "inner"], check=True, timeout=120)
