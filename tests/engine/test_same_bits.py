"""A request's result depends on neither its neighbours, chunks, preemption, caching nor threads."""

import random

import pytest
import torch
from vllm import SamplingParams

from cpu_backend.kernels import team
from tests.engine.support import (
    Generation,
    engine,
    errors,
    reference_logprobs,
    token_prompts,
    two_cpus,
)
from tests.models import small

CONTEXT, STEP, OUTPUT = 2304, 700, 24
MODELS = {
    "dense": ("qwen3", {}),
    "sliding window": ("gemma3_text", {"sliding_window": 600}),
    "MoE": ("qwen3_moe", {}),
    "MLA": ("deepseek_v3", {}),
    "delta net": ("qwen3_next", {"linear_value_head_dim": 80}),
    "Mamba2": ("falcon_h1", {}),
}
FORMATS = (None, "cpu_int8", "cpu_int4")
CASES = [
    pytest.param(
        kind, quantization, marks=[] if quantization == FORMATS[n % 3] else pytest.mark.full
    )
    for n, kind in enumerate(MODELS)
    for quantization in FORMATS
]


def requests():
    """Prompts and their options. Outputs cross the cuts of attention at 512 and at 2,048."""
    longest, second, third, *short = token_prompts([2040, 1300, 500, 40, 1])
    # The fourth is cached but for its last token, and the others share a part of a prompt.
    prompts = [longest, second, third, longest[:1025], longest[:1700] + short[0], *short, longest]
    return [
        (
            prompt,
            {
                "temperature": number % 2,
                "seed": number,
                "prompt_logprobs": 1 if number == 2 else None,
            },
        )
        for number, prompt in enumerate(prompts)
    ]


def submit(llm, name, prompt, options):
    params = SamplingParams(
        max_tokens=OUTPUT, ignore_eos=True, logprobs=3, detokenize=False, **options
    )
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params)


def bits(result):
    return list(result.outputs[0].token_ids), result.outputs[0].logprobs, result.prompt_logprobs


def each_alone(llm):
    results = []
    for prompt, options in requests():
        assert llm.reset_prefix_cache()
        submit(llm, "alone", prompt, options)
        while llm.llm_engine.has_unfinished_requests():
            results += [each for each in llm.llm_engine.step() if each.finished]
    return results


def all_mixed(llm, seed, set_threads):
    """Requests arrive at random. Each step has its own token budget and thread count."""
    generator = random.Random(seed)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    waiting, results, steps = list(enumerate(requests())), {}, 0
    assert llm.reset_prefix_cache()
    while waiting or llm.llm_engine.has_unfinished_requests():
        if waiting and generator.random() < 0.4:
            number, request = waiting.pop(0)
            submit(llm, str(number), *request)
        scheduler.max_num_scheduled_tokens = generator.choice([1, 2, 7, 33, 130, 515, STEP])
        set_threads(generator.randint(1, 5))
        results |= {int(each.request_id): each for each in llm.llm_engine.step() if each.finished}
        if (steps := steps + 1) == 25:  # This preempts all that are running.
            assert llm.reset_prefix_cache(reset_running_requests=True)
    return [results[number] for number in sorted(results)]


def set_threads(count):
    torch.set_num_threads(count)
    team.configure([0] * count)
    assert len(team.thread_ids()) == count


def free_the_threads(worker):
    worker.resources.release()
    worker.resources.restore_threads = lambda: None


def start(model, env=None, **options):
    sizes = {"max_model_len": CONTEXT, "max_num_batched_tokens": STEP}
    return engine(model, env, **{**small.OPTIONS, **sizes, "disable_log_stats": False, **options})


def long_model(folder, kind):
    model_type, overrides = MODELS[kind]
    return small.small_model(folder, model_type, max_position_embeddings=CONTEXT, **overrides)


def require_the_same_bits(llm, threads=set_threads):
    alone = each_alone(llm)
    for seed in (0, 1):
        mixed = all_mixed(llm, seed, threads)
        assert list(map(bits, mixed)) == list(map(bits, alone))
    metrics = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    assert metrics["vllm:num_preemptions"] > 0 and metrics["vllm:prefix_cache_hits"] > 0
    return alone


@pytest.mark.parametrize(("kind", "quantization"), CASES)
def test_by_default(tmp_path, kind, quantization):
    with start(long_model(tmp_path, kind), dtype="bfloat16", quantization=quantization) as llm:
        llm.collective_rpc(free_the_threads)
        require_the_same_bits(llm)


@pytest.mark.parametrize("kind", ["dense", pytest.param("sliding window", marks=pytest.mark.full)])
def test_long_contexts_match_transformers(tmp_path, kind):
    with start(model := long_model(tmp_path, kind)) as llm:
        results = all_mixed(llm, 0, lambda _: None)
    generations = []
    for result in results:
        tokens, logprobs, _ = bits(result)
        own = [each[token].logprob for token, each in zip(tokens, logprobs, strict=True)]
        generations.append(Generation(result.prompt_token_ids, tokens, own))
    assert errors(generations, reference_logprobs(model, generations)).max() < small.TOLERANCE


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Mamba2", {"mamba_ssm_cache_dtype": "bfloat16"}),
        pytest.param("dense", {"kv_cache_dtype": "fp8"}, marks=pytest.mark.full),
    ],
)
def test_with_vllms_switch(tmp_path, kind, options):
    exact = {"VLLM_BATCH_INVARIANT": "1"}
    with start(long_model(tmp_path, kind), exact, dtype="bfloat16", **options) as llm:
        llm.collective_rpc(free_the_threads)
        require_the_same_bits(llm)


@two_cpus
@pytest.mark.full
@pytest.mark.parametrize("over_gloo", [False, True], ids=["shared memory", "gloo"])
def test_on_two_ranks(tmp_path, monkeypatch, over_gloo):
    if over_gloo:
        monkeypatch.setattr("cpu_backend.plugin.distributed.shm.open_segment", lambda group: None)
    with start(long_model(tmp_path, "dense"), dtype="bfloat16", tensor_parallel_size=2) as llm:
        require_the_same_bits(llm, threads=lambda _: None)
