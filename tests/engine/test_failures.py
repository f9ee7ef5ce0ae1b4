"""A request with no sound answer fails alone, and one that asks for much pays alone."""

import math
import pickle

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, BertConfig, RobertaConfig
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.scheduler import Scheduler

from tests.engine.support import (
    GPT2,
    TINY_VOCAB,
    engine,
    errors,
    generate,
    reference_logprobs,
    tiny_model,
    token_prompts,
    two_cpus,
)

POISON = 2
"""A token whose embedding overflows."""
SOUND = token_prompts([150])[0]


class Counting(Scheduler):
    """A user's own scheduler. It notes how much the steps send to the frontend."""

    sent_bytes = 0

    def update_from_output(self, *step):
        outputs = super().update_from_output(*step)
        Counting.sent_bytes += len(pickle.dumps(outputs))
        return outputs


def run(llm, *requests):
    """Each request is a prompt and its options. They run as one batch."""
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    usual = {"max_tokens": 3, "temperature": 0, "detokenize": False, "ignore_eos": True}
    params = [SamplingParams(**usual | options) for _, options in requests]
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


def assert_failed(output, cause):
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])
    assert cause in output.stop_reason


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), "gpt2", tie_word_embeddings=False)
    broken = AutoModelForCausalLM.from_pretrained(folder)
    broken.transformer.wte.weight.data[POISON] = 3e38
    broken.save_pretrained(folder)
    return folder


class TestGenerating:
    @pytest.fixture(scope="class")
    def llm(self, model):
        options = {"max_logprobs": -1, "max_num_batched_tokens": 96, "scheduler_cls": Counting}
        with engine(model, skip_tokenizer_init=True, **options) as llm:
            yield llm

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"temperature": 1, "top_p": 0.9, "logprobs": 2},
            {"allowed_token_ids": [5], "repetition_penalty": 2},
            {"prompt_logprobs": 1},
        ],
        ids=str,
    )
    def test_logits_that_are_not_finite(self, llm, options):
        (alone,) = run(llm, (SOUND, {}))
        long = [POISON, *SOUND]
        *spoiled, beside = run(llm, ([5, POISON], options), (long, options), (SOUND, {}))
        for output in spoiled:
            assert_failed(output, "NaN or infinite")
        assert beside.token_ids == alone.token_ids

    def test_a_spoiled_prompt_leaves_nothing_in_the_prefix_cache(self, llm, model):
        llm.reset_prefix_cache()
        run(llm, ([*SOUND[:64], POISON, 5], {}))
        prompt = {"prompt_token_ids": SOUND}
        (result,) = llm.generate(prompt, SamplingParams(detokenize=False), use_tqdm=False)
        assert result.num_cached_tokens == 0
        answers = generate(llm, [SOUND])
        assert errors(answers, reference_logprobs(model, answers)).max() < 1e-3

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_options_that_rule_out_every_token(self, llm, temperature):
        options = {"allowed_token_ids": [99], "stop_token_ids": [99], "min_tokens": 3}
        options |= {"temperature": temperature, "logprobs": 1}
        failed, beside = run(llm, (SOUND, options), (SOUND, {"logprobs": 0}))
        assert_failed(failed, "rule out every token")
        assert len(beside.logprobs) == 3

    def test_a_bias_that_is_not_a_number(self, llm):
        with pytest.raises(Exception, match="logit_bias"):
            run(llm, (SOUND, {"logit_bias": {5: math.nan}}))

    def test_only_a_request_for_all_logprobs_gets_them(self, llm, model):
        def sent(*requests):
            Counting.sent_bytes = 0
            run(llm, *requests)
            return Counting.sent_bytes

        wide, narrow = (SOUND[:3], {"logprobs": -1}), [(SOUND[:3], {"logprobs": 1})] * 12
        assert 0 < sent(wide, *narrow) <= sent(wide) + sent(*narrow)
        widths = {-1: TINY_VOCAB, 0: 1, 3: 3}
        requests = [(SOUND[:9], {"logprobs": count}) for count in widths]
        *outputs, plain = run(llm, *requests, (SOUND[:9], {}))
        assert plain.logprobs is None
        ids = torch.tensor([SOUND[:9] + list(plain.token_ids[:-1])])
        expected = AutoModelForCausalLM.from_pretrained(model)(ids).logits[0, -3:].log_softmax(-1)
        for output, width in zip(outputs, widths.values(), strict=True):
            for ours, row in zip(output.logprobs, expected, strict=True):
                best = row.topk(width)
                reference = dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
                scores = {token: each.logprob for token, each in ours.items()}
                assert scores == pytest.approx(reference, abs=1e-3)


