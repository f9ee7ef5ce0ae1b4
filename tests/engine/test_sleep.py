"""Sleep and wake, through `vllm.LLM`."""

import ctypes
import json
import mmap
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
from vllm import SamplingParams

from cpu_backend.errors import Refusal
from tests.engine.starts import PROMPTS, start
from tests.engine.support import errors, generate, reference_logprobs, tiny_model
from tests.store.faults import files, flip, truncate

OFF = {"CPU_BACKEND_CACHE_SIZE": "0"}


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model", "gemma3")


def in_memory(tensors):
    """Bytes that the system has in memory, whether or not this process still maps them."""
    total = 0
    for tensor in tensors:
        first = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        flags = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
        size = ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(first), size, flags) == 0
        total += sum(flag & 1 for flag in flags) * mmap.PAGESIZE
    return total


def on_tmpfs(path):
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs"


@pytest.mark.parametrize(
    ("level", "env"), [(1, {}), (1, OFF), (2, {}), (2, OFF)], ids=["1", "1 off", "2", "2 off"]
)
def test_sleep_returns_the_memory_and_waking_the_same_output(tmp_path, level, env):
    model = tiny_model(tmp_path / "model", "qwen3", hidden_size=512, intermediate_size=4096)
    with start(model, tmp_path, env, enable_sleep_mode=True) as run:
        expected = run.answer()
        caches = run.worker.model_runner.kv_caches
        for cache in caches:
            cache.fill_(1)  # As a long run would.
        held = run.llm.collective_rpc("weight_stats")[0]["held_bytes"]
        held += sum(cache.nbytes for cache in caches)
        before = psutil.Process().memory_info().rss
        run.llm.sleep(level)
        assert before - psutil.Process().memory_info().rss > 0.9 * held
        assert in_memory(caches) < 0.1 * sum(cache.nbytes for cache in caches)
        if level == 1:
            matrices = [each.packed.data for each in run.worker.weights.matrices.weights.values()]
            assert on_tmpfs(tmp_path) or in_memory(matrices) < 0.1 * held
            shutil.rmtree(model)
        run.llm.wake_up()
        assert (run.answer(), run.warnings) == (expected, [])


def test_waking_by_tag_and_calls_that_change_nothing(model, tmp_path):
    with start(model, tmp_path) as run:
        llm, expected = run.llm, run.answer()
        for first, second in (("weights", "kv_cache"), ("kv_cache", "weights")):
            llm.sleep()
            llm.sleep(2)
            llm.wake_up(["nonsense"])
            llm.wake_up([first])
            assert llm.llm_engine.is_sleeping()
            llm.wake_up([second])
            assert not llm.llm_engine.is_sleeping()
            assert run.answer() == expected
        assert run.said("already sleeping") and run.said("nonsense is not in sleeping tags")
        assert not run.said("Found the weights")  # The second sleep did not discard them.

        # The worker itself does the same for callers that go round the executor.
        worker = run.worker
        worker.discard(("weights",))
        worker.sleep(1)
        worker.sleep(2)
        worker.wake_up(["weights", "nonsense"])
        worker.wake_up()
        worker.wake_up()
        assert len(run.warnings) == 4
        assert run.answer() == expected and not run.said("Found the weights")


@pytest.mark.parametrize("by_path", [False, True], ids=["in place", "by path"])
def test_level_2_reloads_other_weights(model, tmp_path, by_path):
    other = tiny_model(tmp_path / "other", "gemma3", initializer_range=0.1)
    with start(model, tmp_path) as run:
        llm, before = run.llm, run.answer()
        with pytest.raises(Refusal, match=r"sleep\(level=2\) first"):
            llm.collective_rpc("reload_weights")
        llm.sleep(2)
        llm.wake_up(["weights"])
        if not by_path:
            shutil.copy(Path(other, "model.safetensors"), model)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other} if by_path else {})
        llm.wake_up(["kv_cache"])
        after = generate(llm, PROMPTS, 4)
        assert run.worker.model_runner.graph.is_replayed
    assert after != before
    assert errors(after, reference_logprobs(other, after)).max() < 1e-3


def test_a_checkpoint_with_another_configuration_is_refused(tmp_path):
    model = tiny_model(tmp_path / "model", "llama")
    own = json.loads((file := Path(model, "config.json")).read_text())
    other = shutil.copytree(model, tmp_path / "other")
    rope = {"rope_parameters": own["rope_parameters"] | {"rope_theta": 50.0}}
    with start(model, tmp_path) as run:
        llm, expected = run.llm, run.answer()
        llm.sleep(1)
        llm.wake_up()
        held = run.worker.weights
        for key, change in (("rope_theta", rope), ("rms_norm_eps", {"rms_norm_eps": 0.1})):
            (other / "config.json").write_text(json.dumps(own | change))
            with pytest.raises(Refusal, match=f"{key} is"):
                llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
        file.write_text(json.dumps(own | rope))
        with pytest.raises(Refusal, match=r"rope_theta is 50\.0, not 10000\.0"):
            llm.collective_rpc("reload_weights")
        assert run.answer() == expected and run.worker.weights is held

        llm.sleep(2)
        with pytest.raises(Refusal, match="rope_theta is"):
            llm.wake_up()
        assert llm.llm_engine.is_sleeping()
        trained = {"use_cache": False, "transformers_version": "4.0", "attention_dropout": 0.1}
        file.write_text(json.dumps(own | trained))
        llm.wake_up()
        assert run.answer() == expected


def test_a_reload_does_not_repeat_the_random_numbers(model, tmp_path):
    params, samples = SamplingParams(temperature=2, detokenize=False, ignore_eos=True), []
    with start(model, tmp_path) as run:
        for _ in range(2):
            (result,) = run.llm.generate({"prompt_token_ids": [5, 6]}, params, use_tqdm=False)
            samples.append(result.outputs[0].token_ids)
            run.llm.sleep(2)
            run.llm.wake_up()
    assert samples[0] != samples[1]


def test_a_failed_reload_falls_back_to_the_checkpoint(model, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    with start(model, tmp_path) as run:
        expected = run.answer()
        run.llm.sleep(2)
        run.llm.wake_up()
        with pytest.raises(RuntimeError, match="Cannot find any model weights"):
            run.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(empty)})
        assert run.answer() == expected


@pytest.mark.parametrize("damage", [flip, truncate])
def test_damage_during_sleep_is_rebuilt(model, tmp_path, damage):
    with start(model, tmp_path) as run:
        expected = run.answer()
        run.llm.sleep()
        damage(files(tmp_path, "artifacts")[0])
        run.llm.wake_up()
        assert (run.answer(), len(run.warnings)) == (expected, 1)


def test_weights_with_nowhere_to_go_stay(model, tmp_path, monkeypatch):
    with start(model, tmp_path, OFF) as run:
        expected = run.answer()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        run.llm.sleep()
        run.llm.wake_up()
        assert run.answer() == expected
        assert len(run.warnings) == 1 and "stay in memory" in run.warnings[0]
