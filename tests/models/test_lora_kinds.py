"""Adapters of models that do more than continue text, against peft."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from vllm.lora.request import LoRARequest

from tests.engine.support import GPT2, engine
from tests.models import small
from tests.models.adapters import GREEDY, edit
from tests.models.test_vision import qwen as qwen

pytestmark = pytest.mark.full
PROMPT = small.PROMPTS[1]


def trained(model, folder, number, untouched="nothing", **settings):
    model = get_peft_model(model, LoraConfig(r=4, **settings)).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and untouched not in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([PROMPT]))[0][0]
    return LoRARequest(folder.name, number, str(folder)), logits


def test_a_classifier_whose_adapter_brings_its_own_head(tmp_path):
    kind, base = transformers.AutoModelForSequenceClassification, tmp_path / "base"
    kind.from_config(
        small.small_config("bert", num_labels=3, initializer_range=0.1)
    ).save_pretrained(base)
    settings = {"task_type": "SEQ_CLS", "target_modules": ["query", "intermediate.dense"]}
    adapter, logits = trained(kind.from_pretrained(base), tmp_path / "adapter", 1, **settings)
    with engine(str(base), skip_tokenizer_init=True, enable_lora=True) as llm:
        (result,) = llm.classify({"prompt_token_ids": PROMPT}, lora_request=adapter)
        assert result.outputs.probs == pytest.approx(logits.softmax(-1).tolist(), abs=1e-4)
        edit(
            adapter, lambda tensors: tensors["base_model.model.classifier.weight"].fill_(torch.nan)
        )
        with pytest.raises(ValueError, match=r"NaN .*classifier\.weight"):
            llm.llm_engine.add_lora(LoRARequest("spoilt", 2, adapter.lora_path))


def test_an_embedder_whose_adapter_names_no_head(tmp_path):
    kind, base = transformers.AutoModel, tmp_path / "base"
    kind.from_config(small.small_config("bert", initializer_range=0.1)).save_pretrained(base)
    layers = ["query", "value", "dense"]
    adapter, states = trained(kind.from_pretrained(base), tmp_path / "a", 1, target_modules=layers)
    with engine(str(base), tokenizer=GPT2, enable_lora=True) as llm:
        (result,) = llm.embed({"prompt_token_ids": PROMPT}, lora_request=adapter)
    expected = states[0] / states[0].norm()
    assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_tower_must_be_as_it_was(qwen, tmp_path):
    load = transformers.AutoModelForImageTextToText.from_pretrained
    settings = {"target_modules": "all-linear"}
    text, logits = trained(load(qwen), tmp_path / "text", 1, untouched="visual", **settings)
    both, _ = trained(load(qwen), tmp_path / "both", 2, **settings)
    with engine(qwen, enable_lora=True, enforce_eager=True) as llm:
        with pytest.raises(ValueError, match=r"visual.*only the language model"):
            llm.llm_engine.add_lora(both)
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, GREEDY, lora_request=text)
    for token, ours in result.outputs[0].logprobs[0].items():
        assert abs(ours.logprob - logits[-1].log_softmax(-1)[token]) < small.TOLERANCE
