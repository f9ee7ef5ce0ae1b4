"""Small random models against transformers, chosen to reach every layer that we replace."""

import pytest
import torch

from tests.engine.support import (
    engine,
    errors,
    generate,
    reference_logprobs,
    tiny_model,
    token_prompts,
)

PROMPTS = token_prompts([1, 31, 70])
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def case(name, family, config=None, marks=(), **options):
    return pytest.param(family, config or {}, options, id=name, marks=marks)


def worst_error(model, **options):
    with engine(model, skip_tokenizer_init=True, max_num_batched_tokens=48, **options) as llm:
        generations = generate(llm, PROMPTS)
    return errors(generations, reference_logprobs(model, generations)).max()


full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        case("head norms, untied head", "qwen3"),
        case("sliding window, soft caps", "gemma2", {"attn_logit_softcapping": 2.0}),
        case("alibi", "bloom"),
        case("scaled embedding in transformers", "gemma3", model_impl="transformers"),
        case("scaled rotary", "qwen3", {"rope_parameters": LLAMA3_ROPE}, full),
        case("biases", "qwen2", marks=full),
        case("window in every layer", "mistral", {"sliding_window": 40}, full),
        case("partial rotary, gelu", "gpt_neox", marks=full),
        case("relu, offset positions", "opt", marks=full),
        case("interleaved rotary", "cohere", {"logit_scale": 1.0}, full),
        case("fused checkpoint", "phi3", marks=full),
        case("float32 head", "qwen3", marks=full, hf_overrides={"head_dtype": "float32"}),
    ],
)
def test_family_matches_transformers(tmp_path, family, config, options):
    assert worst_error(tiny_model(tmp_path, family, **config), **options) < 1e-3


def test_float16_checkpoint(tmp_path):
    assert worst_error(tiny_model(tmp_path, "qwen3", torch.float16)) < 0.02
