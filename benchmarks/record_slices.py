"""Record what the gate's pairs find on identical code, for tests/gate/test_replay.py.

python benchmarks/record_slices.py > tests/gate/slices.json

This file is also the plugin that keeps every case open meanwhile.
"""

import json
import math
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import gate_projects as projects
from common import pytest

from pytest_accelbench.gate import entry
from pytest_accelbench.gate import pool as pairs

PAIRS_A_TEMPLATE = 6
#: By case and template, each pair's log ratios in hundredths of a percent: that of the means, and then each slice's.
found = defaultdict(lambda: defaultdict(list))


def pytest_configure():
    weigh = entry.Entry.weigh

    def record(self, base, head, peers, *, sequential):
        weigh(self, base, head, peers, sequential=sequential)
        self.settled = False
        if base.sampled.contended or head.sampled.contended:
            return
        was, now = ([side.sampled.mean, *(t for each in side.sampled.slices for t in each)] for side in (base, head))
        found[self.id][self.template].append([round(1e4 * math.log(b / a)) for a, b in zip(was, now, strict=True)])

    entry.Entry.weigh = record
    entry.Entry.is_suspect = entry.Entry.wants_profile = False
    entry.Entry.is_done_with = lambda self, template: len(found[self.id].get(template, ())) >= PAIRS_A_TEMPLATE
    pairs.Pairs.has_paid_off = lambda self, kind: False


def pytest_unconfigure():
    if found:
        Path("slices.json").write_text(json.dumps({case: list(each.values()) for case, each in found.items()}))


def main():
    recorded, env = {}, {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    with tempfile.TemporaryDirectory() as directory:
        project = Path(directory)
        (project / "plain.py").write_text(projects.PLAIN.format(slower=None))
        (project / "test_plain.py").write_text(projects.PLAIN_TEST.format(count=5))
        projects.commit_ops(project, 10)
        for file, time in (("test_ours.py", "80s"), ("test_plain.py", "35s")):
            pytest(
                project,
                file,
                "-p",
                "record_slices",
                "--accel-gate=HEAD",
                f"--accel-gate-time={time}",
                env=env,
                expect=(0, 1),
            )
            recorded |= json.loads((project / "slices.json").read_text())
    lines = [f"{json.dumps(case)}:{json.dumps(each, separators=(',', ':'))}" for case, each in recorded.items()]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
