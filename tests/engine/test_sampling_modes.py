"""Engine settings that change what the sampler does or reports."""

import math
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.support import SMOL, TINY_VOCAB, engine, tiny_model

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> str:
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(scope="module")
def logits(model: str) -> torch.Tensor:
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(model)(torch.tensor([PROMPT])).logits[0]


def run(llm: Any, prompt: list[int] = PROMPT, **options: Any) -> Any:
    from vllm import SamplingParams

    params = SamplingParams(**{"max_tokens": 1, "detokenize": False, **options})
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


def dense(reported: dict[int, Any]) -> torch.Tensor:
    return torch.tensor([reported[token].logprob for token in range(TINY_VOCAB)])


def test_processed_logprobs_and_sampling_masks(model: str, logits: torch.Tensor) -> None:
    modes = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    with engine(model, skip_tokenizer_init=True, max_logprobs=-1, **modes) as llm:
        output = run(llm, temperature=0.5, top_k=4, logit_bias={9: 20.0}, logprobs=-1).outputs[0]
    expected = logits[-1].clone()
    expected[9] += 20
    kept = expected.topk(4)
    expected = torch.full_like(expected, -math.inf).scatter(0, kept.indices, kept.values / 0.5)
    torch.testing.assert_close(dense(output.logprobs[0]), expected.log_softmax(0))
    assert output.sampling_mask.token_ids == [sorted(kept.indices.tolist())]


def test_raw_logits_traces_and_masked_tokens(
    model: str, logits: torch.Tensor, monkeypatch: pytest.MonkeyPatch
) -> None:
    # One row at a time, so that a prompt is scored in several pieces.
    monkeypatch.setattr("cpu_backend.plugin.sample.prompt_logprobs.LOGITS_BYTES", 1)
    best, second = logits[-1].topk(2).indices.tolist()
    modes = {"logprobs_mode": "raw_logits", "enable_trace_replay": True}
    modes["masked_token_ids"] = [best]
    with engine(model, skip_tokenizer_init=True, max_logprobs=-1, **modes) as llm:
        greedy = run(llm, temperature=0, prompt_logprobs=-1)
        traced = run(llm, max_tokens=3, trace_decode_token_ids=[11, 12, 13], logprobs=0).outputs[0]
    assert list(greedy.outputs[0].token_ids) == [second]
    scored = torch.stack([dense(position) for position in greedy.prompt_logprobs[1:]])
    torch.testing.assert_close(scored, logits[:-1])
    assert list(traced.token_ids) == [11, 12, 13]
    assert traced.logprobs[0][11].logprob == pytest.approx(logits[-1, 11].item(), abs=1e-4)


@pytest.mark.full
def test_a_thinking_budget_ends_the_reasoning() -> None:
    from vllm.config import ReasoningConfig

    markers = ReasoningConfig(reasoning_start_str="<reponame>", reasoning_end_str="<filename>")
    with engine(SMOL, reasoning_config=markers) as llm:
        start, end = llm.get_tokenizer().convert_tokens_to_ids(["<reponame>", "<filename>"])
        options = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
        output = run(llm, [504, start], thinking_token_budget=4, **options).outputs[0]
    assert list(output.token_ids).index(end) == 4
