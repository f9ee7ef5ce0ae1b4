"""Which files are served, and that each of their tensors is used, needless or refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from cpu_backend.errors import Refusal
from tests.engine.starts import started
from tests.engine.support import (
    SMOL,
    TINY_VOCAB,
    engine,
    errors,
    generate,
    reference_logprobs,
    tiny_model,
    token_prompts,
)

full = pytest.mark.full
LAYER = "model.layers.1."


def checkpoint(folder, family, stated=(), added=(), pickled=False, **made):
    """A model that was made with the settings `made`, though its config has `stated`."""
    tiny_model(folder, family, **made)
    config, file = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(stated)))
    tensors = load_file(file) | dict(added)
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
        file.unlink()
    else:
        save_file(tensors, file, metadata={"format": "pt"})
    return str(folder)


def require_match(model, reference=None, **options):
    with engine(model, skip_tokenizer_init=True, **options) as llm:
        generations = generate(llm, token_prompts([9]))
    assert errors(generations, reference_logprobs(reference or model, generations)).max() < 1e-3


OTHER_HEAD = {"lm_head.weight": torch.ones(TINY_VOCAB, 96)}
SHALLOW = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
MISFITS = {
    "deeper": ("qwen3", {"stated": SHALLOW}, r"model\.layers\.1\."),
    "biases that are off": (
        "llama",
        {"attention_bias": True, "stated": {"attention_bias": False}},
        r"layers\.0\.self_attn\.k_proj\.bias.* and 4 more",
    ),
    "a bias that the family lacks": (
        "qwen3",
        {"added": {f"{LAYER}mlp.down_proj.bias": torch.ones(96)}},
        r"down_proj\.bias",
    ),
    "a norm's bias": ("qwen3", {"added": {"model.norm.bias": torch.ones(96)}}, r"norm\.bias"),
    "a head's bias": ("qwen3", {"added": {"lm_head.bias": torch.ones(500)}}, r"lm_head\.bias"),
    "norms that are off": (
        "llama",
        {"added": {f"{LAYER}self_attn.q_norm.weight": torch.ones(24)}},
        r"q_norm\.weight",
    ),
    "wider": ("qwen3", {"stated": {"intermediate_size": 160}}, r"proj\.weight \[.*200.*\]"),
    "more key heads": ("qwen3", {"stated": {"num_key_value_heads": 1}}, r"k_proj\.weight \[48"),
    "a longer table": ("qwen3", {"stated": {"vocab_size": 497}}, r"weight \[500, 96\]"),
    "another head in a pickle": (
        "qwen3",
        {"tie_word_embeddings": True, "added": OTHER_HEAD, "pickled": True},
        r"lm_head\.weight differs.*tie_word_embeddings",
    ),
    "a head that the loader drops": ("cohere", {"added": OTHER_HEAD}, r"lm_head\.weight differs"),
}


COMMON = ("deeper", "biases that are off", "wider", "another head in a pickle")


@pytest.mark.parametrize(
    "misfit", [pytest.param(each, marks=[] if each in COMMON else full) for each in MISFITS]
)
def test_a_tensor_without_a_place_is_refused(tmp_path, misfit):
    family, settings, message = MISFITS[misfit]
    model = checkpoint(tmp_path / "model", family, **settings)
    with pytest.raises(Refusal, match=message):
        started(model, tmp_path)
    assert not list(tmp_path.glob("store/entries/*"))


@pytest.mark.parametrize("pickled", [True, pytest.param(False, marks=full)])
def test_what_ordinary_checkpoints_carry_along_is_passed_over(tmp_path, pickled):
    clean = tiny_model(tmp_path / "clean", "llama", tie_word_embeddings=True)
    added = {
        f"{LAYER}self_attn.rotary_emb.inv_freq": torch.ones(12),
        f"{LAYER}mlp.down_proj.bias": torch.zeros(96),
        "model.layers.2.eh_proj.weight": torch.ones(96, 192),
        "lm_head.weight": load_file(Path(clean, "model.safetensors"))["model.embed_tokens.weight"],
    }
    stated = {"num_nextn_predict_layers": 1}
    model = checkpoint(tmp_path / "m", "llama", stated, added, pickled, tie_word_embeddings=True)
    require_match(model, clean)


@full
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks_account_together(tmp_path, capfd, split):
    require_match(tiny_model(tmp_path / "whole", "qwen3", tie_word_embeddings=True), **{split: 2})
    model = checkpoint(tmp_path / "wide", "qwen3", {"intermediate_size": 160})
    with pytest.raises(Exception), engine(model, skip_tokenizer_init=True, **{split: 2}):  # noqa: B017
        pass
    assert "would use only a part of it" in "".join(capfd.readouterr())


@full
def test_a_tower_may_end_early_or_be_off_but_not_be_deeper_than_its_config(tmp_path):
    """LLaVA takes its features from the last layer but one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=sizes | {"num_hidden_layers": 1, "vocab_size": len(tokenizer)},
        vision_config=sizes | {"num_hidden_layers": 3, "image_size": 28, "patch_size": 14},
        image_token_index=len(tokenizer) - 1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    processor = transformers.LlavaProcessor(pictures, tokenizer, 14, "default")
    processor.num_additional_image_tokens = 1
    processor.save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors").items()  # Named as published.
    save_file({name.replace("tower.", "tower.vision_model."): t for name, t in tensors}, file)
    for images in (1, 0):
        with engine(str(tmp_path), limit_mm_per_prompt={"image": images}, enforce_eager=True):
            pass
    with (
        pytest.raises(Refusal, match=r"encoder\.layers\.2\."),
        engine(str(tmp_path), hf_overrides={"vision_config": {"num_hidden_layers": 2}}),
    ):
        pass


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Its head is tied, and that of the older model is not."""
    return Path(tiny_model(tmp_path_factory.mktemp("new"), "qwen3", tie_word_embeddings=True))


def save_older(folder, **options):
    AutoModelForCausalLM.from_pretrained(
        tiny_model(folder.with_name("older"), "qwen3", initializer_range=0.1)
    ).save_pretrained(folder, **options)


def test_a_new_file_beside_older_shards_is_served(tmp_path):
    save_older(folder := tmp_path / "model", max_shard_size="300KB")
    _, before = started(folder, tmp_path)
    shutil.copy(Path(tiny_model(tmp_path / "new", "qwen3"), "model.safetensors"), folder)
    run, after = started(folder, tmp_path)
    assert run.hits == (False, False) and after != before
    assert errors(after, reference_logprobs(str(folder), after)).max() < 1e-3


def index_alone(folder):
    save_older(folder, max_shard_size="300KB")
    for shard in folder.glob("model-*"):
        shard.unlink()


def renamed(name):
    def leave(folder):
        save_older(folder)
        (folder / "model.safetensors").rename(folder / name)

    return leave


LEFTOVERS = {
    "shards": lambda folder: save_older(folder, max_shard_size="300KB"),
    "an index": index_alone,
    "a backup": renamed("old.safetensors"),
    "a consolidated file": renamed("consolidated.safetensors"),
}


@full
@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "pickle"])
@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_the_files_are_those_that_transformers_loads(new, tmp_path, leftover, pickled):
    LEFTOVERS[leftover](folder := tmp_path / "model")
    if pickled and (folder / "model.safetensors.index.json").exists():
        torch.save(load_file(new / "model.safetensors"), folder / "pytorch_model.bin")
        if leftover == "an index":
            with pytest.raises(Refusal, match="lacks model-00001"):
                require_match(str(folder))
            return
    elif pickled:
        shutil.copy(new / "config.json", folder)
        for name in ("pytorch_model.bin", "rng_state.bin"):
            torch.save(load_file(new / "model.safetensors"), folder / name)
    else:
        shutil.copytree(new, folder, dirs_exist_ok=True)
    require_match(str(folder))


@full
def test_a_tensor_in_two_shards_is_refused(new, tmp_path):
    folder = shutil.copytree(new, tmp_path / "model")
    save_file({"model.norm.weight": torch.ones(96)}, folder / "more.safetensors")
    files = {"lm_head.weight": "model.safetensors", "model.norm.weight": "more.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(Refusal, match=r"model\.norm\.weight more than once"):
        started(folder, tmp_path)


def test_mistrals_two_layouts_must_hold_one_model(new, tmp_path):
    from cpu_backend.plugin.loader import files

    folder = shutil.copytree(new, tmp_path / "model")
    (folder / "params.json").write_text("{}")
    tensors = load_file(new / "model.safetensors").items()
    tensors = {name.removeprefix("model."): tensor.bfloat16() for name, tensor in tensors}
    save_file(tensors, folder / "consolidated.safetensors")
    assert files.choose(folder, "auto", None) == []
    tensors["layers.1.self_attn.v_proj.weight"] += 0.01
    save_file(tensors, folder / "consolidated.safetensors")
    with pytest.raises(Refusal, match=r"two different models.*v_proj"):
        files.choose(folder, "auto", None)
