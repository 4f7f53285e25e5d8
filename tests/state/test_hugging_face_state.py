"""Hugging Face's KV caches are placed and restored, although the plugin knows nothing about their classes."""

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def model(transformers):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).eval()


def decode(model, ids, cache):
    return model(ids, past_key_values=cache).logits


@pytest.mark.accel(precision="bf16", compile=["eager", "aot_eager"])
@pytest.mark.parametrize("static", [False, True])
def test_every_decode_step_finds_the_same_cache(accelbench, transformers, model, static):
    cache = transformers.StaticCache(config=model.config, max_cache_len=6) if static else transformers.DynamicCache()
    with torch.no_grad():
        decode(model, torch.randint(32, (2, 4)), cache)
    measured = accelbench.using(reference=decode)(decode, model, torch.randint(32, (2, 1)), cache)
    assert cache.get_seq_length() == 4
    assert measured.output.dtype == torch.bfloat16
    assert "varying" not in measured.flags


def test_generate_returns_what_a_direct_call_does(accelbench, model):
    ids, options = (
        torch.randint(32, (1, 4)),
        {"max_new_tokens": 2, "do_sample": False, "cache_implementation": "static"},
    )
    assert accelbench(model.generate, ids, **options).output.equal(model.generate(ids, **options))
