"""Speculative decoding in a live engine, against the same engine without it, and transformers."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from cpu_backend.errors import Refusal
from cpu_backend.kernels import pages
from cpu_backend.plugin.config.memory_plan import MemoryPlan
from tests.engine.support import GPT2, SMOL, engine, errors, generate, reference_logprobs
from tests.models import small
from tests.spec_decode.support import OFF, counts, drafter_of

pytestmark = pytest.mark.usefixtures("cheap_drafts")
full = pytest.mark.full
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
NGRAM["prompt_lookup_max"] = 3
TEXT = "Repeat this exactly.\nThe red fox ran. The red fox sat. The old dog ran. The red fox"
SCHEMA = {"type": "array", "items": {"enum": ["red fox", "old dog"]}, "minItems": 6, "maxItems": 6}
OPTIONS = [
    {},
    {"logprobs": 3},
    {"stop": ["dog"], "prompt_logprobs": 1, "logprobs": 1},
    {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logprobs": 0},
    {"bad_words": ["old dog"], "min_tokens": 12},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    {"structured_outputs": StructuredOutputsParams(json=SCHEMA), "max_tokens": 60},
    {"max_tokens": 2},
]


def answers(llm):
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 24, **each}) for each in OPTIONS]
    results = llm.generate([TEXT] * len(params), params, use_tqdm=False)
    return [result.outputs[0] for result in results]


def test_no_option_changes_its_output():
    with engine(SMOL, OFF) as llm:
        assert drafter_of(llm) == "none"
        expected = answers(llm)
    with engine(SMOL, disable_log_stats=False) as llm:
        assert drafter_of(llm) == "each request's own text"
        actual = answers(llm)
        drafted, accepted = counts(llm)
    assert 20 < accepted < drafted
    assert len(json.loads(actual[6].text)) == 6
    assert actual[2].stop_reason == "dog"
    for ours, plain in zip(actual, expected, strict=True):
        assert (ours.token_ids, ours.text) == (plain.token_ids, plain.text)
        assert ours.logprobs == plain.logprobs


def with_draft(folder, model_type="qwen3", **options):
    """An engine whose draft model is its target with some noise, and that target."""
    target = small.small_model(folder / "target", model_type)
    draft = shutil.copytree(target, folder / "draft")
    weights = load_file(draft / "model.safetensors")
    noisy = {
        name: each + 0.03 * each.std() * torch.randn_like(each) for name, each in weights.items()
    }
    save_file(noisy, draft / "model.safetensors", metadata={"format": "pt"})
    config = {"model": str(draft), "num_speculative_tokens": 3}
    options = {**small.OPTIONS, "disable_log_stats": False, **options}
    return engine(target, speculative_config=config, **options), target


def test_a_draft_model_keeps_greedy_output_and_the_distribution(tmp_path):
    running, target = with_draft(tmp_path, num_gpu_blocks_override=9, max_model_len=256)
    prompt, settings = small.PROMPTS[1][:-1], {"top_k": 3, "max_tokens": 4, "ignore_eos": True}
    with running as llm:
        assert small.errors_of(llm, target).max() < small.TOLERANCE
        # These outgrow the cache together, and the last ends at the longest length.
        greedy = generate(llm, [*small.PROMPTS, small.PROMPTS[2][::-1]], 106)
        drafted, accepted = counts(llm)
        assert 0.3 * drafted < accepted < drafted
        params = SamplingParams(n=1500, seed=0, detokenize=False, **settings)
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        assert counts(llm)[1] > accepted + 500
        assert {m.name: m for m in llm.get_metrics()}["vllm:num_preemptions"].value > 0
    assert errors(greedy, reference_logprobs(target, greedy)).max() < small.TOLERANCE
    reference = AutoModelForCausalLM.from_pretrained(target)

    @torch.inference_mode()
    def logits(tokens):
        return reference(torch.tensor([tokens])).logits[0]

    for each in greedy:
        assert logits(each.prompt + each.tokens[:-1])[-106:].argmax(-1).tolist() == each.tokens
    chances = {(): 1.0}
    for _ in range(3):
        tops = {start: logits([*prompt, *start])[-1].topk(3) for start in chances}
        chances = {
            (*start, int(token)): chances[start] * float(chance)
            for start, top in tops.items()
            for token, chance in zip(top.indices, top.values.double().softmax(0), strict=True)
        }
    seen = Counter(tuple(output.token_ids[:3]) for output in result.outputs)
    assert seen.keys() <= chances.keys()
    assert chisquare([seen[k] for k in chances], [1500 * p for p in chances.values()]).pvalue > 1e-3


def draft_cache_is_budgeted(worker):
    runner = worker.model_runner
    mappings = {cache.untyped_storage() for cache in runner.kv_caches}
    # Less the room for alignment.
    own = sum(each.nbytes() - pages.huge_page_size() for each in mappings)
    share = own / (own + runner.drafter._cache.nbytes)
    return share == pytest.approx(MemoryPlan.read(worker.vllm_config).target_share, rel=0.01)


@full
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gemma3_text", {}), ("qwen3_moe", {"enforce_eager": True})],
    ids=["windows", "eager experts"],
)
def test_other_models_draft_before_and_after_a_sleep(tmp_path, model_type, options):
    running, target = with_draft(tmp_path, model_type, **options)
    with running as llm:
        for level in (1, 2, 1):
            before = counts(llm)
            assert small.errors_of(llm, target).max() < small.TOLERANCE
            drafted, accepted = (now - then for now, then in zip(counts(llm), before, strict=True))
            assert accepted > 0.25 * drafted
            assert llm.collective_rpc(draft_cache_is_budgeted) == [True]
            llm.sleep(level)
            llm.wake_up()


@full
def test_ngram_on_two_ranks(tmp_path):
    model = small.small_model(tmp_path, "qwen3")
    options = {"tensor_parallel_size": 2, "disable_log_stats": False, **small.OPTIONS}
    with engine(model, speculative_config=NGRAM, **options) as llm:
        generations = generate(llm, small.PROMPTS, 100)
        assert counts(llm)[0] > 0
    assert errors(generations, reference_logprobs(model, generations)).max() < small.TOLERANCE


@full
def test_a_draft_model_on_two_ranks(tmp_path):
    running, target = with_draft(tmp_path, tensor_parallel_size=2)
    with running as llm:
        assert small.errors_of(llm, target).max() < small.TOLERANCE
        assert counts(llm)[1] > 0


@pytest.mark.usefixtures("copies_small_models")
def test_the_copy_is_stored_and_outlasts_a_sleep(tmp_path, monkeypatch):
    model = small.small_model(tmp_path, "qwen3")
    options = {**small.OPTIONS, "disable_log_stats": False}
    with engine(model, **options) as llm:
        first = generate(llm, small.PROMPTS[1:2], 24), counts(llm)
    with monkeypatch.context() as patched:
        patched.delattr("cpu_backend.plugin.artifacts.weights.requantize")
        patched.delattr("cpu_backend.replay.record")
        with engine(model, **options) as llm:
            assert (generate(llm, small.PROMPTS[1:2], 24), counts(llm)) == first
            patched.undo()
            for level in (1, 2):
                llm.sleep(level)
                llm.wake_up()
                before = counts(llm)[1]
                assert generate(llm, small.PROMPTS[1:2], 24) == first[0]
                assert counts(llm)[1] - before == first[1][1] > 8


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    draft = small.small_model(tmp_path, "qwen3")
    config = {"model": draft, "num_speculative_tokens": 2}
    with (
        pytest.raises(ValueError, match="same vocabulary"),
        engine(SMOL, speculative_config=config),
    ):
        pass
    settings = json.loads((tmp_path / "config.json").read_text()) | {"vocab_size": 49152}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path)
    with (
        pytest.raises(Refusal, match="another vocabulary"),
        engine(SMOL, speculative_config=config),
    ):
        pass
