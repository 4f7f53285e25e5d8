"""What has to be known of a GPU during collection. To ask torch would start CUDA, after which no process can fork."""

import re
import subprocess

_AMPERE = 8
_PATIENCE = 30.0


def lacks_bfloat16() -> bool:
    """Tell whether every GPU on the host is too old to compute in bfloat16. If that is not known, it is not so."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PATIENCE)
    except (OSError, subprocess.SubprocessError):
        return False
    generations = re.findall(r"^(\d+)\.\d+$", done.stdout, re.MULTILINE)
    return max(map(int, generations), default=_AMPERE) < _AMPERE
