"""Saved runs, made up for the tests of how they are shown."""

import json

HOSTILE = "=cmd|' /C calc'!A0;@team <img src=x onerror=\"document.title='run'\"> `a` **b** [c](d) $e$ \x1b[31m\n\ud800"


def entry(name, median=1e-3, params=None, **ours):
    samples = [median * (0.99 + 0.001 * step) for step in range(21)]
    figures = {"schema": 1, "device": "cpu", "device_name": "Some CPU", "median": median, "compile_time": 0.0, **ours}
    return {
        "fullname": name,
        "params": params,
        "extra_info": {"accelbench": {"interval": [0.98 * median, 1.01 * median], **figures}},
        "stats": {"median": median, "data": samples, "q1": samples[5], "q3": samples[15]},
    }


def gate(verdict, change, **more):
    interval = [change - 0.02, change + 0.02]
    found = {"verdict": verdict, "change": change, "interval": interval, "threshold": 0.05, "reason": "as planned"}
    return {**found, "base": "main", "base_time": 1e-3, "head_time": 1e-3 * (1 + change), **more}


def save(path, *entries):
    path.write_text(json.dumps({"machine_info": {}, "benchmarks": entries}, indent=4))
    return str(path)
