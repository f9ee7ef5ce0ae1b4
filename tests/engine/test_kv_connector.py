"""Prompts' KV blocks in files: the same answer, or a miss."""

import contextlib
import json
import shutil
import sys

import pytest
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.config import KVTransferConfig

from tests.engine.servers import process
from tests.engine.support import (
    engine,
    errors,
    generate,
    reference_logprobs,
    tiny_model,
    token_prompts,
    two_cpus,
)

(PROMPT,) = token_prompts([300])
WHOLE_BLOCKS = 256


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3")


def transfer(folder):
    extra = {"shared_storage_path": str(folder)}
    return {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


@contextlib.contextmanager
def connected(model, folder, **options):
    """The prompt takes four steps."""
    options |= {"kv_transfer_config": KVTransferConfig(**transfer(folder))}
    with engine(model, skip_tokenizer_init=True, max_num_batched_tokens=96, **options) as llm:
        yield llm


def assert_right(llm, model):
    llm.reset_prefix_cache()
    answers = generate(llm, [PROMPT, PROMPT])
    assert errors(answers, reference_logprobs(model, answers)).max() < 1e-3


def loaded_tokens(llm, params=None, **request):
    llm.reset_prefix_cache()
    params = SamplingParams(max_tokens=1, detokenize=False, **params or {})
    (result,) = llm.generate({"prompt_token_ids": PROMPT, **request}, params, use_tqdm=False)
    return result.num_cached_tokens


def stamps(folder):
    return {file: file.stat().st_ino for file in folder.glob("*/*.safetensors")}


def test_a_prompt_longer_than_a_step_and_damage_to_its_files(model, tmp_path):
    with connected(model, tmp_path) as llm:
        assert_right(llm, model)
        written = stamps(tmp_path)
        assert_right(llm, model)
        assert loaded_tokens(llm) == WHOLE_BLOCKS
        assert stamps(tmp_path) == written, "sound files were taken for damaged"

        first, second = written
        sound = first.read_bytes()
        for damage in (
            lambda: shutil.copy(second, first),
            lambda: first.write_bytes(sound[:-100]),
            lambda: first.write_bytes(sound[:-100] + bytes(100)),
            first.unlink,
        ):
            damage()
            assert_right(llm, model)
            assert first.read_bytes()[-100:] == sound[-100:]

        assert loaded_tokens(llm, cache_salt="another tenant") == 0
        assert loaded_tokens(llm, {"prompt_logprobs": 0}) == 0
    written = stamps(tmp_path)
    with connected(model, tmp_path) as llm:
        assert_right(llm, model)
    assert stamps(tmp_path) == written, "a restart could not use the files"


def test_files_of_another_block_size_or_other_weights(tmp_path):
    model, folder = tiny_model(tmp_path / "model", "qwen3"), tmp_path / "blocks"
    for block_size in (64, 128):
        with connected(model, folder, block_size=block_size) as llm:
            assert_right(llm, model)
    tuned = AutoModelForCausalLM.from_pretrained(model)
    tuned.model.layers[0].self_attn.v_proj.weight.data *= -1
    tuned.save_pretrained(model)
    with connected(model, folder, block_size=128) as llm:
        assert_right(llm, model)


@pytest.mark.full
@two_cpus
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_has_files_of_its_own(model, tmp_path, split):
    with connected(model, tmp_path, **{split: 2}) as llm:
        assert_right(llm, model)
        written = stamps(tmp_path)
        assert_right(llm, model)
        assert stamps(tmp_path) == written
        min(written).unlink()
        assert_right(llm, model)


@pytest.mark.full
def test_files_of_another_kernel_variant(model, tmp_path):
    script = (
        "import json, sys, vllm\n"
        "model, transfer, prompt = json.loads(sys.argv[1])\n"
        "llm = vllm.LLM(model, skip_tokenizer_init=True, dtype='float32',\n"
        "    kv_transfer_config=vllm.config.KVTransferConfig(**transfer))\n"
        "llm.generate({'prompt_token_ids': prompt}, vllm.SamplingParams(detokenize=False))\n"
    )
    command = [sys.executable, "-c", script, json.dumps([model, transfer(tmp_path), PROMPT])]
    with process(command, {"CPU_BACKEND_ISA": "generic"}) as (child, log):
        assert child.wait(600) == 0, log.read_text()
    assert stamps(tmp_path)
    with connected(model, tmp_path) as llm:
        assert_right(llm, model)
