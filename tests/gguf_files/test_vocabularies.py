"""Our tokenizers, against the vectors in llama.cpp's source and the models' own tokenizers."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from benchmarks import llama_build
from cpu_backend.errors import Refusal
from cpu_backend.plugin.loader.gguf.location import Location
from cpu_backend.plugin.loader.gguf.tokenizer import Vocabulary

pytestmark = pytest.mark.full

WITH_VECTORS = """
    bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt
    phi-3 qwen2 qwen35 refact starcoder
"""


def vocabulary_file(name):
    return llama_build.source() / "models" / f"ggml-vocab-{name}.gguf"


def tokenizer_of(name, folder):
    with Location(str(vocabulary_file(name))).opened() as model:
        for file, text in Vocabulary(model).files().items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text)
    return AutoTokenizer.from_pretrained(folder)


def test_no_vectors_are_left_out():
    found = vocabulary_file("").parent.glob("*.gguf.inp")
    assert {Path(each.stem).stem.removeprefix("ggml-vocab-") for each in found} == set(
        WITH_VECTORS.split()
    )


@pytest.mark.parametrize("name", WITH_VECTORS.split())
def test_the_tokens_are_those_of_llama_cpp(name, tmp_path):
    tokenizer, file = tokenizer_of(name, tmp_path), vocabulary_file(name)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()
    ]
    assert len(texts) == len(expected) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    if name != "bert-bge":
        assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("llama-spm", [1], []),
        ("llama-bpe", [128000], []),
        ("qwen2", [], []),
        ("bert-bge", [101], [102]),
    ],
)
def test_a_text_gets_its_first_and_last_tokens(name, first, last, tmp_path):
    tokenizer = tokenizer_of(name, tmp_path)
    assert tokenizer.encode("a") == [
        *first,
        *tokenizer.encode("a", add_special_tokens=False),
        *last,
    ]


@pytest.mark.parametrize("name", ["aquila", "gpt-neox"])
def test_a_file_that_names_no_pre_tokenizer_is_refused(name, tmp_path):
    with pytest.raises(Refusal, match=r"pre-tokenizer default.*--tokenizer"):
        tokenizer_of(name, tmp_path)


def test_a_unigram_vocabulary_is_that_of_its_source(tmp_path):
    """llama.cpp has no vectors for it."""
    ours, original = (
        tokenizer_of("nomic-bert-moe", tmp_path),
        AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base"),
    )
    texts = Path(f"{vocabulary_file('llama-spm')}.inp").read_text().split("\n__ggml_vocab_test__\n")
    assert ours(texts).input_ids == original(texts).input_ids
    assert ours("a", "b").input_ids == original("a", "b").input_ids
