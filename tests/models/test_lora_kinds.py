"""Adapters of other models than dense decoders, against peft."""

import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from vllm.lora.request import LoRARequest

from tests.engine.support import GPT2, engine, two_cpus
from tests.models import small
from tests.models.adapters import GREEDY, edit, errors_against, errors_of, make_adapter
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


STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("model_type", "layers", "settings"),
    [
        ("qwen3_moe", ["q_proj"], STACKS),
        ("gpt_oss", ["v_proj"], STACKS),
        ("mixtral", ["q_proj"], {"target_parameters": ["experts.gate_up_proj"]}),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"], {}),
        ("qwen3_5_text", ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj"], {}),
        ("granitemoehybrid", ["in_proj", "q_proj"], {}),
        ("lfm2", ["in_proj", "out_proj"], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_experts_latent_attention_and_recurrent_layers(tmp_path, model_type, layers, settings):
    base = small.small_model(tmp_path / "base", model_type)
    pair = [make_adapter(base, tmp_path / str(n), n, layers, **settings) for n in (1, 2)]
    with engine(base, enable_lora=True, max_loras=2, **small.OPTIONS) as llm:
        assert small.native_share(llm) > 0.9
        assert errors_of(llm, base, pair).max() < small.TOLERANCE


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_cpus)])
def test_an_adapter_with_a_pair_for_each_expert(tmp_path, ranks):
    """transformers 4 had a layer for each expert, and peft a pair of matrices for each layer."""
    base = small.small_model(tmp_path / "base", "qwen3_moe", num_experts=8)
    stacked = make_adapter(base, tmp_path / "stacked", 1, ["q_proj"], **STACKS)
    shutil.copytree(stacked.lora_path, tmp_path / "apart")
    apart = LoRARequest("apart", 2, str(tmp_path / "apart"))

    def take_apart(tensors):
        for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))
            parts = ("gate_proj", "up_proj") if "base_layer" in name else ("down_proj",)
            for expert in range(8):
                for part, rows in zip(parts, b[:, expert::8].chunk(len(parts)), strict=True):
                    layer = f"{name.partition('.experts.')[0]}.experts.{expert}.{part}"
                    tensors[f"{layer}.lora_A.weight"] = a.chunk(8)[expert].clone()
                    tensors[f"{layer}.lora_B.weight"] = rows.contiguous()

    edit(apart, take_apart, target_parameters=None)
    with engine(base, enable_lora=True, tensor_parallel_size=ranks, **small.OPTIONS) as llm:
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, GREEDY, lora_request=apart)
        edit(
            apart,
            lambda tensors: tensors.update(
                {k.replace(".7.", ".8."): tensors.pop(k) for k in [*tensors]}
            ),
        )
        with pytest.raises(Exception, match=r"experts\.8\.down_proj"):
            llm.llm_engine.add_lora(LoRARequest("nine", 3, apart.lora_path))
    assert errors_against(base, stacked.lora_path, result).max() < small.TOLERANCE
