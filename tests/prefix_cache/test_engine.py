"""Prompts that survive a restart: the same bits, or a miss."""

import contextlib
import errno
import threading

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from cpu_backend.errors import Refusal
from cpu_backend.plugin.prefix_cache import scheduler
from cpu_backend.plugin.runner.cache_pages import CachePages
from cpu_backend.plugin.spec_decode.head import Head
from cpu_backend.store.blocks import BlockFiles
from tests.engine.support import engine, tiny_model, token_prompts, two_cpus
from tests.models import media, small
from tests.models.adapters import make_adapter
from tests.models.test_vision import QWEN_PROMPT, make_qwen
from tests.spec_decode import heads
from tests.spec_decode.support import drafter_of

full = pytest.mark.full
PROMPT, OTHER = token_prompts([400, 400])
SIZE = "CPU_BACKEND_PREFIX_CACHE_SIZE"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3")


@contextlib.contextmanager
def started(model, folder, env=None, **options):
    env = {"CPU_BACKEND_CACHE_DIR": str(folder / "cache"), SIZE: "1GiB", **(env or {})}
    with engine(model, env, **{**small.OPTIONS, "block_size": 32, **options}) as llm:
        yield llm


def ask(llm, prompt=PROMPT, tokens=6, adapter=None, **more):
    """The tokens that were cached, and the answer."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=3)
    given = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt, **more}
    (result,) = llm.generate(given, params, lora_request=adapter, use_tqdm=False)
    return result.num_cached_tokens, (list(result.outputs[0].token_ids), result.outputs[0].logprobs)


def forget(llm):
    """All that is in memory, once the writer has caught up."""
    llm.llm_engine.step()
    llm.sleep()
    llm.wake_up()


def files_in(folder):
    """From the start of the last prompt on."""
    paths = (folder / "cache" / "prefixes").glob("?" * 64)
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def test_a_start_commits_memory_for_the_blocks_on_disk(model, tmp_path, monkeypatch):
    claims = []
    claim = CachePages.claim_blocks
    monkeypatch.setattr(
        CachePages, "claim_blocks", lambda *args: claims.append(args[1]) or claim(*args)
    )
    with started(model, tmp_path) as llm:
        assert not claims
        _, first = ask(llm)
        forget(llm)
    (tmp_path / "cache" / "prefixes" / ("0" * 64)).write_bytes(b"of another model")
    claims.clear()
    with started(model, tmp_path) as llm:
        assert claims == [set(range(len(PROMPT) // 32 + 1))]
        assert ask(llm) == (384, first)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_next", {}),
        ("deepseek_v3", {}),
        ("gemma3_text", {"dtype": "bfloat16"}),
        *(pytest.param(each, {}, marks=full) for each in ("falcon_h1", "mamba2", "jamba", "lfm2")),
        pytest.param("qwen3", {"kv_cache_dtype": "int8_per_token_head"}, marks=full),
        pytest.param("qwen3", {"enforce_eager": True}, marks=full),
        pytest.param("qwen3_next", {"tensor_parallel_size": 2}, marks=[full, two_cpus]),
        pytest.param("qwen3", {"pipeline_parallel_size": 2}, marks=[full, two_cpus]),
    ],
)
def test_after_a_restart_a_prompt_is_a_hit_with_the_same_bits(tmp_path, model_type, options):
    model = small.small_model(tmp_path / "model", model_type)
    with started(model, tmp_path, **options) as llm:
        cold, in_memory = ask(llm), ask(llm)
    with started(model, tmp_path, **options) as llm:
        assert ask(llm, OTHER)[0] == 0
        assert ask(llm) == in_memory
    assert cold[0] == 0 and in_memory[0] >= 256
    assert cold[1] == in_memory[1] or "enforce_eager" in options


def test_it_is_off_by_default(model, tmp_path):
    with started(model, tmp_path, {SIZE: ""}) as llm:
        ask(llm)
    assert not (tmp_path / "cache" / "prefixes").exists()


def test_what_one_engine_can_show(model, tmp_path, monkeypatch):
    with started(model, tmp_path, num_gpu_blocks_override=20) as llm:
        _, answer = ask(llm, tokens=60)
        forget(llm)
        assert ask(llm, PROMPT + answer[0])[0] == 448, "the next turn of a chat"
        assert ask(llm, OTHER)[0] == 0
        assert ask(llm, tokens=60) == (384, answer), "after an eviction"
        assert ask(llm, cache_salt="another tenant")[0] == 0

        ask(llm)
        forget(llm)
        damaged = files_in(tmp_path)[5]
        damaged.write_bytes(damaged.read_bytes()[:-64] + b"\xff" * 64)
        assert ask(llm, tokens=60) == (5 * 32, answer)
        forget(llm)
        assert ask(llm, tokens=60) == (384, answer), "it has been saved again"

        forget(llm)
        monkeypatch.setattr(scheduler, "GAP_SECONDS", 1e-9)
        params = SamplingParams(max_tokens=50, ignore_eos=True)
        prompts = [{"prompt_token_ids": each} for each in ([5], PROMPT)]
        assert llm.generate(prompts, params)[1].num_cached_tokens == 384, "a block in each step"


def test_a_block_that_is_overwritten_while_it_waits_is_not_saved(model, tmp_path, monkeypatch):
    may_write, touch = threading.Event(), BlockFiles.touch
    monkeypatch.setattr(BlockFiles, "touch", lambda *args: may_write.wait() and touch(*args))
    with started(model, tmp_path, num_gpu_blocks_override=20) as llm:
        try:
            answers = [ask(llm, prompt)[1] for prompt in (PROMPT, OTHER)]
        finally:
            may_write.set()
        forget(llm)
        (partly, first), (wholly, second) = ask(llm), ask(llm, OTHER)
    assert [first, second] == answers
    assert 0 < partly < wholly == 384


def test_a_full_disk_costs_only_the_cache(model, tmp_path, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(BlockFiles, "write", write)
    with started(model, tmp_path) as llm:
        first = ask(llm)
        forget(llm)
        assert ask(llm) == first


def test_a_small_cap_keeps_the_start_of_a_prompt(model, tmp_path):
    with started(model, tmp_path, {SIZE: "150KiB"}) as llm:
        ask(llm)
        forget(llm)
        assert ask(llm)[0] == 5 * 32
    assert sum(path.stat().st_size for path in files_in(tmp_path)) <= 150 << 10


def test_a_failed_request_leaves_nothing(model, tmp_path):
    with started(model, tmp_path) as llm:
        params = SamplingParams(allowed_token_ids=[9], logit_bias={9: -float("inf")})
        llm.llm_engine.add_request("doomed", {"prompt_token_ids": PROMPT}, params)
        core = llm.llm_engine.engine_core.engine_core
        for _ in range(5):
            llm.llm_engine.step()
        assert not core.scheduler.requests
        forget(llm)
    assert files_in(tmp_path) == []


@pytest.mark.parametrize("store", ["auto", pytest.param("0", marks=full)])
def test_other_weights_or_settings_miss(tmp_path, store):
    env, folder = {"CPU_BACKEND_CACHE_SIZE": store}, tmp_path / "model"

    def cached(**options):
        with started(str(folder), tmp_path, env, **options) as llm:
            return ask(llm)[0]

    tiny_model(folder, "qwen3")
    assert [cached(), cached(max_num_seqs=3)] == [0, 384]
    assert cached(kv_cache_dtype="int8_per_token_head") == cached(quantization="cpu_int8") == 0
    assert cached(hf_overrides={"rope_parameters": {"rope_theta": 500.0}}) == 0
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    assert cached() == 0


@full
def test_an_adapter_is_known_by_its_contents(model, tmp_path):
    for seed, expected in ((1, 0), (1, 384), (2, 0)):
        make_adapter(model, tmp_path / "adapter", seed, ["q_proj", "v_proj"])
        with started(model, tmp_path, enable_lora=True) as llm:
            assert ask(llm, adapter=LoRARequest("a", 1, str(tmp_path / "adapter")))[0] == expected


@full
def test_a_picture_is_known_by_its_contents(tmp_path):
    model, results = make_qwen(tmp_path / "model"), []
    picture = media.picture(280, 280)
    for shown in (picture, picture, picture.rotate(90)):
        prompt = {"prompt": QWEN_PROMPT + " x" * 64, "multi_modal_data": {"image": shown}}
        with started(model, tmp_path, skip_tokenizer_init=False) as llm:
            results.append(ask(llm, prompt | {"multi_modal_uuids": {"image": ["the same"]}}))
    assert results[1][0] > 100 and results[1][1] == results[0][1]
    assert results[2][0] == 0


def test_a_head_drafts_from_what_it_had_computed(tmp_path, monkeypatch, cheap_drafts):
    model, _, head = heads.make(tmp_path / "model", "qwen3_5_text")
    asked, real, seen = head.roughen().save(model, tmp_path / "head"), Head.logits, []

    def watched(self, lengths):
        logits = real(self, lengths)
        seen[-1].append(logits.tolist())
        return logits

    monkeypatch.setattr(Head, "logits", watched)
    results = []
    for _ in range(2):
        with started(model, tmp_path, speculative_config=asked) as llm:
            assert "head" in drafter_of(llm)
            seen.append([])
            results.append(ask(llm))
    assert results[1][0] >= 256 and results[1][1] == results[0][1]
    assert seen[1][0] == seen[0][0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prefix_caching_hash_algo": "xxhash"}, "cannot collide"),
        (
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "with --kv-transfer-config",
        ),
    ],
)
def test_refusals(model, tmp_path, options, cause):
    with pytest.raises(Refusal, match=cause), started(model, tmp_path, **options):
        pass
