"""The number of threads, as an axis."""

import pytest
import torch


@pytest.mark.versions
@pytest.mark.accel(threads=[1, 3])
def test_a_case_runs_and_compiles_with_its_threads(accelbench, request):
    measured = accelbench(torch.get_num_threads)
    assert request.node.name.endswith(f"-t{measured.output}]")
    assert measured.output == measured.threads == accelbench.case.threads
    assert torch.compiler.config.cache_key_tag.endswith(f"threads-{measured.threads}")


def test_every_row_has_its_threads(run, sample):
    before = torch.get_num_threads()
    ran = run(sample("threads")).passes(3)
    assert {name: ran.figures(name)["threads"] for name in ran.rows} == {
        "test_named[cpu-fwd-fp32-eager-t1]": 1,
        "test_named[cpu-fwd-fp32-eager-t3]": 3,
        "test_plain[cpu-fwd-fp32-eager]": before,
    }


def test_the_flag_narrows_the_axis_for_that_run_alone(run, sample):
    before = torch.get_num_threads()
    ran = run(sample("threads"), "--accel-threads=3").passes(2)
    assert list(ran.rows) == ["test_named[cpu-fwd-fp32-eager-t3]", "test_plain[cpu-fwd-fp32-eager-t3]"]
    assert "torch used 3 threads" in ran.output
    assert torch.get_num_threads() == before


def test_zero_threads_are_refused(run, sample):
    run(sample("threads"), "--accel-threads=0").refuses("0' is not a number of threads; choose from 1 to")
