"""Every sampling option through a live engine, against the logits of transformers."""

import json
import math
from collections.abc import Iterator
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM, generation

from tests.engine.support import SMOL, engine

PROMPT = [504, 3575, 282, 4649, 314]
CHUNK = 32
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def llm() -> Iterator[Any]:
    with engine(SMOL, dtype="float32", max_num_batched_tokens=CHUNK) as running:
        yield running


@pytest.fixture(scope="module")
def reference() -> Any:
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    @torch.inference_mode()
    def logits(tokens: list[int]) -> torch.Tensor:
        return model(torch.tensor([tokens])).logits[0]

    return logits


def run(llm: Any, *options: dict[str, Any], prompt: list[int] = PROMPT) -> list[Any]:
    """One batch with a request for each set of options, which are greedy unless they say so."""
    from vllm import SamplingParams

    params = [SamplingParams(**{"temperature": 0, "max_tokens": 8, **each}) for each in options]
    return llm.generate([{"prompt_token_ids": prompt}] * len(params), params, use_tqdm=False)


def tokens_of(llm: Any, *options: dict[str, Any], prompt: list[int] = PROMPT) -> list[list[int]]:
    return [list(result.outputs[0].token_ids) for result in run(llm, *options, prompt=prompt)]


def step_logits(reference: Any, tokens: list[int], prompt: list[int] = PROMPT) -> torch.Tensor:
    return reference(prompt + tokens[:-1])[len(prompt) - 1 :].clone()


def test_greedy_and_filters_that_leave_one_token_agree(llm: Any, reference: Any) -> None:
    hot = {"temperature": 2}
    greedy, *filtered = tokens_of(
        llm, {}, {**hot, "top_k": 1}, {**hot, "top_p": 1e-300}, {**hot, "min_p": 1}
    )
    assert greedy == step_logits(reference, greedy).argmax(-1).tolist()
    assert filtered == [greedy] * 3


def test_a_seed_fixes_the_output_whatever_else_runs(llm: Any) -> None:
    seeded = {"temperature": 1.5, "seed": 7, "ignore_eos": True}
    unseeded = {**seeded, "seed": None}
    (alone,) = tokens_of(llm, seeded)
    other, first, _, again, second = tokens_of(
        llm, {**seeded, "seed": 8}, unseeded, {"max_tokens": 3, "logprobs": 2}, seeded, unseeded
    )
    assert again == alone
    assert len({tuple(each) for each in (alone, other, first, second)}) == 4


def test_filters_bound_what_is_drawn(llm: Any, reference: Any) -> None:
    warpers = {
        ("top_k", 3): generation.TopKLogitsWarper(3),
        ("top_p", 0.3): generation.TopPLogitsWarper(0.3),
        ("min_p", 0.4): generation.MinPLogitsWarper(0.4),
    }
    base = {"temperature": 1.5, "seed": 1, "max_tokens": 16, "ignore_eos": True}
    outputs = tokens_of(llm, *({**base, name: value} for name, value in warpers))
    for tokens, warper in zip(outputs, warpers.values(), strict=True):
        logits = step_logits(reference, tokens)
        assert warper(None, logits / 1.5)[range(16), tokens].isfinite().all()
        assert tokens != logits.argmax(-1).tolist()


def test_penalties(llm: Any, reference: Any) -> None:
    prompt = [504, 2644, 2643, 30] * 3
    cases = [(1.0, 0, 0), (1.8, 0, 0), (1.0, 2, 0), (1.0, 0, -2), (0.9, -0.5, 2)]
    names = ("repetition_penalty", "frequency_penalty", "presence_penalty")
    options = [
        {"max_tokens": 24, "ignore_eos": True, **dict(zip(names, case, strict=True))}
        for case in cases
    ]
    outputs = tokens_of(llm, *options, prompt=prompt)
    assert outputs[0] not in outputs[1:3]
    for tokens, (repetition, frequency, presence) in zip(outputs, cases, strict=True):
        repeat = generation.RepetitionPenaltyLogitsProcessor(repetition)
        for step, logits in enumerate(step_logits(reference, tokens, prompt)):
            logits = repeat(torch.tensor([prompt + tokens[:step]]), logits[None])[0]
            counts = torch.tensor(tokens[:step], dtype=torch.long).bincount(minlength=len(logits))
            assert tokens[step] == (logits - frequency * counts - presence * (counts > 0)).argmax()


def test_bias_and_allowed_tokens_of_any_number(llm: Any, reference: Any) -> None:
    many = list(range(20000, 23000))
    biased, allowed, forced = tokens_of(
        llm,
        {"logit_bias": dict.fromkeys(many, 9.0)},
        {"allowed_token_ids": many},
        {"logit_bias": {77: 100.0}},
    )
    logits = step_logits(reference, biased)
    logits[:, many] += 9
    assert biased == logits.argmax(-1).tolist()
    assert set(biased) & set(many)
    assert allowed == (step_logits(reference, allowed)[:, many].argmax(-1) + many[0]).tolist()
    assert forced == [77] * 8


def test_bad_words_ban_only_their_last_token(llm: Any) -> None:
    (plain,) = tokens_of(llm, {})
    decode = llm.get_tokenizer().decode
    single, double = tokens_of(
        llm, {"bad_words": [decode(plain[:1])]}, {"bad_words": [decode(plain[:2])]}
    )
    assert plain[0] not in single
    assert double[0] == plain[0]
    assert double[1] != plain[1]


