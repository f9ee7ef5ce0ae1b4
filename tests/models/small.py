"""Models with random weights, sharp enough that a wrong kernel shows in their log-probabilities."""

import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from vllm import SamplingParams

from tests.engine.support import token_prompts
from tests.models.catalogue import SETTINGS, SIZES

# With these options, prompts are cut across steps, and the longest crosses blocks and windows.
PROMPTS = token_prompts([1, 31, 150])
OPTIONS = {"skip_tokenizer_init": True, "max_num_batched_tokens": 96, "enable_prefix_caching": True}
TOLERANCE = 1e-3
LEAST_SPREAD = 2
MOST_KL = 0.004


def small_config(model_type: str, **overrides: Any) -> Any:
    kind = CONFIG_MAPPING[model_type]
    fields = inspect.signature(kind.__init__).parameters
    names = {name: kind.attribute_map.get(name, name) for name in SIZES}
    sizes = {own: SIZES[name] for name, own in names.items() if own in fields}
    return kind(**{**sizes, **SETTINGS.get(model_type, {}), **overrides})


@torch.no_grad()
def sharpen(model: Any) -> None:
    """New models have unit norms, no biases, flat attention and flat logits, which hide faults."""
    for name, tensor in model.eval().state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * (0.3 if "norm" in name else 0.08)
    head, ids = model.get_output_embeddings().weight, torch.tensor(PROMPTS[1:2])
    for _ in range(20):
        if model(input_ids=ids, use_cache=False).logits.std() > LEAST_SPREAD:
            return
        head *= 1.3
    raise AssertionError("The logits stay flat")


def small_model(directory: Path, model_type: str, **overrides: Any) -> str:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(small_config(model_type, **overrides))
    sharpen(model)
    model.save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def quantizable(model_type: str, **overrides: Any) -> Any:
    """Less sharp than the others, so that rounding activations to 8 bits does not upset it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(small_config(model_type, **overrides))
    for name, weight in model.named_parameters():
        weight += torch.randn_like(weight) * (0.2 if "norm" in name else 0.02)
    model.lm_head.weight *= 5
    return model


@torch.inference_mode()
def errors_of(llm: Any, model: str) -> torch.Tensor:
    """Against transformers: of new prompts, and of the same again, now from the prefix cache.

    The runners-up count too, since a sure token's log-probability is 0 whatever else is wrong.
    """
    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    errors = []
    for prompts, count in ((PROMPTS, 8), (PROMPTS[1:], 3)):
        params = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, logprobs=4, detokenize=False
        )
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        for result in llm.generate(inputs, params, use_tqdm=False):
            (output,) = result.outputs
            ids = torch.tensor([[*result.prompt_token_ids, *output.token_ids[:-1]]])
            rows = reference(ids, use_cache=False).logits[0, -count:].log_softmax(-1)
            for ours, row in zip(output.logprobs, rows, strict=True):
                errors += [each.logprob - row[token] for token, each in ours.items()]
    return torch.stack(errors).abs()


@torch.inference_mode()
def divergence(llm, plain):
    """Mean KL over a prompt that is cut across steps, and over the tokens decoded after it."""
    params = SamplingParams(
        temperature=0, max_tokens=8, logprobs=-1, prompt_logprobs=-1, detokenize=False
    )
    prompt = PROMPTS[-1]
    (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    ours = torch.tensor([[row[token].logprob for token in range(len(row))] for row in rows])
    reference = AutoModelForCausalLM.from_pretrained(
        plain, dtype=torch.float32, attn_implementation="eager"
    )
    logits = reference(
        torch.tensor([[*prompt, *result.outputs[0].token_ids[:-1]]]), use_cache=False
    ).logits[0]
    assert logits.std() > LEAST_SPREAD
    return (logits.softmax(-1) * (logits.log_softmax(-1) - ours)).sum(-1).mean()


def native_share(llm: Any) -> float:
    return min(llm.collective_rpc("native_share"))
