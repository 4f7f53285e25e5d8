"""The HTML report, in a real browser."""

import base64
import re

import pytest
from documents import HOSTILE, entry, gate, save
from selenium.webdriver.common.by import By

from pytest_accelbench import cli
from pytest_accelbench.report import sweeps
from pytest_accelbench.report.cells import printable
from pytest_accelbench.report.runs import read_run


def test_the_page_draws_sorts_and_filters(browser, tmp_path):
    source = save(
        tmp_path / "run.json",
        entry("a.py::test_a[64]", 900e-6, {"n": 64}, gate=gate("unchanged", 0.0), peak_memory=2**20),
        entry("a.py::test_a[256]", 2e-3, {"n": 256}, gate=gate("regressed", 0.2), peak_memory=2**11),
        entry("a.py::test_a[1024]", 10e-3, {"n": 1024}, gate=gate("inconclusive", 0.04)),
        entry(HOSTILE, 1.5, gate=gate("improved", -0.3, base=HOSTILE)),
    )
    assert cli.main(["report", source, "-o", str(tmp_path / "report.html")]) == 0
    browser.get((tmp_path / "report.html").as_uri())

    def found(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    def names(table):
        return [each.text for each in found(f"{table} .case") if each.is_displayed()]

    def sort(title):
        next(each for each in found("#figures th button") if each.text == title).click()
        return names("#figures")

    small, middle, large, odd = "test_a[64]", "test_a[256]", "test_a[1024]", printable(HOSTILE)
    assert browser.title == "accelbench: Failed: 1 regressed, 1 inconclusive, 1 improved, 1 unchanged"
    assert names(".verdicts") == [middle, large, odd, small]
    edges = "return arguments[0].map(each => each.getBoundingClientRect()).map(box => [box.left, box.right])"
    (threshold, _), *_ = browser.execute_script(edges, found(".threshold"))
    sides = [(low > threshold, high > threshold) for low, high in browser.execute_script(edges, found(".interval"))]
    assert sides == [(True, True), (False, True), (False, False), (False, False)]
    assert len(found(".samples svg")) == 4
    (chart,) = found("img")
    assert chart.get_property("naturalWidth") > 0

    assert sort("time") == [small, middle, large, odd]
    assert sort("time") == [odd, large, middle, small]
    assert sort("peak memory")[:2] == [middle, small]
    found("#filter")[0].send_keys("Regressed a.py")
    assert names(".verdicts") == names("#figures") == [middle]

    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (
            [{"mode": mode, "device": "cpu", "n": n} for mode in ("fwd", "bwd") for n in (2, 4)],
            [("n", {"fwd": [2, 4], "bwd": [2, 4]})],
        ),
        ([{"shape": [2, 3]}, {"shape": [4, 5]}], [("shape", {"": [6, 20]})]),
        ([{"m": 2, "k": 3}, {"m": 4, "k": 5}], [("m × k", {"": [6, 20]})]),
        ([{"shape": [2, 3]}, {"shape": [3, 2]}], []),
        ([{"causal": True}, {"causal": False}], []),
    ],
)
def test_sweeps_are_found(params, expected):
    run = read_run({"benchmarks": [entry(f"a.py::test_a[{at}]", params=each) for at, each in enumerate(params)]})
    found = [(it.axis, {label: list(points) for label, points in it.lines}) for it in sweeps.find([run])]
    assert found == expected


@pytest.mark.parametrize("times", [(1.1e-3, 1.9e-3), (1e-3, 1.001e-3), (1e-3, 1e-3), (1e-6, 10)])
def test_a_chart_has_three_ticks_with_labels_that_differ(times):
    rows = [entry(f"a.py::test_a[{n}]", time, {"n": n}, interval=[time, time]) for n, time in enumerate(times, 1)]
    (sweep,) = sweeps.find([read_run({"benchmarks": rows})])
    image = base64.b64decode(sweeps.chart(sweep).partition(",")[2]).decode()
    labels = re.findall(r">([\d.]+ [num]?s)<", image)
    assert len(set(labels)) == len(labels) >= 3


def test_the_labels_of_sizes_that_lie_close_do_not_overlap():
    rows = [entry(f"a.py::test_a[{n}]", 1e-3, {"n": n}) for n in (2**14, 2**20, 2**20 + 2**18, 2**23)]
    (sweep,) = sweeps.find([read_run({"benchmarks": rows})])
    image = base64.b64decode(sweeps.chart(sweep).partition(",")[2]).decode()
    assert re.findall(r">([\d.]+M?)<", image) == ["16384", "1.05M", "8.39M"]


def test_the_page_has_the_speedups_the_roofline_and_tracked_figures(browser, tmp_path):
    roof = {"peak_gbps": 10, "gbps": 1, "bytes": 10**6, "mode": "fwd", "compile": "inductor", "threads": 2}
    product = {"peak_tflops": 0.1, "tflops": 0.05, "flops": 5 * 10**7, "peak_dtype": "float32", "bound": "compute"}
    faster = {"speedup": 2, "speedup_interval": [1.9, 2.1], "over_eager": True, "share_of_peak": 0.5}
    source = save(
        tmp_path / "run.json",
        *(
            entry(f"a.py::test_a[{n}]", 1e-3, {"n": n}, **roof, **product, **faster, tracked={HOSTILE: {"value": -n}})
            for n in (1, 2)
        ),
        entry(HOSTILE, **roof, bound="memory", flags=["in cache"]),
    )
    assert cli.main(["report", source, "-o", str(tmp_path / "report.html")]) == 0
    browser.get((tmp_path / "report.html").as_uri())

    def texts(selector):
        return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]

    assert texts(".speedups td")[:3] == ["inductor over eager (cpu, fwd)", "2", "2.00x (1.90x to 2.10x)"]
    assert texts(".roofline li") == ["test_a[1] 50% compute", "test_a[2] 50% compute", f"{printable(HOSTILE)} in cache"]
    assert printable(HOSTILE) in texts("#figures th")
    assert [each.get_property("naturalWidth") > 0 for each in browser.find_elements(By.CSS_SELECTOR, "img")] == [
        True
    ] * 4
    assert browser.get_log("browser") == []
