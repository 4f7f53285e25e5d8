"""The HTML report, in a real browser."""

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
