"""Adapters that do not fit, and adapters whose files change or go while an engine runs."""

import inspect
import itertools
import shutil
from dataclasses import fields
from pathlib import Path

import openai
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoTokenizer
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest

from tests.engine.support import GPT2, engine, server
from tests.models import small
from tests.models.adapters import GREEDY, edit, errors_against, errors_of, make_adapter

LAYERS = ["q_proj", "v_proj", "down_proj"]
LONG = {"prompt_token_ids": small.PROMPTS[-1]}  # Its first block stays in the prefix cache.
Q = "base_model.model.model.layers.0.self_attn.q_proj"
WEIGHTS = "adapter_model.safetensors"
NUMBERS = itertools.count(1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small.small_model(tmp_path_factory.mktemp("base"), "qwen3")


@pytest.fixture
def make(base, tmp_path):
    def make(layers=LAYERS, model=base, **settings):
        number = 3 * next(NUMBERS)  # All get one rank, so that their files can be swapped.
        return make_adapter(model, tmp_path / f"a{number}", number, layers, **settings)

    return make


def rename(old, new):
    def change(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return change


def overwrite(adapter, source):
    """In place, as `cp` does. Returns a copy of what was there."""
    old = shutil.copytree(adapter.lora_path, f"{adapter.lora_path}-old")
    shutil.copyfile(Path(source.lora_path, WEIGHTS), Path(adapter.lora_path, WEIGHTS))
    return old


def add(name, *shape):
    return lambda tensors: tensors.update({name: torch.ones(shape)})


EDITS = {
    "NaN": (lambda t: t[f"{Q}.lora_B.weight"][3, 1].fill_(torch.nan), {}, "NaN .*q_proj.lora_B"),
    "overflow": (lambda t: None, {"lora_alpha": 1e300}, "NaN or infinite"),
    "a level off": (rename("model.model.", "model."), {}, "weights for layers.0"),
    "fused name": (rename("q_proj", "qkv_proj"), {}, "weights for .*qkv_proj"),
    "half a pair": (lambda t: t.pop(f"{Q}.lora_A.weight"), {}, "only one of the two"),
    "two names": (add("model.layers.0.self_attn.q_proj.lora_A.weight", 4, 128), {}, "two names"),
    "bias": (add(f"{Q}.base_layer.bias", 128), {}, "q_proj.base_layer.bias"),
    "norm": (add("base_model.model.model.norm.weight", 128), {}, "model.norm.weight"),
    "head": (add("base_model.model.lm_head.weight", 512, 128), {}, "replaces lm_head whole"),
    "empty": (dict.clear, {}, "no LoRA matrices"),
    "another rank": (lambda t: None, {"r": 8}, "gives the rank 8"),
    "another kind": (lambda t: None, {"peft_type": "ADALORA"}, "ADALORA"),
    "unknown key": (lambda t: None, {"use_rotation": True}, "sets use_rotation"),
    "DoRA": (lambda t: None, {"use_dora": True}, "DoRA"),
    "aLoRA": (lambda t: None, {"alora_invocation_tokens": [5]}, "aLoRA"),
    "PiSSA": (lambda t: None, {"init_lora_weights": "pissa"}, "pissa"),
    "saved modules": (lambda t: None, {"modules_to_save": ["norm"]}, "modules_to_save"),
}


class TestOneSlot:
    @pytest.fixture(scope="class")
    def llm(self, base):
        with engine(base, **small.OPTIONS, enable_lora=True) as running:
            yield running

    @pytest.fixture
    def answers_as(self, llm, base):
        def check(adapter, folder=None):
            (result,) = llm.generate(LONG, GREEDY, lora_request=adapter, use_tqdm=False)
            return errors_against(base, folder or adapter.lora_path, result).max() < small.TOLERANCE

        return check

    @pytest.mark.parametrize("fault", EDITS)
    def test_what_cannot_be_applied_is_refused(self, llm, make, fault):
        change, settings, message = EDITS[fault]
        edit(adapter := make(), change, **settings)
        with pytest.raises(ValueError, match=f"The adapter {adapter.lora_name} .*{message}"):
            llm.generate(LONG, GREEDY, lora_request=adapter, use_tqdm=False)

    def test_an_adapter_of_a_deeper_model_is_refused(self, llm, make, answers_as, tmp_path):
        deep = make(model=small.small_model(tmp_path / "deep", "qwen3", num_hidden_layers=3))
        with pytest.raises(ValueError, match=r"weights for model\.layers\.2\."):
            answers_as(deep)
        assert answers_as(LoRARequest("mended", deep.lora_int_id, make().lora_path))

    def test_a_head_needs_its_flag(self, make, answers_as):
        with pytest.raises(ValueError, match=r"lm_head.*--enable-lora-embedding-modules"):
            answers_as(make(["q_proj", "lm_head"]))

    def test_ranks_and_scales_of_single_layers(self, make, answers_as):
        patterns = {"rank_pattern": {"v_proj": 16}, "alpha_pattern": {"layers.1.mlp.down_proj": 40}}
        edit(adapter := make(use_rslora=True, **patterns), fan_in_fan_out=True)
        assert answers_as(adapter)

    def test_files_as_other_programs_save_them(self, make, answers_as, tmp_path):
        adapter = make()
        clean = shutil.copytree(folder := Path(adapter.lora_path), tmp_path / "clean")
        config = folder / "adapter_config.json"
        config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
        torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
        (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
        with pytest.raises(ValueError, match="damaged file"):
            answers_as(adapter)
        (folder / WEIGHTS).unlink()
        assert answers_as(adapter, clean)

    def test_a_replaced_file_gives_the_old_or_the_new(self, make, answers_as):
        first, second = make(), make()
        assert answers_as(first)
        old = overwrite(first, make())
        assert answers_as(first, old)  # It is still loaded.
        assert answers_as(second)
        assert answers_as(first)

    @pytest.mark.parametrize("way", ["in place", "unloaded", "another id"])
    def test_a_reloaded_adapter_has_no_old_blocks(self, llm, make, answers_as, way):
        adapter = make()
        assert answers_as(adapter)
        overwrite(adapter, make())
        adapter.load_inplace = way == "in place"
        adapter.lora_int_id += way == "another id"
        if way == "unloaded":
            assert llm.llm_engine.remove_lora(adapter.lora_int_id)
        assert answers_as(adapter)

    def test_an_adapter_that_comes_back_finds_its_blocks(self, llm, make):
        first, second = make(), make()
        for adapter, hits in ((first, False), (second, False), (first, True)):
            (result,) = llm.generate(LONG, GREEDY, lora_request=adapter, use_tqdm=False)
            assert bool(result.num_cached_tokens) == hits

    def test_open_requests_keep_their_adapters(self, llm, base, make, answers_as, tmp_path):
        """One runs and one waits, while the first's id gets new weights and all files go."""
        core, first, second, third = llm.llm_engine, make(), make(), make()
        core.add_request("running", LONG, GREEDY, lora_request=first)
        core.step()
        core.add_request("waiting", LONG, GREEDY, lora_request=second)
        new = LoRARequest(first.lora_name, first.lora_int_id, third.lora_path, load_inplace=True)
        core.add_request("new", LONG, GREEDY, lora_request=new)
        moved = {
            name: shutil.move(adapter.lora_path, tmp_path / name)
            for name, adapter in (("running", first), ("waiting", second), ("new", third))
        }
        while core.has_unfinished_requests():
            for result in filter(lambda each: each.finished, core.step()):
                folder = moved.pop(result.request_id)
                assert errors_against(base, folder, result).max() < small.TOLERANCE
        assert not moved and answers_as(make())
        assert llm.collective_rpc(lambda w: len(w.model_runner.lora_manager.versions)) == [1]

    def test_a_removed_folder_fails_only_its_request(self, make, answers_as):
        first, second = make(), make()
        assert answers_as(first) and answers_as(second)
        shutil.rmtree(first.lora_path)
        with pytest.raises(LoRAAdapterNotFoundError):
            answers_as(first)
        assert answers_as(second)

    def test_an_adapter_outlasts_a_reload_of_the_weights(self, llm, make, answers_as, tmp_path):
        adapter = make()
        assert answers_as(adapter)
        moved = shutil.move(adapter.lora_path, tmp_path / "moved")
        llm.sleep(2)
        llm.wake_up()
        assert answers_as(adapter, moved)

    def test_a_large_id_and_a_pinned_adapter_leave_room(self, llm, base, make):
        pinned = LoRARequest("pinned", 2**40, make().lora_path)
        assert llm.llm_engine.add_lora(pinned) and llm.llm_engine.pin_lora(2**40)
        assert errors_of(llm, base, [make(), pinned, make()]).max() < small.TOLERANCE
        assert llm.llm_engine.remove_lora(2**40)


@pytest.mark.full
def test_a_server_whose_adapters_change_and_go(base, make, tmp_path):
    worded = shutil.copytree(base, tmp_path / "worded")
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(worded)
    first, second, third = make(), make(), make()
    modules = [f"first={first.lora_path}", f"second={second.lora_path}", f"third={third.lora_path}"]
    flags = ["--dtype", "float32", "--enforce-eager", "--enable-lora", "--lora-modules", *modules]
    # A spawned engine inherits no patch from the server's process.
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with server(str(worded), *flags, env=env) as running:
        client = running.client()

        def ask(name):
            options = {"temperature": 0, "max_tokens": 4, "logprobs": 0}
            answer = client.completions.create(model=name, prompt=small.PROMPTS[-1], **options)
            return pytest.approx(answer.choices[0].logprobs.token_logprobs, abs=1e-4)

        answers = {name: ask(name) for name in ("first", "second", "third")}
        shutil.rmtree(second.lora_path)
        with pytest.raises(openai.NotFoundError, match="No adapter found"):
            ask("second")

        old = overwrite(first, third)
        assert ask("first").expected == answers["third"] != answers["first"].expected

        edit(third, lambda tensors: tensors[f"{Q}.lora_A.weight"].fill_(torch.inf))
        for _ in range(2):
            with pytest.raises(openai.BadRequestError, match="infinite"):
                ask("third")

        shutil.copy(Path(old, WEIGHTS), first.lora_path)
        body = {"lora_name": "first", "lora_path": first.lora_path, "load_inplace": True}
        client.post("/load_lora_adapter", body=body, cast_to=str)
        assert ask("first").expected == answers["first"]


def test_each_setting_of_peft_is_classed():
    from cpu_backend.plugin.lora import files

    refused = {"arrow_config", "kasa_config", "monteclora_config", "velora_config"}
    refused |= {"trainable_token_indices"}
    settings = {field.name for field in fields(LoraConfig)}
    assert settings - files._READ_BY_VLLM - files._IRRELEVANT == refused


def test_vllm_still_reads_adapters_in_steps_and_knows_them_by_path():
    from vllm.lora.dp_manager import DPLoRAManager
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
    from vllm.v1.core.kv_cache_utils import _gen_lora_extra_hash_keys

    assert "self.add_adapter(" in inspect.getsource(LRUCacheWorkerLoRAManager._apply_adapters)
    assert "lora_request.lora_path)]" in inspect.getsource(_gen_lora_extra_hash_keys)
    assert inspect.getsource(DPLoRAManager.ensure_loaded).split()[-1] == "pass"
