"""Drafts change no bit of an answer, for any family and whatever else the request asks for."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from cpu_backend.plugin.spec_decode import proposer
from tests.engine.support import engine, token_prompts, two_cpus
from tests.models import media, small
from tests.models.test_vision import QWEN_PROMPT, make_qwen
from tests.spec_decode.support import OFF, counts, drafter_of

pytestmark = pytest.mark.usefixtures("cheap_drafts", "copies_small_models")
full = pytest.mark.full
OPTIONS = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2},
    # No long text of the two letters escapes these.
    {"stop": ["aaa", "aba", "abb", "bbb"], "min_tokens": 19, "allowed_token_ids": ["a", "b"]},
    {"structured_outputs": StructuredOutputsParams(regex=r"(red fox, |old dog, ){5}[a-z]{9}")},
    # These repeat themselves, so that their own text drafts.
    {"allowed_token_ids": ["F", "G"], "prompt_logprobs": 1},
]


def with_tokenizer(folder):
    """One token for each byte, and pairs of letters for the rest of the vocabulary."""
    letters = "abcdefghijklmnop"
    pairs = [(first, second) for first in letters for second in letters][:253]
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += ["".join(pair) for pair in pairs]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, pairs))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return folder


def answers(llm, prompts, adapters):
    """Requests arrive at random, steps vary in size, and all are preempted once."""
    generator, core = random.Random(0), llm.llm_engine
    scheduler, waiting, results = core.engine_core.engine_core.scheduler, [], {}
    for number, (prompt, own) in enumerate(zip(prompts, OPTIONS, strict=True)):
        own = {"temperature": 0, "seed": 0, "max_tokens": 70, "logprobs": 2, **own}
        if "allowed_token_ids" in own:
            own["allowed_token_ids"] = llm.get_tokenizer().convert_tokens_to_ids(
                own["allowed_token_ids"]
            )
        waiting.append(
            (str(number), prompt, SamplingParams(**own), adapters[number % len(adapters)])
        )
    steps = 0
    while waiting or core.has_unfinished_requests():
        if waiting and generator.random() < 0.5:
            *request, adapter = waiting.pop(0)
            core.add_request(*request, lora_request=adapter)
        scheduler.max_num_scheduled_tokens = generator.choice([2, 7, 33, 96, 96])
        results |= {each.request_id: each for each in core.step() if each.finished}
        if (steps := steps + 1) == 20:
            assert llm.reset_prefix_cache(reset_running_requests=True)
    # What they have left in the prefix cache must be right too.
    again = [
        {"prompt_token_ids": [*each.prompt_token_ids, *each.outputs[0].token_ids, 5]}
        for _, each in sorted(results.items())
        if "prompt_token_ids" in prompts[int(each.request_id)]
    ]
    later = llm.generate(
        again, SamplingParams(temperature=0, max_tokens=2, logprobs=2), use_tqdm=False
    )
    every = [each for _, each in sorted(results.items())] + later
    return [
        (list(out.token_ids), out.text, out.logprobs, out.stop_reason, each.prompt_logprobs)
        for each in every
        for out in each.outputs
    ]


def require_the_same_bits(model, first=None, adapters=(None,), drafter="4-bit copy", **options):
    prompts = [{"prompt_token_ids": each} for each in token_prompts([150, 60, 1, 31, 9, 120])]
    prompts[0] = first or prompts[0]
    options = {**small.OPTIONS, "skip_tokenizer_init": False, "dtype": "bfloat16", **options}
    asked = options.pop("speculative_config", None)
    with engine(model, OFF, **options) as llm:
        expected = answers(llm, prompts, adapters)
    with engine(model, disable_log_stats=False, speculative_config=asked, **options) as llm:
        assert drafter in drafter_of(llm)
        actual = answers(llm, prompts, adapters)
        drafted, accepted = counts(llm)
        assert {each.name: each for each in llm.get_metrics()}["vllm:num_preemptions"].value > 0
    assert actual == expected
    assert expected[3][3] in OPTIONS[3]["stop"]
    assert 20 < accepted < drafted
    return accepted


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_next",
        *(
            pytest.param(each, marks=full)
            for each in ("qwen3", "gemma3_text", "qwen3_moe", "deepseek_v3")
        ),
        *(pytest.param(each, marks=full) for each in ("falcon_h1", "mamba2", "jamba", "lfm2")),
    ],
)
def test_each_family(tmp_path, model_type):
    assert require_the_same_bits(with_tokenizer(small.small_model(tmp_path, model_type))) > 100


@full
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {"kv_cache_dtype": "int8_per_token_head"}),
        ("qwen3_next", {"enable_prefix_caching": False}),
        ("falcon_h1", {"quantization": "cpu_int4", "drafter": "own text"}),
        pytest.param("qwen3_next", {"tensor_parallel_size": 2}, marks=two_cpus),
    ],
    ids=["int8 cache", "no prefix cache", "cpu_int4", "two ranks"],
)
def test_other_flags(tmp_path, model_type, options):
    require_the_same_bits(with_tokenizer(small.small_model(tmp_path, model_type)), **options)


def test_a_search_that_rests(tmp_path, monkeypatch):
    monkeypatch.setattr(proposer, "_SEARCH_SHARE", 1e-9)
    monkeypatch.setattr(proposer, "_LONGEST_REST", 2)
    model = with_tokenizer(small.small_model(tmp_path, "falcon_h1"))
    require_the_same_bits(model, drafter="own text", quantization="cpu_int8")


@full
def test_lora(tmp_path):
    model = with_tokenizer(small.small_model(tmp_path / "base", "qwen3"))
    torch.manual_seed(0)
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    tuned.save_pretrained(tmp_path / "adapter")
    adapter = LoRARequest("tuned", 1, str(tmp_path / "adapter"))
    assert require_the_same_bits(model, adapters=(adapter, None), enable_lora=True) > 100


@full
def test_vision(tmp_path):
    prompt = {"prompt": QWEN_PROMPT, "multi_modal_data": {"image": media.picture()}}
    require_the_same_bits(make_qwen(tmp_path), prompt, max_num_batched_tokens=512)
