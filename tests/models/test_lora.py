"""Adapters made with peft, against peft."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest

from cpu_backend.plugin import lora
from tests.engine.support import engine
from tests.models import small

TARGETS = {
    1: ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    2: ["v_proj", "up_proj"],
    3: ["q_proj", "lm_head", "embed_tokens"],
}
OPTIONS = {**small.OPTIONS, "enable_lora": True, "max_loras": 3, "max_cpu_loras": 3}
# vLLM 0.34 always adapts the head. 0.35 does so on request, and then scores no prompts.
SCORES_PROMPTS = not hasattr(EngineArgs, "enable_lora_embedding_modules")
OPTIONS |= {} if SCORES_PROMPTS else {"enable_lora_embedding_modules": True}


def make_adapter(base, folder, number, targets):
    torch.manual_seed(number)
    config = LoraConfig(r=4 * number, lora_alpha=8, target_modules=targets)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(folder.name, number, str(folder))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small.small_model(tmp_path_factory.mktemp("base"), "qwen3")


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [make_adapter(base, folder / f"a{n}", n, names) for n, names in TARGETS.items()]


def errors_of(llm, base, adapters):
    """Of one batch with each adapter and with none."""
    prompts = [{"prompt_token_ids": small.PROMPTS[n % 3]} for n in range(1, len(adapters) + 2)]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
    params.prompt_logprobs = 0 if SCORES_PROMPTS else None
    requests, errors = [*adapters, None], []
    results = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    for request, result in zip(requests, results, strict=True):
        model = AutoModelForCausalLM.from_pretrained(base)
        model = PeftModel.from_pretrained(model, request.lora_path) if request else model
        ids = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        ours = [*(result.prompt_logprobs or [])[1:], *result.outputs[0].logprobs]
        with torch.inference_mode():
            theirs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        for step, row in zip(ours, theirs[-len(ours) :], strict=True):
            errors += [each.logprob - row[token] for token, each in step.items()]
    return torch.stack(errors).abs()


class TestOneEngine:
    @pytest.fixture(scope="class")
    def llm(self, base):
        with engine(base, **OPTIONS) as running:
            yield running

    def test_different_adapters_share_a_replayed_batch(self, llm, base, adapters):
        assert small.native_share(llm) > 0.9
        assert errors_of(llm, base, adapters).max() < small.TOLERANCE

    def test_add_pin_list_and_remove(self, llm, base, adapters, tmp_path):
        core = llm.llm_engine
        for number in core.list_loras():
            assert core.remove_lora(number)
        assert all(map(core.add_lora, adapters)) and core.pin_lora(1)
        assert core.add_lora(make_adapter(base, tmp_path / "a4", 4, ["o_proj"]))
        assert core.list_loras() == {1, 3, 4}
        assert errors_of(llm, base, adapters[::-1]).max() < small.TOLERANCE

    def test_a_mismatched_adapter_fails_only_its_request(self, llm, base, adapters, tmp_path):
        other = small.small_model(tmp_path / "other", "qwen3", hidden_size=64)
        misfit = make_adapter(other, tmp_path / "misfit", 1, ["q_proj"])
        with pytest.raises(ValueError, match="misfit was made for another model"):
            errors_of(llm, base, [LoRARequest("misfit", 9, misfit.lora_path)])
        assert errors_of(llm, base, adapters[:1]).max() < small.TOLERANCE

    def test_eager_steps_match_and_not_with_a_broken_op(self, llm, base, adapters, monkeypatch):
        llm.collective_rpc(lambda worker: worker.model_runner.forget_recording())
        assert errors_of(llm, base, adapters).max() < small.TOLERANCE
        adapt = lora.adapt
        monkeypatch.setattr(
            lora, "adapt", lambda o, x, ids, *more: adapt(o, x, ids.clamp(max=1), *more)
        )
        assert errors_of(llm, base, adapters).max() > 10 * small.TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "limit"), [({"quantization": "cpu_int8"}, 0.1), ({"tensor_parallel_size": 2}, 1e-3)]
)
def test_over_a_quantized_or_sharded_base(base, adapters, options, limit):
    with engine(base, **OPTIONS, **options) as llm:
        assert errors_of(llm, base, adapters).mean() < limit