@pytest.mark.full
@two_cpus
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_failure_on_several_ranks(model, split):
    with engine(model, skip_tokenizer_init=True, max_num_batched_tokens=96, **{split: 2}) as llm:
        (alone,) = run(llm, (SOUND, {}))
        failed, beside = run(llm, ([POISON, *SOUND], {}), (SOUND, {"logprobs": 1}))
    assert_failed(failed, "NaN or infinite")
    assert beside.token_ids == alone.token_ids


def test_a_failure_among_drafts(model):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with engine(model, skip_tokenizer_init=True, speculative_config=ngram) as llm:
        forced = {"allowed_token_ids": [POISON], "max_tokens": 8, "logprobs": 0}
        repeats = {"allowed_token_ids": [5], "max_tokens": 8, "logprobs": 1}
        failed, beside = run(llm, ([5, 6], forced), ([5] * 6, repeats))
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [POISON])
    assert (list(beside.token_ids), len(beside.logprobs)) == ([5] * 8, 8)


def test_activations_that_overflow_float16(tmp_path):
    large = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, "qwen3"))
    for projection in ("up_proj", "gate_proj"):
        getattr(large.model.layers[0].mlp, projection).weight.data *= 1000
    large.save_pretrained(tmp_path)
    with engine(
        str(tmp_path), skip_tokenizer_init=True, dtype="float16", enforce_eager=True
    ) as llm:
        assert_failed(run(llm, (SOUND, {}))[0], "--dtype bfloat16")


def test_a_float32_embedder_stays_float32_and_a_spoiled_vector_fails(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    reference = AutoModel.from_config(BertConfig(vocab_size=500, num_hidden_layers=2, **sizes))
    reference.encoder.layer[0].intermediate.dense.weight.data *= 3e5  # Its sums pass 65,504.
    reference.embeddings.word_embeddings.weight.data[POISON] = 3e38
    reference.eval().save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path)
    prompts = [SOUND[:9], [5, POISON], SOUND[9:20]]
    with engine(str(tmp_path), dtype="auto", enforce_eager=True) as llm:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        for types in (3, [1, 2, 3], ["a", "b"]):
            params = PoolingParams(extra_kwargs={"compressed_token_type_ids": types})
            with pytest.raises(VLLMValidationError, match="two token positions"):
                llm.embed(inputs[:1], pooling_params=params, use_tqdm=False)
        before, failed, after = llm.embed(inputs, use_tqdm=False)
    for result in (before, after):
        expected = reference(torch.tensor([result.prompt_token_ids])).last_hidden_state[0, 0]
        ours = torch.tensor(result.outputs.embedding)
        assert math.isclose(torch.cosine_similarity(ours, expected, 0).item(), 1, abs_tol=1e-4)
    assert "NaN or infinite" in failed.error.message
    assert failed.outputs.embedding == []


def test_a_text_longer_than_robertas_positions(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = RobertaConfig(vocab_size=500, num_hidden_layers=1, max_position_embeddings=66, **sizes)
    config.position_embedding_type = "absolute"
    AutoModel.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path)
    with engine(str(tmp_path), max_model_len=None) as llm:
        inputs = [{"prompt_token_ids": SOUND[:length]} for length in (65, 64)]
        failed, longest = llm.embed(inputs, use_tqdm=False)
    assert "--max-model-len 64" in failed.error.message
    assert len(longest.outputs.embedding) == 64


@pytest.mark.parametrize("family", ["gpt2", pytest.param("opt", marks=pytest.mark.full)])
def test_a_context_that_was_allowed_past_the_position_table(tmp_path, family):
    model = tiny_model(tmp_path, family, max_position_embeddings=64)
    allowing = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with engine(model, allowing, skip_tokenizer_init=True) as llm:
        failed, cut, beside = run(llm, (SOUND, {}), (SOUND[:63], {}), (SOUND[:9], {}))
    assert_failed(failed, "--max-model-len 64")
    assert (cut.finish_reason, len(cut.token_ids)) == ("error", 2)
    assert beside.finish_reason == "length"
