"""Sharded checkpoints: saved whole or not at all, and checked as they load.

The folders beside this file hold one small model: its checkpoint, the unlabelled shards that
cpu-backend 0.1 saved from it on one rank and on two (format0), and shards of format 1.
"""

import inspect
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cpu_backend.errors import Refusal
from cpu_backend.plugin.loader.shards.loading import ShardLoader
from tests.engine.support import (
    engine,
    errors,
    generate,
    reference_logprobs,
    token_prompts,
    two_cpus,
)

HERE = Path(__file__).parent
CHECKPOINT = HERE / "checkpoint"
OPTIONS = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"}
SHARDED = {**OPTIONS, "load_format": "sharded_state"}
PART = "model-rank-0-part-{}.safetensors"


def copy_of(name, folder):
    shutil.copytree(HERE / name, folder)
    shutil.copy(CHECKPOINT / "config.json", folder)
    return folder


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def save(llm, folder, **options):
    llm.collective_rpc("save_sharded_state", kwargs={"path": str(folder), **options})


def reload(llm, folder):
    llm.sleep(2)
    try:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    finally:
        llm.wake_up()


def matches(llm, model=CHECKPOINT):
    llm.reset_prefix_cache()
    answers = generate(llm, token_prompts([3, 40], vocab=128), 4)
    return errors(answers, reference_logprobs(str(model), answers)).max().item() < 1e-3


def rewrite(file, change):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {name: change(tensor).clone() for name, tensor in load_file(file).items()}
    save_file(tensors, file, metadata)


def flip_last_bit(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)


def from_the_future(file):
    file.write_bytes(file.read_bytes().replace(rb"format\": 1", rb"format\": 2"))


FAULTS = {
    "two ranks on one": ("format0-tp2", lambda f: None, "number of ranks"),
    "one rank's half": (
        "format0-tp2",
        lambda f: (f / "model-rank-1-part-0.safetensors").unlink(),
        "number of ranks",
    ),
    "parts of an older save": (
        "format0",
        lambda f: shutil.copy(f / PART.format(1), f / PART.format(4)),
        "more than one save",
    ),
    "no last part": ("format0", lambda f: (f / PART.format(3)).unlink(), "incomplete"),
    "saved asleep": ("format0", lambda f: rewrite(f / PART.format(1), torch.zeros_like), "zeros"),
    "cut short": ("format1", lambda f: os.truncate(f / PART.format(1), 3000), "cut short"),
    "flipped bit": ("format1", lambda f: flip_last_bit(f / PART.format(1)), "checksums"),
    "missing part": ("format1", lambda f: (f / PART.format(2)).unlink(), "lacks .*part-2"),
    "two formats": (
        "format1",
        lambda f: shutil.copy(HERE / "format0" / PART.format(1), f),
        "more than one save",
    ),
    "newer format": ("format1", lambda f: from_the_future(f / PART.format(0)), "format 2"),
}


