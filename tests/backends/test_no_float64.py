"""A device that, like MPS, has no float64."""


def test_the_reference_is_still_judged_in_float64(run, fakedev):
    source = """
        import fakedev
        def narrow(tensor, on_device=fakedev._on_device):
            if tensor.dtype == torch.float64: raise TypeError("the device has no float64")
            return on_device(tensor)
        fakedev._on_device = narrow
        # In float32 it gives 0. Without a judge, that would be taken for the truth.
        def lossy(x): return (x + 1e9) - 1e9
        @pytest.mark.accel(mode="fwd_bwd")
        def test_a(accelbench): accelbench.using(reference=lossy)(lambda x: x * 1, torch.ones(2))
    """
    run(source, *fakedev, "--benchmark-disable", fresh=True).passes(1)
