"""How well `accelbench bisect` finds culprits, and `accelbench history` steps.

python benchmarks/history.py planted
python benchmarks/history.py planted --asv=PATH/TO/asv
python benchmarks/history.py steps scale

`planted` adds each run to --log and goes on from there, so that its runs can be taken one at a time.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path
from statistics import median

from common import ROOT

COMMITS = 64
ACCELBENCH = [sys.executable, "-c", "import sys; from pytest_accelbench.cli import main; sys.exit(main())"]
WORK = {
    "total": "sum(each * each for each in range(size))",
    "join": '",".join([str(each) for each in range(size)])',
    "count": "len([each for each in range(size) if each % 3])",
    "bits": "max(each ^ 21 for each in range(size))",
}
TESTS = f"""
import pytest, lib

@pytest.mark.parametrize("name", {list(WORK)})
def test_work(benchmark, name):
    benchmark(getattr(lib, name))
"""
ASV = {
    "version": 1,
    "project": "lib",
    "repo": ".",
    "branches": ["main"],
    "environment_type": "virtualenv",
    "benchmark_dir": "asv_benchmarks",
    "build_command": [],
    "uninstall_command": [],
    "install_command": [
        "in-dir={env_dir} python -c "
        "\"import shutil, site; shutil.copy('{build_dir}/lib.py', site.getsitepackages()[0])\""
    ],
}


def git(directory, *args):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.run(["git", *identity, *args], cwd=directory, check=True, capture_output=True, text=True).stdout


def timed(command, directory):
    started = time.perf_counter()
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    return done, time.perf_counter() - started


def bisect(directory, *args):
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "bisect.json")
        done, seconds = timed([*ACCELBENCH, "bisect", "-o", report, *args], directory)
        if not report.exists():
            sys.exit(done.stdout + done.stderr)
        return json.loads(report.read_text()), seconds, done


def plant(directory, seed):
    """Make the history. In even seeds both culprits slow one case, and the broken commit is the first to be tried."""
    draw = random.Random(seed)
    broken = COMMITS // 2 if seed % 2 == 0 else draw.randrange(1, COMMITS)
    # Beside the broken commit, the right answer would be a range.
    places = draw.sample([each for each in range(1, COMMITS + 1) if each not in (broken, broken + 1)], 2)
    names = [draw.choice(list(WORK))] * 2 if seed % 2 == 0 else draw.sample(list(WORK), 2)
    slowed, sizes, hashes = dict(zip(places, names, strict=True)), dict.fromkeys(WORK, 2000), []
    git(directory, "init", "-q", "-b", "main")
    (directory / "test_work.py").write_text(TESTS)
    for number in range(COMMITS + 1):
        if number in slowed:
            sizes[slowed[number]] = round(1.1 * sizes[slowed[number]])
        code = "".join(f"def {name}(size={sizes[name]}):\n    return {work}\n" for name, work in WORK.items())
        (directory / "lib.py").write_text(f"REVISION = {number}\n{code}{'(' if number == broken else ''}")
        git(directory, "add", "-A")
        git(directory, "commit", "-qm", f"Change {number}")
        hashes.append(git(directory, "rev-parse", "HEAD").strip())
    return hashes[0], {(name, hashes[place]) for place, name in slowed.items()}


def ours(directory, good, culprits, _):
    report, seconds, done = bisect(directory, good)
    found = {(each["id"].partition("[")[2][:-1], each["commit"]) for each in report["culprits"]}
    if found != culprits:
        print(done.stdout, done.stderr)
    return {"found": len(found & culprits), "others": len(found - culprits), "seconds": seconds}


def asv_find(directory, good, culprits, options):
    """It searches one benchmark for one commit, so it is told which cases are slower, and run once for each."""
    (directory / "asv.conf.json").write_text(json.dumps({**ASV, "env_dir": f"{options.log.resolve()}.asv"}))
    (directory / "asv_benchmarks").mkdir()
    (directory / "asv_benchmarks/__init__.py").touch()
    functions = "".join(f"def time_{name}():\n    lib.{name}()\n" for name in WORK)
    (directory / "asv_benchmarks/work.py").write_text(f"import lib\n{functions}")
    asv = ["env", f"HOME={directory}", options.asv]  # It keeps the machine's description there.
    for uncounted in (["machine", "--yes"], ["setup"]):
        timed([*asv, *uncounted], directory)
    found, seconds = set(), 0.0
    for name in {name for name, _ in culprits}:
        done, more = timed([*asv, "find", f"{good}..main", f"work.time_{name}"], directory)
        seconds += more
        if named := re.search(r"Greatest regression found: (\w+)", done.stdout):
            found.add((name, git(directory, "rev-parse", named[1]).strip()))
        else:
            print(done.stdout[-2000:], done.stderr[-2000:])
    return {"found": len(found & culprits), "others": len(found - culprits), "seconds": seconds}


def planted(options):
    name, search = ("asv find", asv_find) if options.asv else ("accelbench bisect", ours)
    log = [json.loads(line) for line in options.log.read_text().splitlines()] if options.log.exists() else []
    taken = {each["seed"] for each in log if each["tool"] == name}
    for seed in [seed for seed in range(options.runs) if seed not in taken][: options.at_most]:
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch)
            log.append({"tool": name, "seed": seed, **search(directory, *plant(directory, seed), options)})
        with options.log.open("a") as file:
            print(json.dumps(log[-1]), file=file)
        print(log[-1], flush=True)
    for tool in dict.fromkeys(each["tool"] for each in log):
        runs = [each for each in log if each["tool"] == tool]
        seconds = [each["seconds"] for each in runs]
        print(
            f"{tool}: both culprits and no other in {sum(it['found'] == 2 and not it['others'] for it in runs)} of "
            f"{len(runs)} runs; {sum(it['found'] for it in runs)} culprits and {sum(it['others'] for it in runs)} "
            f"innocent commits named; median {median(seconds):.0f} s, at most {max(seconds):.0f} s"
        )


def steps(_):
    import numpy as np

    from pytest_accelbench.history.trends.steps import noisy_shifts

    def matters(before, after):
        return abs(after - before) >= 0.05 * min(before, after)

    def wandering(draw):
        values = draw.normal(size=100)
        for at in range(1, 100):
            values[at] = 0.5 * values[at - 1] + 0.75**0.5 * values[at]
        return 0.04 * values

    noises = {
        "normal": lambda draw: draw.normal(0, 0.04, 100),
        "one run in 20 also 20 to 60% slow": lambda draw: (
            draw.normal(0, 0.04, 100) + (draw.random(100) < 0.05) * np.log(draw.uniform(1.2, 1.6, 100))
        ),
        "neighbours correlated by 0.5": wandering,
    }
    trials = 2000
    for name, noise in noises.items():
        draw = np.random.default_rng(0)
        placed = extra = covered = flat_steps = flat_creep = ramps = ramp_steps = 0
        for _ in range(trials):
            at = draw.integers(5, 96)
            found = noisy_shifts(np.exp(noise(draw)) * np.where(np.arange(100) < at, 1, 1.15), matters)
            near = [each for each in found if each.at is not None and abs(each.at - at) <= 2]
            placed += bool(near)
            extra += len(found) > 1
            covered += any(each.at is not None and each.good < at <= each.bad for each in found)
            found = noisy_shifts(np.exp(noise(draw)), matters)
            flat_steps += any(each.at is not None for each in found)
            flat_creep += any(each.at is None and each.after > each.before for each in found)
            found = noisy_shifts(np.exp(noise(draw)) * np.linspace(1, 1.15, 100), matters)
            ramps += any(each.at is None for each in found)
            ramp_steps += any(each.at is not None for each in found)
        print(
            f"4% noise, {name}, {trials} series of 100: a 15% step is placed within two commits in "
            f"{placed / trials:.1%}, lies in the range to bisect in {covered / trials:.1%}, and comes with another "
            f"finding in {extra / trials:.1%}. Flat: a step in {flat_steps / trials:.2%}, creep in "
            f"{flat_creep / trials:.2%}. A 15% slope: creep in {ramps / trials:.1%}, "
            f"a step in {ramp_steps / trials:.1%}"
        )


def save_runs(folder, runs, cases=200):
    """Write runs like one that the plugin really saved, with 25 samples a case. One case in ten has a step."""
    document = json.loads((ROOT / "tests/released/2aaf913/timed.json").read_text())
    row = json.dumps(next(each for each in document["benchmarks"] if "accelbench" in each["extra_info"]))
    rows, draw = [json.loads(row) for _ in range(cases)], random.Random(0)
    for number in range(runs):
        for case, entry in enumerate(rows):
            seconds = 1e-3 * draw.gauss(1, 0.04) * (1.2 if case % 10 == 0 and number >= runs * (case + 20) / 240 else 1)
            entry["fullname"] = f"test_ops.py::test_op[cpu-fwd-fp32-eager-{case}]"
            entry["stats"] |= {"median": seconds, "data": [seconds * (0.988 + each / 1000) for each in range(25)]}
            entry["extra_info"]["accelbench"] |= {"median": seconds, "interval": [0.99 * seconds, 1.01 * seconds]}
        date = (datetime(2025, 1, 1, tzinfo=timezone.utc) + timedelta(hours=number)).isoformat()
        commit = {"id": f"{draw.getrandbits(160):040x}", "time": date, "dirty": False}
        (folder / f"{number:04}.json").write_text(json.dumps({**document, "commit_info": commit, "benchmarks": rows}))


def scale(_):
    """The peer is the least that any reader must do: parse the same files."""
    parse = (
        "import json, pathlib, sys\nfor file in pathlib.Path(sys.argv[1]).glob('*.json'): json.loads(file.read_bytes())"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for runs in (100, 1000):
            folder = Path(scratch, str(runs))
            folder.mkdir()
            save_runs(folder, runs)
            outputs = [f"-o{scratch}/history.{suffix}" for suffix in ("html", "md", "json")]
            started = time.perf_counter()
            process = subprocess.Popen(
                [*ACCELBENCH, "history", folder, *outputs], cwd=scratch, stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - started, status
            assert status == 0
            _, parsing = timed([sys.executable, "-c", parse, folder], scratch)
            found = json.loads(Path(scratch, "history.json").read_text())
            print(
                f"{runs} runs of 200 cases: {seconds:.1f} s, {seconds / parsing:.1f} times what parsing them takes; "
                f"{usage.ru_maxrss / 1024:.0f} MiB; {len(found['steps'])} steps for the 20 planted, "
                f"{len(found['creep'])} creep; a page of {Path(scratch, 'history.html').stat().st_size / 2**20:.1f} MiB"
            )
            shutil.rmtree(folder)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (planted, steps, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--at-most", type=int, help="Stop after so many more runs.")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "planted-culprits.jsonl"))
    parser.add_argument("--asv", help="Search with this asv command instead, from an environment of its own.")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
