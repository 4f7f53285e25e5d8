"""What shows only in processes of their own: the figures of several ranks, and a warning that torch gives once."""

import pytest


def test_ranks_that_do_different_work_share_the_worst_figures(run, sample):
    ran = run(sample("uneven_ranks")).passes(3)
    assert ran.figures("test_each_figure_is_the_worst_ranks")["peak_memory"] == 64 * 64 * 4


@pytest.mark.versions
@pytest.mark.cuda_build
def test_measuring_raises_no_warning_and_prints_nothing(run, sample):
    flags = "-sq", "-Werror", "--accel=cpu", "--accel-verify", "--accel-speedup", "--accel-profile=out"
    ran = run(sample("every_stage"), *flags, fresh=True).passes(18)
    assert ran.output.splitlines()[0] == "." * 18
