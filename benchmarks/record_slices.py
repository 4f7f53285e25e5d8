"""Record what the gate's pairs find on identical code, for tests/gate/test_error_rates.py.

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

from pytest_accelbench.gate.case import Outcome, Processes
from pytest_accelbench.gate.evidence.assessment import Assessment
from pytest_accelbench.gate.evidence.cases import CaseEvidence
from pytest_accelbench.gate.evidence.times import TimeEvidence
from pytest_accelbench.gate.sampler import Effort
from pytest_accelbench.results import Verdict

PAIRS_A_SERVER = 6
#: By case and fork server, each pair's log ratios in hundredths of a percent: that of the means, and then each slice's.
found = defaultdict(lambda: defaultdict(list))


def pytest_configure():
    effort = TimeEvidence.effort

    def record(self, run, base, head, cases):
        pairs, outcome = found[self.id][run.server], Outcome.UNDECIDED
        if run.mode.processes is Processes.FORKS and not (base.sampled.is_contended or head.sampled.is_contended):
            was, now = ([side.sampled.mean, *side.sampled.slices] for side in (base, head))
            pairs.append([round(1e4 * math.log(b / a)) for a, b in zip(was, now, strict=True)])
            outcome = Outcome.SERVERS_SPENT if len(pairs) >= PAIRS_A_SERVER else outcome
        self.times.assessment = Assessment(Verdict.INCONCLUSIVE, "it is being recorded", frozenset([outcome]))

    CaseEvidence._add_figures = record
    TimeEvidence.effort = lambda *args: Effort(
        effort(*args).seconds, unbroken_run=True, precision=effort(*args).precision
    )


def pytest_unconfigure():
    if found:
        Path("slices.json").write_text(
            json.dumps({case: list(filter(None, each.values())) for case, each in found.items()})
        )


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
