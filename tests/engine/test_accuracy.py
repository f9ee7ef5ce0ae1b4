"""Log-probabilities of real checkpoints against transformers."""

import pydoc_data.topics

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.support import GPT2, SMOL, engine, errors, generate, reference_logprobs

# Steps of 48 tokens and blocks of 32: prompts end before, on and after both kinds of edge, and the
# generated tokens cross more of them.
STEP = 48
LENGTHS = (1, 27, 32, 33, 48, 49, 95, 130)
NEW_TOKENS = 8


def prompts(model):
    tokens = AutoTokenizer.from_pretrained(model)(pydoc_data.topics.topics["import"][:3500])
    return [tokens.input_ids[40 * i :][:length] for i, length in enumerate(LENGTHS)]


def run(model, new_tokens=NEW_TOKENS, **options):
    with engine(model, max_num_batched_tokens=STEP, block_size=32, **options) as llm:
        first = generate(llm, prompts(model), new_tokens)
        return first + generate(llm, prompts(model)[-1:], new_tokens)  # From the prefix cache.


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_float32_matches_transformers(model):
    generations = run(model, dtype="float32")
    assert errors(generations, reference_logprobs(model, generations)).max() < 1e-3


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_bfloat16_is_no_worse_than_transformers(model):
    generations = run(model, dtype="bfloat16")
    exact = reference_logprobs(model, generations)
    rounded = reference_logprobs(model, generations, torch.bfloat16)
    theirs = (torch.cat(rounded) - torch.cat(exact)).abs()
    ours = errors(generations, exact)
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize(
    ("quantization", "limit"),
    [("cpu_int8", 0.045), ("cpu_int4", 0.25)],
)
def test_quantized_model_stays_close_to_transformers(quantization, limit):
    # Each variant rounds its way to other tokens. With few of them, the mean moves by a sixth.
    generations = run(SMOL, new_tokens=64, quantization=quantization)
    assert errors(generations, reference_logprobs(SMOL, generations)).mean() < limit
