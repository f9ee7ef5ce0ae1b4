"""How a GGUF model is named, what is made of its header, and what is refused."""

import json
import struct
from pathlib import Path

import gguf
import pytest
from transformers import AutoTokenizer
from vllm import EngineArgs
from vllm.tokenizers import get_tokenizer

from cpu_backend.errors import Refusal
from cpu_backend.plugin.loader.gguf import description, location, weights
from tests.engine.support import engine, generate, inspecting_models_here, token_prompts
from tests.gguf_files.support import TEMPLATE, TOKENS, write

PROMPTS = token_prompts([5, 40], len(TOKENS))


def described(path, with_tokenizer=True):
    return Path(description.folder_for(location.find(str(path)), with_tokenizer))


def test_the_header_gives_the_tokenizer_template_and_stop_tokens(tmp_path):
    folder = described(write(tmp_path / "sha256-0123", {"general.sampling.temp": 0.6}))
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], return_dict=False)
    assert [TOKENS[n] for n in ids] == ["<|im_start|>", "he", "ll", "o", "<|im_end|>"]
    assert (tokenizer.chat_template, tokenizer.decode(ids, skip_special_tokens=True)) == (
        TEMPLATE,
        "hello",
    )
    generation = json.loads((folder / "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["temperature"]) == ([260, 259], 0.6)


def test_transformers_does_not_replace_the_tokenizer_by_that_of_the_model_type(tmp_path):
    with inspecting_models_here():
        config = EngineArgs(
            str(write(tmp_path / "m.gguf", architecture="qwen2"))
        ).create_model_config()
    written = json.loads(Path(config.tokenizer, "tokenizer.json").read_text())
    assert json.loads(get_tokenizer(config.tokenizer).backend_tokenizer.to_str()) == written


def test_a_changed_file_is_described_again(tmp_path):
    first = described(write(tmp_path / "m.gguf"))
    assert described(tmp_path / "m.gguf") == first
    second = described(write(tmp_path / "m.gguf", {"llama.context_length": 256}))
    assert json.loads((second / "config.json").read_text())["max_position_embeddings"] == 256


def test_with_the_store_off_nothing_is_left_in_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CPU_BACKEND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CPU_BACKEND_CACHE_SIZE", "0")
    assert (described(write(tmp_path / "m.gguf")) / "config.json").is_file()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q8_0", "m.Q8_0.GGUF"),
        (":F16", "m-f16.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":Q2_K", "m-Q2_K.gguf"),
        (":IQ4_XS", "m-IQ4_XS-imat.gguf"),
    ],
)
def test_a_type_chooses_a_file(tmp_path, name, chosen):
    files = "m-Q4_K_M.gguf m.Q8_0.GGUF m-f16.gguf m-BF16.gguf mmproj-F16.gguf m-UD-Q4_K_XL.gguf"
    for file in [*files.split(), "m-Q2_K.gguf", "m-Q2_K_L.gguf", "m-IQ4_XS-imat.gguf"]:
        (tmp_path / file).write_bytes(b"GGUF")
    assert location.find(f"{tmp_path}{name}").file == str(tmp_path / chosen)
    with pytest.raises(Refusal, match=r"Q5_K_M, but m-BF16\.gguf, .*FILE\.gguf"):
        location.find(f"{tmp_path}:Q5_K_M")


@pytest.mark.parametrize("name", ["some/model", "gpt2", "s3://bucket/model", ".", ""])
def test_other_names_are_left_to_vllm(name):
    assert location.find(name) is None


def test_a_split_model_answers_as_the_whole_one_and_then_comes_from_the_store(
    tmp_path, monkeypatch
):
    with engine(str(write(tmp_path / "whole"))) as llm:
        expected = generate(llm, PROMPTS)
        assert llm.llm_engine.model_config.served_model_name == str(tmp_path / "whole")
    write(tmp_path / "m.gguf", split_max_tensors=4)
    for _ in range(2):
        with engine(str(tmp_path / "m-00002-of-00003.gguf")) as llm:
            assert generate(llm, PROMPTS) == expected
        monkeypatch.delattr(weights, "read", raising=False)


def test_a_file_of_floats_may_be_quantized_and_no_other(tmp_path):
    def layouts(worker):
        return {w.packed.layout for w in worker.get_model().parameters() if hasattr(w, "packed")}

    file = str(write(tmp_path / "m.gguf", kind="F16"))
    for quantization, expected in ((None, {"float16"}), ("cpu_int4", {"int4", "int8"})):
        with engine(file, quantization=quantization) as llm:
            assert llm.collective_rpc(layouts) == [expected]
    with pytest.raises(Refusal, match="already quantized, with GGUF"), inspecting_models_here():
        EngineArgs(str(write(tmp_path / "q.gguf")), quantization="cpu_int4").create_engine_config()


def patched(path, offset, value):
    data = bytearray(path.read_bytes())
    at = offset(data) if callable(offset) else offset
    data[at : at + len(value)] = value
    path.write_bytes(data)


def after(text, skipped):
    return lambda data: data.index(text.encode()) + len(text) + skipped


HUGE = struct.pack("<Q", 2**62)
DAMAGE = {
    "cut in the weights": (
        lambda f: f.write_bytes(f.read_bytes()[:-64]),
        "cut short.*ffn_down.weight ends",
    ),
    "cut in the header": (lambda f: f.write_bytes(f.read_bytes()[:2000]), "cut short"),
    "only the magic": (lambda f: f.write_bytes(b"GGUF"), "cut short"),
    "empty": (lambda f: f.write_bytes(b""), "no GGUF file"),
    "a pointer": (lambda f: f.write_text("version https://git-lfs"), "LFS pointer"),
    "absent": (Path.unlink, "There is no file"),
    "version": (lambda f: patched(f, 4, b"\x09"), "version 9"),
    "tensor count": (lambda f: patched(f, 8, HUGE), "tensors, more than the file can hold"),
    "key count": (lambda f: patched(f, 16, HUGE), "keys, more than the file can hold"),
    "key length": (lambda f: patched(f, 24, HUGE), "cut short or damaged"),
    "list length": (lambda f: patched(f, after("ggml.tokens", 8), HUGE), "items in a list"),
    "token length": (lambda f: patched(f, after("ggml.tokens", 16), HUGE), "cut short or damaged"),
    "dimension": (
        lambda f: patched(f, after("token_embd.weight", 12), HUGE),
        "token_embd.weight ends",
    ),
    "type": (lambda f: patched(f, after("token_embd.weight", 20), b"\xd2"), "GGUF type 210"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_refused(tmp_path, name):
    damage, message = DAMAGE[name]
    damage(write(tmp_path / "m.gguf"))
    with pytest.raises(Refusal, match=rf"m\.gguf.*{message}|{message}"):
        EngineArgs(str(tmp_path / "m.gguf")).create_engine_config()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "rwkv7"}, "architecture rwkv7.*It reads llama"),
        ({"architecture": "clip"}, "is a projector"),
        ({"keys": {"general.type": "adapter"}}, "GGUF adapter.*--lora-modules"),
        ({"keys": {"general.type": "imatrix"}}, "GGUF imatrix"),
        ({"keys": {"tokenizer.ggml.pre": "novel"}}, "pre-tokenizer novel.*--tokenizer"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "pre-tokenizer default.*--tokenizer"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "kind rwkv.*--tokenizer"),
        ({"keys": {"tokenizer.ggml.merges": None}}, "without merges.*--tokenizer"),
        ({"keys": {"llama.block_count": None}}, "lacks the key llama.block_count"),
        ({"keys": {"llama.block_count": 2**31 - 1}}, "lacks block 1"),
        ({"keys": {"llama.attention.head_count": 0}}, "do not fit"),
        ({"keys": {"llama.attention.clamp_kqv": 8.0}}, "clamp_kqv = 8.0"),
        ({"keys": {"llama.attention.causal": False}}, "causal = False"),
        ({"keys": {"prism.hadamard.version": 1}}, "hadamard"),
        ({"keys": {"llama.rope.scaling.type": "spiral"}}, "scaling spiral"),
        ({"shapes": {"rope_freqs": (16,)}}, "rope_freqs.weight"),
        ({"shapes": {"blk.0.attn_gate": (64, 64)}}, r"blk\.0\.attn_gate\.weight"),
        ({"shapes": {"token_embd": None}}, "lacks token_embd"),
        ({"endianess": gguf.GGUFEndian.BIG, "kind": "F32"}, "big-endian"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_understood_is_refused(tmp_path, options, message):
    with pytest.raises(Refusal, match=rf"m\.gguf .*{message}"):
        described(write(tmp_path / "m.gguf", **options))


def test_another_tokenizer_is_the_way_out(tmp_path):
    tokenizer = str(described(write(tmp_path / "known.gguf")) / "tokenizer")
    file = write(tmp_path / "m.gguf", {"tokenizer.ggml.pre": "novel"})
    with inspecting_models_here():
        config = EngineArgs(str(file), tokenizer=tokenizer).create_model_config()
    assert (config.tokenizer, config.model_weights) == (tokenizer, str(file))


def test_parts_must_all_be_there_and_belong_together(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=4)
    first, second, third = sorted(tmp_path.iterdir())
    (tmp_path / "blob").write_bytes(first.read_bytes())
    with pytest.raises(Refusal, match="one of 3 parts"):
        described(tmp_path / "blob")
    third.write_bytes(second.read_bytes())
    with pytest.raises(Refusal, match="do not belong together"):
        described(first)
    second.unlink()
    with pytest.raises(Refusal, match=f"lacks {second.name}"):
        described(first)
