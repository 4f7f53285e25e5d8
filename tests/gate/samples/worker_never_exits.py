import subprocess
import sys


def test_a(benchmark):
    subprocess.run([sys.executable, "-c", "import lib, os; os._exit(0)"], check=True)
    benchmark(int)
