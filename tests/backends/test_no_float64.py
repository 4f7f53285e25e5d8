"""A device that, like MPS, has no float64."""


def test_the_reference_is_still_judged_in_float64(run, sample, fakedev):
    run(sample("no_float64"), *fakedev, "--benchmark-disable", fresh=True).passes(1)
