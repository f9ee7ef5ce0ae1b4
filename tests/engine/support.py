"""Engines, small models, and transformers as the reference for their log-probabilities."""

import contextlib
import gc
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine.hub import download
from tests.engine.servers import server as server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
TINY_VOCAB = 500
two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two ranks need two CPUs")

_TINY = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"intermediate_size": 200, "num_key_value_heads": 2, "head_dim": 24}
_WINDOWED = {
    **_GROUPED,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 24,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "bloom": {},
    "gemma2": _WINDOWED,
    "gemma3": _WINDOWED,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 200},
    "opt": {"ffn_dim": 200, "word_embed_proj_dim": 96},
}


@dataclass(frozen=True)
class Generation:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def inspecting_models_here() -> contextlib.AbstractContextManager[object]:
    """vLLM inspects each new architecture in a fresh interpreter, which costs a whole import."""
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run())


@contextlib.contextmanager
def engine(model: str, env: Mapping[str, str] | None = None, **options: Any) -> Iterator[Any]:
    """A `vllm.LLM` inside this process, which spares an import. Only one may be open at a time."""
    from vllm import LLM, envs
    from vllm.distributed import cleanup_dist_env_and_memory

    download(model)
    environ, cpus, threads = dict(os.environ), os.sched_getaffinity(0), torch.get_num_threads()
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})})
    if Path(model).is_dir() and '"float32"' in Path(model, "config.json").read_text():
        options.setdefault("dtype", "float32")  # On some CPUs, auto would choose bfloat16.
    # vLLM collects garbage seven times in an engine's life, at a second each if it walks all
    # imports. So what exists now stays frozen, and what the engine makes does not.
    gc.collect()
    gc.freeze()
    frozen_as_it_is = mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None)
    frozen_as_it_is.start()
    llm = None
    try:
        with inspecting_models_here():
            llm = LLM(model, **{"max_model_len": 512, "max_num_seqs": 16, **options})
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        else:
            cleanup_dist_env_and_memory()
        frozen_as_it_is.stop()
        envs.disable_envs_cache()
        os.environ.clear()
        os.environ.update(environ)
        torch.set_num_threads(threads)
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


def tiny_model(
    directory: Path, family: str, dtype: torch.dtype = torch.float32, **overrides: Any
) -> str:
    """Save a two-layer model with random weights and no tokenizer, and return its path."""
    model_type = "gemma3_text" if family == "gemma3" else family
    settings = {**_TINY, **_FAMILIES.get(family, _GROUPED), **overrides}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    # Freshly made models have unit norms, no biases and flat attention, which would hide faults.
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.to(dtype).save_pretrained(directory)
    return str(directory)


def token_prompts(lengths: Sequence[int], vocab: int = TINY_VOCAB) -> list[list[int]]:
    generator = random.Random(0)
    return [[generator.randrange(3, vocab) for _ in range(length)] for length in lengths]


def generate(llm: Any, prompts: Sequence[Sequence[int]], max_tokens: int = 8) -> list[Generation]:
    """Greedy continuations of all prompts, run as one batch."""
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    inputs = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
    generations = []
    for prompt, result in zip(prompts, llm.generate(inputs, params, use_tqdm=False), strict=True):
        output = result.outputs[0]
        steps = zip(output.token_ids, output.logprobs, strict=True)
        logprobs = [candidates[token].logprob for token, candidates in steps]
        assert len(logprobs) == max_tokens
        generations.append(Generation(list(prompt), list(output.token_ids), logprobs))
    return generations


def reference_logprobs(
    model: str, generations: Sequence[Generation], dtype: torch.dtype = torch.float32
) -> list[torch.Tensor]:
    """What transformers gives each generated token, after the same prompt and earlier tokens."""
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation="eager"
    )
    results = []
    for generation in generations:
        tokens = torch.tensor(generation.tokens)
        context = torch.tensor([generation.prompt + generation.tokens[:-1]])
        with torch.inference_mode():
            logits = reference(context, logits_to_keep=len(tokens)).logits
        logprobs = logits[0, -len(tokens) :].float().log_softmax(-1)
        results.append(logprobs[torch.arange(len(tokens)), tokens])
    return results


def errors(generations: Sequence[Generation], reference: Sequence[torch.Tensor]) -> torch.Tensor:
    """The absolute error of every generated token's log-probability."""
    ours = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])
    return (ours - torch.cat(list(reference))).abs()
