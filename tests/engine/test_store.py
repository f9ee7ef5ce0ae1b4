"""Warm starts: that they equal cold ones, and what becomes of them when the store has a fault."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cpu_backend.host import locality
from cpu_backend.kernels import team
from cpu_backend.store import Store, upkeep
from tests.engine.starts import start, started
from tests.engine.support import errors, reference_logprobs, tiny_model
from tests.store.faults import DAMAGE, files, flip, make_newer, read_only, writes_fail_beyond

COLD, WARM = (False, False), (True, True)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    model, root = (
        tiny_model(tmp_path_factory.mktemp("model"), "qwen3"),
        tmp_path_factory.mktemp("r"),
    )
    run, answer = started(model, root)
    assert (run.hits, run.warnings) == (COLD, [])
    assert errors(answer, reference_logprobs(model, answer)).max() < 1e-3
    return model, root, answer


@pytest.fixture
def model(filled):
    return filled[0]


@pytest.fixture
def root(filled, tmp_path):
    """A warm store."""
    return shutil.copytree(filled[1], tmp_path / "root")


@pytest.fixture
def expected(filled):
    return filled[2]


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("llama", "cpu_int4"),
        ("gemma3", "cpu_int8"),
        ("gpt2", None),
        *(
            pytest.param(family, "cpu_int4", marks=pytest.mark.full)
            for family in ("bloom", "gemma2", "gpt_neox", "mistral", "opt", "phi3", "qwen2")
        ),
    ],
)
def test_a_warm_start_reads_no_tensor_and_answers_alike(
    tmp_path, monkeypatch, family, quantization
):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    model = tiny_model(tmp_path / "model", family, torch.bfloat16)
    cold, answer = started(model, tmp_path, quantization=quantization)
    monkeypatch.delattr(DefaultModelLoader, "get_all_weights")
    monkeypatch.delattr(DefaultModelLoader, "_get_weights_iterator")
    # The KV cache follows the free memory, so its size must not matter.
    warm, again = started(
        model, tmp_path, {"VLLM_CPU_KVCACHE_SPACE": "3MiB"}, quantization=quantization
    )
    assert again == answer
    assert (cold.hits, cold.warnings, warm.warnings) == (COLD, [], [])
    # OPT adds to its positions, which is left to PyTorch, and such a step is not stored.
    assert warm.hits == ((True, False) if family == "opt" else WARM)


@pytest.mark.parametrize("differs", [False, True], ids=["the same", "different"])
def test_a_tied_head_that_is_stored_too_is_tied_as_it_was(tmp_path, differs):
    model = tiny_model(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    weights = load_file(file := Path(model, "model.safetensors"))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (-1 if differs else 1)
    save_file(weights, file, metadata={"format": "pt"})
    (_, answer), (warm, again) = started(model, tmp_path), started(model, tmp_path)
    assert warm.hits[0] and again == answer


def test_a_cold_start_ends_with_only_the_mapped_copy(model, tmp_path):
    with start(model, tmp_path) as run:
        matrices = run.worker.weights.matrices
        (stats,) = run.llm.collective_rpc("weight_stats")
        assert matrices.mapped_bytes > 0.99 * stats["held_bytes"]
        for name, weight in matrices.weights.items():
            assert weight.packed.data.data_ptr() == matrices.files[name].address


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_is_rebuilt_with_one_warning(model, root, expected, fault):
    DAMAGE[fault](root)
    run, answer = started(model, root)
    assert answer == expected
    assert len(run.warnings) == 1 and "is damaged" in run.warnings[0]
    assert Store(root, 0).verify() == {}


def test_damage_to_everything_is_still_one_warning(model, root, expected):
    for path in files(root, "artifacts"):
        flip(path)
    run, answer = started(model, root)
    assert (answer, run.hits, len(run.warnings)) == (expected, COLD, 1)
    assert started(model, root)[0].hits == WARM


def test_entries_of_a_newer_format_miss_quietly(model, root, expected):
    for path in files(root, "entries"):
        make_newer(path)
    run, answer = started(model, root)
    assert (answer, run.hits, run.warnings) == (expected, COLD, [])
    assert started(model, root)[0].hits == WARM


def test_what_a_killed_writer_left_is_cleared(model, root, expected):
    for path in files(root, "entries"):
        path.unlink()
    files(root, "artifacts")[0].rename(root / "store/drafts" / ("0" * 64))
    run, answer = started(model, root)
    assert (answer, run.warnings, files(root, "drafts")) == (expected, [], [])


def test_a_full_disk_costs_one_warning(model, tmp_path, expected, monkeypatch):
    save = Store.save

    def save_on_a_full_disk(*arguments):
        with writes_fail_beyond(100_000):  # The smaller matrices fit.
            return save(*arguments)

    monkeypatch.setattr(Store, "save", save_on_a_full_disk)
    with start(model, tmp_path) as run:
        assert run.answer() == expected
        assert run.worker.weights.matrices.mapped_bytes == 0
    assert len(run.warnings) == 1 and "CPU_BACKEND_CACHE_DIR" in run.warnings[0]


def test_a_read_only_folder(model, root, tmp_path, expected):
    (empty := tmp_path / "empty").mkdir()
    with read_only(tmp_path):
        (warm, first), (cold, second) = started(model, root), started(model, empty)
    assert first == second == expected
    assert (warm.hits, warm.warnings) == (WARM, [])
    assert len(cold.warnings) == 1 and "Permission denied" in cold.warnings[0]


def test_a_file_in_place_of_the_folder(model, tmp_path, expected):
    (file := tmp_path / "file").touch()
    run, answer = started(model, file)
    assert (answer, len(run.warnings)) == (expected, 1)


def test_a_size_of_zero_turns_the_store_off(model, tmp_path, expected):
    run, answer = started(model, tmp_path, {"CPU_BACKEND_CACHE_SIZE": "0"})
    assert (answer, run.warnings, os.listdir(tmp_path)) == (expected, [], [])


def test_a_running_engine_survives_pruning_and_deletion(model, root, expected):
    with start(model, root) as run:
        _, left = upkeep.prune(Store(root, 0).folder, 0)
        assert [record.entry.key["kind"] for record in left.records] == ["weights"]
        shutil.rmtree(root)
        run.llm.sleep()
        run.llm.wake_up()
        assert (run.answer(), run.warnings) == (expected, [])


@pytest.mark.parametrize("cause", ["pages on another node", "a team on two nodes"])
def test_weights_are_copied_where_sharing_would_misplace_them(
    model, tmp_path, expected, monkeypatch, cause
):
    if cause == "a team on two nodes":
        monkeypatch.setattr(team, "spans_nodes", lambda: True)
    else:

        class Elsewhere(dict):
            def get(self, address, default):
                return {63: 100}

        monkeypatch.setattr(locality, "page_nodes", Elsewhere)
    for hits in (COLD, WARM):
        with start(model, tmp_path) as run:
            assert (run.hits, run.worker.weights.matrices.mapped_bytes) == (hits, 0)
            assert run.answer() == expected
            run.llm.sleep()
            run.llm.wake_up()
            assert run.answer() == expected
