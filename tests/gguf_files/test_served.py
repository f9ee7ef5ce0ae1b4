"""GGUF models from a hub and from llama.cpp's own tools, through our commands and `vllm serve`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks import llama_build
from cpu_backend.plugin.loader.gguf import description, location
from tests.engine import servers
from tests.engine.hub import download
from tests.engine.support import SMOL, engine
from tests.gguf_files.support import hub, write

pytestmark = pytest.mark.full

TEXTS = ["A small cat.", "Ünïcödé, 漢字 and 🦙:  two  spaces\n\n\tand 12345 CAPITALS", " <s> x"]


def our_command(*words, env):
    command = [sys.executable, "-m", "cpu_backend.cli", *words]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_a_model_on_the_hub_is_planned_from_its_header_and_served_again_offline(tmp_path):
    (files := tmp_path / "repository" / "Q8_0").mkdir(parents=True)
    wide = {f"blk.0.ffn_{name}": (2**17, 64) for name in ("gate", "up")} | {
        "blk.0.ffn_down": (64, 2**17)
    }
    write(files / "m-Q8_0.gguf", {"llama.feed_forward_length": 2**17}, wide, split_max_tensors=8)
    size, name = sum(file.stat().st_size for file in files.iterdir()), "some/model-GGUF:q8_0"
    with hub(files.parent) as remote:
        env = {"HF_ENDPOINT": remote.url, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        plan = our_command("plan", name, "--json", env=env)
        assert plan.returncode == 0, plan.stderr
        assert json.loads(plan.stdout)["model"]["weights_bytes"] == pytest.approx(size, rel=0.02)
        assert remote.sent < size / 3
        with servers.server(name, "--max-num-batched-tokens", "512", env=env) as server:
            messages = [{"role": "user", "content": "hello"}]
            answer = server.client().chat.completions.create(
                model=name, messages=messages, max_tokens=2
            )
            assert answer.usage.prompt_tokens == 5
    for offline in (name, "some/model-GGUF/Q8_0/m-Q8_0-00001-of-00002.gguf"):
        plan = our_command("plan", offline, env=env | {"HF_HUB_OFFLINE": "1"})
        assert plan.returncode == 0, plan.stderr


def test_a_chat_model_as_llama_cpp_converts_quantizes_and_splits_it(tmp_path):
    split = [llama_build.binaries() / "llama-gguf-split", "--split-max-size", "60M"]
    subprocess.run([*split, llama_build.gguf(SMOL, "Q4_K_M"), tmp_path / "smol"], check=True)
    name, messages = (
        str(min(tmp_path.iterdir())),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    original = AutoTokenizer.from_pretrained(SMOL)
    with servers.server(name, env={"HF_HUB_OFFLINE": "1"}) as server:
        answer = server.client().chat.completions.create(
            model=name, messages=messages, temperature=0
        )
        assert "ops are native (100%)" in server.log()
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    prompt = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert answer.usage.prompt_tokens == len(prompt)
    ours = AutoTokenizer.from_pretrained(
        description.folder_for(location.find(name), True), subfolder="tokenizer"
    )
    assert ours(TEXTS).input_ids == original(TEXTS).input_ids


def vectors_of(file):
    with engine(str(file)) as llm:
        return torch.tensor([each.outputs.embedding for each in llm.embed(TEXTS, use_tqdm=False)])


@pytest.mark.parametrize(("kind", "least"), [("F16", 0.9999), ("Q8_0", 0.999)])
def test_an_embedder_gives_the_vectors_of_its_source(kind, least):
    download(model := "sentence-transformers/all-MiniLM-L6-v2")
    expected = SentenceTransformer(model).encode(TEXTS, convert_to_tensor=True)
    assert (vectors_of(llama_build.gguf(model, kind)) * expected).sum(1).min() > least


ROBERTA = {"type_vocab_size": 1, "max_position_embeddings": 514}
# What Nomic's own config.json has, and the converter reads.
NOMIC = {"n_embd": 64, "n_inner": 96, "n_head": 2, "n_layer": 2, "n_positions": 8192}
NOMIC |= {"activation_function": "swiglu", "rotary_emb_base": 1000, "head_dim": 32}
NOMIC |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMIC |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False)
NOMIC |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "settings"),
    [
        ("nomic_bert", "google-bert/bert-base-uncased", NOMIC),
        ("roberta", "FacebookAI/roberta-base", ROBERTA),
        ("xlm-roberta", "FacebookAI/xlm-roberta-base", ROBERTA),
    ],
)
def test_other_embedders_give_the_vectors_of_transformers(
    tmp_path, model_type, tokenizer, settings
):
    words = AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": len(words), "initializer_range": 0.2}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(model_type, **sizes, **settings)).eval()
    model.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    if model_type == "xlm-roberta":
        shutil.copy(hf_hub_download(tokenizer, "sentencepiece.bpe.model"), tmp_path)
    (tmp_path / "pooling").mkdir()
    (tmp_path / "pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    pooling = {"path": "pooling", "type": "sentence_transformers.models.Pooling"}
    (tmp_path / "modules.json").write_text(json.dumps([pooling]))
    convert = [sys.executable, llama_build.source() / "convert_hf_to_gguf.py", tmp_path]
    subprocess.run([*convert, "--outtype", "f32", "--outfile", tmp_path / "m.gguf"], check=True)
    states = [model(**words(text, return_tensors="pt")).last_hidden_state for text in TEXTS]
    expected = torch.cat([each.mean(1) for each in states])
    assert torch.cosine_similarity(vectors_of(tmp_path / "m.gguf"), expected).min() > 0.9999
