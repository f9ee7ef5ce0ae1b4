"""Prompt embeddings, and users' own logits processors."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tests.engine.support import engine
from tests.models import media, small

PROMPT = small.PROMPTS[2]


@pytest.mark.parametrize("model_type", ["qwen3", pytest.param("llama", marks=pytest.mark.full)])
def test_prompt_embeddings_match_beside_tokens(tmp_path, model_type):
    model = small.small_model(tmp_path, model_type)
    reference = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    embed, is_token = reference.get_input_embeddings(), torch.arange(len(PROMPT)) % 3 == 0
    own = embed(torch.tensor(PROMPT))
    soft = torch.randn_like(own) * own.std()
    mixed = {"prompt_token_ids": PROMPT, "prompt_is_token_ids": is_token.tolist()}
    cases = [
        ({"prompt_embeds": soft}, soft),
        ({"prompt_token_ids": PROMPT}, own),
        ({"prompt_embeds": soft, **mixed}, torch.where(is_token[:, None], own, soft)),
        ({"prompt_embeds": soft[:1]}, soft[:1]),
    ]
    with engine(model, enable_prompt_embeds=True, **small.OPTIONS) as llm:
        assert small.native_share(llm) > 0.9
        for cached in (0, 128):
            results = media.greedy(llm, [prompt for prompt, _ in cases], 4)
            assert results[0].num_cached_tokens == cached
            for result, (_, start) in zip(results, cases, strict=True):
                (output,) = result.outputs
                inputs = torch.cat((start, embed(torch.tensor(output.token_ids[:-1]))))
                logits = reference(inputs_embeds=inputs[None]).logits
                assert media.worst_error(output, logits) < small.TOLERANCE
        with pytest.raises((VLLMValidationError, ValueError), match="128"):
            llm.generate({"prompt_embeds": torch.zeros(3, 64)})
        spoiled, beside = media.greedy(llm, [{"prompt_embeds": soft * torch.nan}, cases[1][0]], 4)
    assert spoiled.outputs[0].finish_reason == "error"
    assert beside.outputs[0].token_ids == results[1].outputs[0].token_ids


class CountOn(LogitsProcessor):
    """Adds the request's `step` to its last token."""

    rows = 0

    def __init__(self, vllm_config, req_states):
        self.states, self.steps = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.steps[req_idx] = int((sampling_params.extra_args or {}).get("step", 0))
        return bool(self.steps[req_idx])

    def apply(self, logits, ctx):
        result = torch.full_like(logits, -torch.inf)
        for row, index in enumerate(ctx.expanded_idx_mapping.tolist()):
            last = self.states.all_token_ids.gpu[index, self.states.total_len.gpu[index] - 1]
            assert last == ctx.input_ids[row]
            result[row, last + self.steps[index]] = 0
            CountOn.rows += 1
        return result


@pytest.mark.parametrize("installed", [False, True])
def test_a_logits_processor_serves_only_its_requests_and_fails_only_those(
    tmp_path, monkeypatch, installed
):
    options = {"logits_processors": [CountOn]}
    if installed:
        (package := tmp_path / "mine-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
        entry = f"[vllm.logits_processors]\nmine = {__name__}:CountOn\n"
        (package / "entry_points.txt").write_text(entry)
        monkeypatch.syspath_prepend(tmp_path)
        options = {}
    monkeypatch.setattr(CountOn, "rows", 0)
    steps = (7, 0, 10_000, "seven")
    greedy = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
    params = [SamplingParams(extra_args={"step": step}, **greedy) for step in steps]
    with engine(small.small_model(tmp_path / "model", "qwen3"), **small.OPTIONS, **options) as llm:
        results = llm.generate([{"prompt_token_ids": [5, 10]}] * len(steps), params)
    counted, plain, *failed = (each.outputs[0] for each in results)
    assert list(counted.token_ids) == [17, 24, 31]
    assert (len(plain.token_ids), CountOn.rows) == (3, 3)
    assert all("CountOn failed" in each.stop_reason for each in failed)
