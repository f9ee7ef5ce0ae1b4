"""Adapters made with peft, and peft as the reference for them."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.models import small

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)


def make_adapter(base, folder, number, targets, save_tables=False, **settings):
    """`number` is its id and its seed."""
    torch.manual_seed(number)
    config = LoraConfig(r=4 + number % 3 * 4, lora_alpha=8, target_modules=targets, **settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=save_tables)
    return LoRARequest(folder.name, number, str(folder))


def edit(adapter, change=lambda tensors: None, **settings):
    weights = Path(adapter.lora_path, "adapter_model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    change(tensors)
    save_file(tensors, weights)
    config = weights.with_name("adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def errors_against(base, folder, result):
    model = AutoModelForCausalLM.from_pretrained(base)
    model = PeftModel.from_pretrained(model, folder) if folder else model
    ids, ours = [*result.prompt_token_ids, *result.outputs[0].token_ids], result.outputs[0].logprobs
    with torch.inference_mode():
        theirs = model(torch.tensor([ids[:-1]])).logits[0, -len(ours) :].log_softmax(-1)
    steps = zip(ours, theirs, strict=True)
    return torch.stack([p.logprob - row[t] for step, row in steps for t, p in step.items()]).abs()


def errors_of(llm, base, adapters):
    """Of one batch with each adapter and with none."""
    prompts = [{"prompt_token_ids": small.PROMPTS[n % 3]} for n in range(1, len(adapters) + 2)]
    results = llm.generate(prompts, GREEDY, lora_request=[*adapters, None], use_tqdm=False)
    folders = [*(each.lora_path for each in adapters), None]
    pairs = zip(folders, results, strict=True)
    return torch.cat([errors_against(base, folder, result) for folder, result in pairs])
