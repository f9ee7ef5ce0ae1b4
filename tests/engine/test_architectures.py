"""vLLM takes other paths on other CPUs, most of them into kernels that its wheel lacks.

Each test makes vLLM believe in such a CPU. Our own kernels stay those of this machine.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.support import (
    engine,
    errors,
    generate,
    reference_logprobs,
    tiny_model,
    token_prompts,
)

PROMPTS = token_prompts([1, 20])
full = pytest.mark.full


@pytest.fixture
def pretend(monkeypatch):
    from vllm.platforms.interface import CpuArchEnum, Platform

    def to_be(architecture, amx=False):
        monkeypatch.setattr(Platform, "get_cpu_architecture", lambda _: CpuArchEnum[architecture])
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)

    return to_be


def assert_filters_hold(llm, model):
    from vllm import SamplingParams

    prompt = PROMPTS[-1]
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt])).logits[0, -1]
    weights, ranking = logits.softmax(-1).sort(descending=True)
    # Halfway into the third token, of all tokens and then of the first five.
    mass = float(weights[:2].sum() + weights[2] / 2)
    both = {"top_k": 5, "top_p": mass / float(weights[:5].sum())}
    for options in ({"top_k": 3}, {"top_p": mass}, both):
        params = SamplingParams(n=48, max_tokens=1, seed=0, detokenize=False, **options)
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        assert {output.token_ids[0] for output in result.outputs} == set(ranking[:3].tolist())


@pytest.mark.parametrize(
    ("architecture", "family", "config"),
    [
        pytest.param("ARM", "gpt_neox", {"hidden_act": "gelu_pytorch_tanh"}, id="arm, tanh gelu"),
        pytest.param("POWERPC", "qwen3", {}, id="power, silu gate"),
        pytest.param("POWERPC", "gemma2", {}, id="power, gelu gate"),
        pytest.param("ARM", "gpt_neox", {}, id="arm, gelu", marks=full),
        pytest.param("POWERPC", "gpt2", {}, id="power, new gelu", marks=full),
        pytest.param("POWERPC", "llama", {}, id="power, llama", marks=full),
        pytest.param("S390X", "qwen3", {}, id="s390x", marks=full),
        pytest.param("RISCV", "qwen3", {}, id="riscv, whole prompts", marks=full),
    ],
)
def test_activations_and_sampling(pretend, tmp_path, architecture, family, config):
    pretend(architecture)
    model = tiny_model(tmp_path, family, **config)
    with engine(model, skip_tokenizer_init=True, dtype="float32") as llm:
        generations = generate(llm, PROMPTS)
        assert_filters_hold(llm, model)
    assert errors(generations, reference_logprobs(model, generations)).max() < 1e-3


@pytest.mark.parametrize("tied", [False, True])
def test_small_bfloat16_weights_on_an_amx_host(pretend, tmp_path, tied):
    from vllm.model_executor.layers.utils import check_cpu_sgl_kernel

    pretend("X86", amx=True)
    assert check_cpu_sgl_kernel(96, 96, torch.bfloat16), "vLLM would not pack these weights itself"
    model = tiny_model(tmp_path, "qwen3", torch.bfloat16, tie_word_embeddings=tied)
    for _ in ("from the checkpoint", "from the store"):
        with engine(model, skip_tokenizer_init=True) as llm:
            generations = generate(llm, PROMPTS)
        assert errors(generations, reference_logprobs(model, generations)).max() < 0.1


@pytest.mark.parametrize("architecture", ["ARM", "POWERPC", "S390X"])
def test_the_pretence_reaches_the_sampler_that_we_replace(pretend, architecture):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    pretend(architecture)
    with pytest.raises(AttributeError, match="cpu_topk"):
        apply_top_k_top_p(torch.randn(1, 8), torch.tensor([2]), None)
