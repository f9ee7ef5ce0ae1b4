"""Replayed and eager engines agree through everything that a scheduler does to a batch."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.engine.support import (
    TINY_VOCAB,
    Generation,
    engine,
    errors,
    reference_logprobs,
    tiny_model,
    token_prompts,
)

BLOCK = 32
STEP = 48
# Prompts end before, at and after the edges of blocks and steps, and outputs cross more of them.
PROMPT_LENGTHS = (1, BLOCK - 1, BLOCK, BLOCK + 1, STEP, STEP + 1, 2 * BLOCK, 100, 5, 2)
OUTPUT_LENGTHS = (70, 40, 3, 66, 20, 50, 34, 30, 1, 64)


class CallCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(str(op))
        return op(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Run:
    generations: list[Generation]
    chunk_calls: list[str]
    """PyTorch calls in a step that mixes decoding with a chunk of a prompt."""
    decode_calls: list[str]

    def logprobs(self) -> list[torch.Tensor]:
        return [torch.tensor(generation.logprobs) for generation in self.generations]


def sharp_model(directory: Path, family: str, **overrides: Any) -> str:
    """A random model whose logits spread widely, so that a small fault moves its logprobs."""
    path = tiny_model(directory, family, **overrides)
    model = AutoModelForCausalLM.from_pretrained(path)
    tokens = torch.tensor(token_prompts([STEP]))
    with torch.no_grad():
        model.get_output_embeddings().weight *= 2.5 / model(tokens).logits.std(-1).mean()
        assert model(tokens).logits.std(-1).mean() > 2
    model.save_pretrained(path)
    return path


def script() -> list[tuple[list[int], list[int]]]:
    """Prompts with the outputs forced on them, so that all engines score the same tokens."""
    prompts = token_prompts(PROMPT_LENGTHS)
    longest = max(prompts, key=len)
    prompts[8:8] = [longest[: 2 * BLOCK + 1], longest[: BLOCK + 9]]
    generator = random.Random(1)
    return [
        (prompt, [generator.randrange(3, TINY_VOCAB) for _ in range(length)])
        for prompt, length in zip(prompts, (*OUTPUT_LENGTHS, 12, 45), strict=True)
    ]


def submit(llm: Any, name: str, prompt: list[int], **options: Any) -> None:
    from vllm import SamplingParams

    params = SamplingParams(ignore_eos=True, detokenize=False, **options)
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params)


def play(llm: Any) -> list[Generation]:
    """Requests arrive while others run, in a cache too small for them all."""
    requests = script()
    waiting = list(enumerate(requests))
    finished, batch_sizes = {}, set()
    while waiting or llm.llm_engine.has_unfinished_requests():
        if waiting:
            index, (prompt, forced) = waiting.pop(0)
            options = {"max_tokens": len(forced), "trace_decode_token_ids": forced}
            submit(llm, str(index), prompt, logprobs=0, **options)
        results = llm.llm_engine.step()
        batch_sizes.add(len(results))
        finished.update({int(each.request_id): each for each in results if each.finished})

    counters = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    assert counters["vllm:num_preemptions"] > 0
    assert any(result.num_cached_tokens for result in finished.values())
    assert batch_sizes >= {1, 2, 3, 4, 5}
    generations = []
    for index, (prompt, forced) in enumerate(requests):
        steps = zip(forced, finished[index].outputs[0].logprobs, strict=True)
        generations.append(Generation(prompt, forced, [top[token].logprob for token, top in steps]))
    return generations


def calls_in_next_step(llm: Any) -> list[str]:
    with CallCounter() as counter:
        llm.llm_engine.step()
    return counter.calls


@torch.inference_mode()
def meet_each_number_of_logits(worker: Any) -> None:
    """The first step with a number makes a view for it, and that of drafts depends on the clock."""
    for count in range(1, 2 * (1 + worker.vllm_config.num_speculative_tokens) + 1):  # Two requests.
        worker.model_runner.graph.head([0] * count)


def run(model: str, dtype: str, eager: bool, cache_groups: int = 1, **options: Any) -> Run:
    with engine(
        model,
        dtype=dtype,
        enforce_eager=eager,
        skip_tokenizer_init=True,
        enable_trace_replay=True,
        disable_log_stats=False,
        block_size=BLOCK,
        max_model_len=5 * BLOCK,
        max_num_batched_tokens=STEP,
        num_gpu_blocks_override=12 * cache_groups,
        **options,
    ) as llm:
        generations = play(llm)
        llm.collective_rpc(meet_each_number_of_logits)
        submit(llm, "short", [3], max_tokens=9, temperature=0)
        submit(llm, "long", [4] * (2 * STEP + 3), max_tokens=9, top_k=20, top_p=0.9)
        llm.llm_engine.step()
        chunk_calls = calls_in_next_step(llm)
        llm.llm_engine.step()
        llm.llm_engine.step()
        return Run(generations, chunk_calls, calls_in_next_step(llm))


def both_ways(directory: Path, family: str, dtype: str) -> tuple[Run, Run, list[torch.Tensor]]:
    model = sharp_model(directory, family)
    groups = 2 if family == "gemma3" else 1
    replayed, eager = (run(model, dtype, eager, groups) for eager in (False, True))
    # Without these a silent fall back to eager would pass.
    assert replayed.decode_calls == replayed.chunk_calls == []
    assert len(eager.decode_calls) > 50
    return replayed, eager, reference_logprobs(model, eager.generations)


FAMILIES = ["llama", "qwen3", "gemma3", "gpt2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_replay_matches_eager(tmp_path: Path, family: str) -> None:
    replayed, eager, reference = both_ways(tmp_path, family, "float32")
    assert errors(replayed.generations, eager.logprobs()).max() < 1e-4
    assert errors(replayed.generations, reference).max() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_replay_is_as_close_to_the_reference_as_eager(tmp_path: Path, family: str) -> None:
    replayed, eager, reference = both_ways(tmp_path, family, "bfloat16")
    replay_error, eager_error = (errors(each.generations, reference) for each in (replayed, eager))
    assert replay_error.mean() <= eager_error.mean()


def test_longrope_is_replayed_with_its_long_factors(tmp_path: Path) -> None:
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 8.0}
    rope |= {"original_max_position_embeddings": 2 * BLOCK}
    rope |= dict.fromkeys(("short_factor", "long_factor"), [4.0] * 12)
    model = sharp_model(tmp_path, "llama", max_position_embeddings=16 * BLOCK, rope_parameters=rope)
    replayed = run(model, "float32", False, model_impl="transformers")
    reference = reference_logprobs(model, replayed.generations)
    assert errors(replayed.generations, reference).max() < 1e-3


def test_even_the_smallest_steps_are_replayed_and_profiled(tmp_path: Path) -> None:
    smallest = {"max_num_seqs": 1, "max_num_batched_tokens": 2}
    with engine(tiny_model(tmp_path, "qwen3"), skip_tokenizer_init=True, **smallest) as llm:
        llm.collective_rpc("start_op_profile")
        submit(llm, "only", [3, 4, 5], max_tokens=4)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
        (seconds,) = llm.collective_rpc("stop_op_profile")
    assert "eager forward" not in seconds
    for part in ("matmul", "attention", "sampling"):
        assert sum(time for name, time in seconds.items() if part in name) > 0, seconds
