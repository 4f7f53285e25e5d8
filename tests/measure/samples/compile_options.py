import pytest
import torch


def broken(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


@pytest.mark.accel(compile=["Max_Autotune", "reduce-overhead"], compile_options={"options": {"epilogue_fusion": False}})
def test_modes(accelbench, monkeypatch):
    told = []

    def compile_fx(graph, inputs, config_patches=None, **_):
        """Record what Inductor would be told, without waiting for it."""
        told.append(config_patches or {})
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    accelbench.compare({"a": broken, "b": broken}, torch.ones(4))
    assert len(told) == 4
    for settings in told:
        assert settings["triton.cudagraphs"]
        assert settings["epilogue_fusion"] is False
        assert settings.get("max_autotune", False) == (accelbench.case.compile == "max-autotune")


@pytest.mark.accel(compile=["eager", "aot_eager"], compile_options={"fullgraph": True})
def test_whole(accelbench):
    accelbench(lambda x: x.sin(), torch.ones(4))


@pytest.mark.accel(compile="aot_eager", compile_options={"fullgraph": True})
def test_broken(accelbench):
    accelbench(broken, torch.ones(4))


@pytest.mark.accel_budget(compile_time="1h")
def test_served_from_a_cache(accelbench):
    def served(graph, inputs):
        torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] += 1
        return graph.forward

    accelbench(torch.compile(lambda x: x.sin(), backend=served), torch.ones(4))
