"""`--kv-cache-dtype` of 8 bits in a live engine, with prompts cut across steps and reused."""

import pytest

from tests.engine.support import SMOL, engine, errors, generate, reference_logprobs
from tests.models import small

full = pytest.mark.full
CACHE_BYTES = 64 << 20
# Keys and values of 30 layers and 3 heads of 64, in 16 bits.
PLAIN_TOKENS = CACHE_BYTES / (2 * 30 * 3 * 64 * 2)


@pytest.mark.parametrize(
    ("dtype", "most_error"),
    [
        pytest.param("int8_per_token_head", 0.05, marks=full),
        ("fp8", 0.12),
        pytest.param("fp8_e5m2", 0.25, marks=full),
    ],
)
def test_it_holds_more_and_stays_close(dtype, most_error):
    options = {"kv_cache_memory_bytes": CACHE_BYTES, "max_num_batched_tokens": 96}
    with engine(SMOL, kv_cache_dtype=dtype, **options) as llm:
        prompt = llm.get_tokenizer().encode(pytest.raises.__doc__)[:150]
        first, again = (generate(llm, [prompt, prompt[:9]], 16) for _ in range(2))
        cache = llm.llm_engine.vllm_config.cache_config
        held = cache.num_gpu_blocks * cache.block_size
        (hit,) = llm.generate({"prompt_token_ids": prompt}, use_tqdm=False)
    assert held >= 1.8 * PLAIN_TOKENS
    assert hit.num_cached_tokens == 128
    both = first + again
    assert errors(both, reference_logprobs(SMOL, both)).mean() < most_error


@full
@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_next", "deepseek_v3"])
def test_with_windows_recurrent_states_and_latent_attention(tmp_path, model_type):
    model = small.small_model(tmp_path, model_type)
    with engine(model, kv_cache_dtype="int8_per_token_head", **small.OPTIONS) as llm:
        assert 1e-4 < small.errors_of(llm, model).mean() < 0.05
