"""How often the gate's real scheduler fails identical code, on the tests' simulated machine.

python benchmarks/gate_simulation.py [CASES:SUITES...]

Every second suite runs beside the bursty neighbour. The seconds are simulated ones.
"""

import sys
from collections import Counter
from statistics import median

from common import ROOT

sys.path.insert(0, str(ROOT / "tests" / "gate"))
from simulated_machine import Machine, suite


def main():
    for size in sys.argv[1:] or ["6:1000", "50:300", "1000:100"]:
        cases, suites = map(int, size.split(":"))
        found, seconds, open_cases = Counter(), [], 0
        for seed in range(suites):
            machine = Machine(suite(cases), seed, neighbour=seed % 2 == 1)
            judgements = machine.gate().values()
            found.update({str(each.verdict) for each in judgements if each.fails or str(each.verdict) == "improved"})
            found["failed"] += any(each.fails for each in judgements)
            open_cases += sum(str(each.verdict) == "inconclusive" for each in judgements)
            seconds.append(machine.now)
        print(
            f"{cases} cases: {found['failed']} of {suites} suites failed ({found['regressed']} regressed, "
            f"{found['inconclusive']} could not tell); {found['improved']} had an improved case; "
            f"{open_cases / cases / suites:.1%} of the cases inconclusive; median {median(seconds):.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