def test_min_tokens_delays_the_stop(llm: Any) -> None:
    end = llm.get_tokenizer().eos_token_id
    eager_to_stop = {"logit_bias": {end: 100.0}}
    at_once, delayed = tokens_of(llm, eager_to_stop, {**eager_to_stop, "min_tokens": 5})
    assert at_once == [end]
    assert delayed.index(end) == 5


def test_structured_output_beside_plain_requests(llm: Any) -> None:
    from vllm.sampling_params import StructuredOutputsParams

    properties = {"big": {"type": "boolean"}, "city": {"enum": ["Oslo", "Rome"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    choice = StructuredOutputsParams(choice=["red", "green"])
    plain, document, colour, short = run(
        llm,
        {},
        {"structured_outputs": StructuredOutputsParams(json=schema), "max_tokens": 60},
        {"structured_outputs": choice, "temperature": 2},
        {"structured_outputs": StructuredOutputsParams(choice=["a"]), "min_tokens": 6},
    )
    assert [list(plain.outputs[0].token_ids)] == tokens_of(llm, {})
    assert json.loads(document.outputs[0].text)["city"] in ("Oslo", "Rome")
    assert colour.outputs[0].text in ("red", "green")
    assert (short.outputs[0].text, short.outputs[0].finish_reason) == ("a", "stop")


def assert_scores(reported: dict[int, Any], expected: torch.Tensor, tokens: set[int]) -> None:
    assert set(reported) == tokens
    for token, entry in reported.items():
        assert entry.logprob == pytest.approx(expected[token].item(), abs=TOLERANCE)


def test_logprobs_are_those_of_the_model_before_any_option(llm: Any, reference: Any) -> None:
    named = [5, 40000, 9]
    options: list[dict[str, Any]] = [
        {},
        {"logprobs": 5, "temperature": 1.5, "top_k": 9, "seed": 3, "repetition_penalty": 2},
        {"logprobs": 0, "logit_bias": {314: 100.0}},
        {},
        {"logprob_token_ids": named},
        {"logprobs": 20, "max_tokens": 3},
    ]
    for option, result in zip(options, run(llm, *options), strict=True):
        output = result.outputs[0]
        if not option:
            assert output.logprobs is None
            continue
        tokens = list(output.token_ids)
        expected = step_logits(reference, tokens).log_softmax(-1)
        for token, reported, row in zip(tokens, output.logprobs, expected, strict=True):
            others = option.get("logprob_token_ids") or row.topk(option["logprobs"])[1].tolist()
            assert_scores(reported, row, {token, *others})
            near = (row - row[token]).abs() < TOLERANCE
            assert abs(reported[token].rank - (row >= row[token]).sum()) < near.sum()


@pytest.mark.parametrize("length", [1, CHUNK + 1, 2 * CHUNK + 9])
def test_prompt_logprobs_across_chunks(llm: Any, reference: Any, length: int) -> None:
    prompt = (PROMPT * 20)[:length]
    expected = reference(prompt).log_softmax(-1)
    options = [{"prompt_logprobs": 2}, {}, {"prompt_logprobs": 0}]
    top, plain, bare = run(llm, *options, prompt=prompt)
    assert plain.prompt_logprobs is None
    for result, count in ((top, 2), (bare, 0)):
        first, *rest = result.prompt_logprobs
        assert first is None
        for token, reported, row in zip(prompt[1:], rest, expected[:-1], strict=True):
            assert_scores(reported, row, {token, *row.topk(count)[1].tolist()})


def test_named_prompt_logprobs_from_a_start(llm: Any, reference: Any) -> None:
    prompt, start = list(range(1000, 1050)), 20
    named = [[position, 7, -1] for position in range(start, len(prompt) - 1)]
    option = {"prompt_logprob_token_ids": named, "prompt_logprob_start": start}
    (result,) = run(llm, option, prompt=prompt)
    expected = reference(prompt).log_softmax(-1)[start:-1].gather(1, torch.tensor(named).abs())
    expected[:, 2] = -math.inf
    scores = torch.tensor(result.prompt_token_id_logprobs)
    torch.testing.assert_close(scores, expected, atol=TOLERANCE, rtol=0)


def test_extreme_values_leave_the_engine_and_its_other_requests_alone(llm: Any) -> None:
    (plain,) = tokens_of(llm, {})
    extremes: list[dict[str, Any]] = [
        {"seed": 2**64 - 1},
        {"seed": -(2**63)},
        {"top_k": 2**63},
        {"temperature": 1e-9},
        {"min_p": 1e-300},
        {"repetition_penalty": 1e300},
        {"repetition_penalty": 1e-300, "top_p": 0.5},
        {"logit_bias": {6: math.inf, 7: -math.inf}},
        {"max_tokens": 2**40, "stop_token_ids": list(range(3, 131)), "allowed_token_ids": [9]},
        {"min_tokens": 8, "stop_token_ids": list(range(3, 131))},
    ]
    *outputs, beside = tokens_of(
        llm, *({"temperature": 1, "logprobs": 1, **each} for each in extremes), {}
    )
    assert all(outputs)
    assert beside == plain