class TestOneEngine:
    """It starts from shards, so that a reload reads any folder of them."""

    @pytest.fixture(scope="class")
    def running(self, tmp_path_factory):
        home = copy_of("format0", tmp_path_factory.mktemp("shards") / "home")
        with engine(str(home), **SHARDED) as llm:
            yield llm, home

    @pytest.fixture
    def llm(self, running):
        llm, home = running
        yield llm
        if llm.collective_rpc(lambda worker: worker.model_config.model) != [str(home)]:
            reload(llm, home)

    def test_shards_of_each_format_load(self, llm, tmp_path):
        assert matches(llm)
        reload(llm, copy_of("format1", tmp_path / "new"))
        assert matches(llm)

    @pytest.mark.parametrize("fault", FAULTS)
    def test_what_is_not_one_whole_save_is_refused(self, llm, tmp_path, fault):
        name, damage, message = FAULTS[fault]
        damage(folder := copy_of(name, tmp_path / "shards"))
        with pytest.raises(Refusal, match=message):
            reload(llm, folder)

    @pytest.mark.parametrize(("level", "awake"), [(1, []), (2, []), (2, ["weights"])])
    def test_a_sleeping_engine_saves_nothing(self, llm, tmp_path, level, awake):
        save(llm, tmp_path)
        before = contents(tmp_path)
        llm.sleep(level)
        if awake:
            llm.wake_up(awake)
        try:
            with pytest.raises(Refusal, match="wake_up"):
                save(llm, tmp_path)
        finally:
            llm.wake_up()
        assert contents(tmp_path) == before

    def test_a_save_replaces_all_older_parts_and_nothing_else(self, llm, tmp_path):
        folder = copy_of("format0-tp2", tmp_path / "shards")
        others = ["notes.txt", "other.safetensors", PART.format("backup"), PART.format(0) + ".old"]
        save(llm, folder, max_size=5000)
        for name in others:
            (folder / name).write_text(name)
        save(llm, folder)
        assert set(os.listdir(folder)) == {*others, "config.json", PART.format(0)}
        reload(llm, folder)
        assert matches(llm)

    def test_parts_of_two_saves_are_refused(self, llm, tmp_path):
        for name in "ab":
            (tmp_path / name).mkdir()
            save(llm, tmp_path / name, max_size=20000)
        shutil.copy(tmp_path / "b" / PART.format(1), tmp_path / "a")
        with pytest.raises(Refusal, match="more than one save"):
            reload(llm, tmp_path / "a")

    @pytest.mark.parametrize(
        ("name", "options", "message"),
        [
            ("model.safetensors", {}, "holds a checkpoint"),
            ("model.safetensors", {"pattern": "model.safetensors"}, "holds a checkpoint"),
            ("mine-7.safetensors", {"pattern": "mine-{part}.safetensors"}, "is not a shard"),
            ("mine", {"pattern": "one.safetensors", "max_size": 5000}, "all parts one name"),
            ("mine", {"pattern": "../{part}.safetensors"}, "out of the folder"),
        ],
    )
    def test_a_save_that_would_lose_something_is_refused(
        self, llm, tmp_path, name, options, message
    ):
        (folder := tmp_path / "folder").mkdir()
        shutil.copy(CHECKPOINT / "model.safetensors", folder / name)
        before = contents(tmp_path)
        with pytest.raises(Refusal, match=message):
            save(llm, folder, **options)
        assert contents(tmp_path) == before

    @pytest.mark.full
    def test_a_save_that_stops_anywhere_leaves_the_old_or_the_new(self, llm, tmp_path):
        """A copy of the folder at each change of it is what a kill at that moment would leave."""
        folder = copy_of("format0", tmp_path / "shards")
        for file in folder.glob("*.safetensors"):
            rewrite(file, lambda tensor: -tensor)
        old = shutil.copytree(CHECKPOINT, tmp_path / "old")
        rewrite(old / "model.safetensors", lambda tensor: -tensor)
        moments, last = [], [contents(folder)]

        def snapshot(frame, event, argument):
            writes = ("serialize_file", "rename", "unlink")
            called = event == "c_return" and argument.__name__ in writes
            if called and last != (now := [contents(folder)]):
                last[:] = now
                moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))

        sys.setprofile(snapshot)
        try:
            save(llm, folder, max_size=28000)
        finally:
            sys.setprofile(None)
        is_new = []
        for moment in moments:
            reload(llm, moment)
            is_new.append(matches(llm))
            assert is_new[-1] or matches(llm, old)
            save(llm, moment)
            assert set(os.listdir(moment)) == {"config.json", PART.format(0)}
        assert is_new == sorted(is_new) and set(is_new) == {False, True}


@pytest.mark.full
def test_an_engine_with_lora_saves_what_vllms_own_loader_reads(tmp_path, monkeypatch):
    lora = {"enable_lora": True, "enable_lora_embedding_modules": True}
    with engine(str(CHECKPOINT), **OPTIONS, **lora) as llm:
        save(llm, tmp_path, pattern="rank{rank}/{part}.safetensors", max_size=20000)
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    pattern = {"model_loader_extra_config": {"pattern": "rank{rank}/{part}.safetensors"}}
    with engine(str(tmp_path), **SHARDED, **pattern) as llm:
        assert matches(llm)
        monkeypatch.delattr(ShardLoader, "load_weights")
        reload(llm, tmp_path)
        assert matches(llm)


@two_cpus
@pytest.mark.full
@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(tmp_path, size):
    first, second = tmp_path / "first", tmp_path / "second"
    with engine(str(CHECKPOINT), **OPTIONS, **{size: 2}) as llm:
        for folder in (first, second):
            folder.mkdir()
            shutil.copy(CHECKPOINT / "config.json", folder)
            save(llm, folder)
        before = contents(first)
        llm.collective_rpc(limit_files_of_last_rank, args=(1000,))
        with pytest.raises(RuntimeError, match="too large"):
            save(llm, first)
        assert contents(first) == before
        llm.collective_rpc(limit_files_of_last_rank, args=(resource.RLIM_INFINITY,))
    with engine(str(first), **SHARDED, **{size: 2}) as llm:
        assert matches(llm)
        shutil.copy(max(first.glob("*.safetensors")), second)
        with pytest.raises(RuntimeError, match="more than one save"):
            reload(llm, second)
        if size == "tensor_parallel_size":
            with pytest.raises(RuntimeError, match="--tensor-parallel-size 1"):
                reload(llm, copy_of("format1", tmp_path / "one"))
            reload(llm, copy_of("format0-tp2", tmp_path / "unlabelled"))
        assert matches(llm)
    with (
        pytest.raises(Refusal, match=r"-parallel-size 2|parallel sizes"),
        engine(str(first), **SHARDED),
    ):
        pass


def limit_files_of_last_rank(worker, size):
    if worker.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_vllms_loader_still_pads_a_tensor_that_is_too_small():
    from vllm.model_executor.model_loader import ShardedStateLoader

    assert "param_data.narrow" in inspect.getsource(ShardedStateLoader)
