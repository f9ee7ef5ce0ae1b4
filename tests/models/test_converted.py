"""Generating models that vLLM turns into embedders and rerankers."""

import json
import logging

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from cpu_backend.errors import Refusal
from tests.engine.support import TINY_VOCAB, engine, tiny_model, token_prompts

full = pytest.mark.full
(PROMPT,) = token_prompts([20])
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def save_tokenizer(folder, **rows):
    words = {row: word for word, row in rows.items()}
    vocabulary = {words.get(row, f"w{row}"): row for row in range(TINY_VOCAB)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="w0").save_pretrained(folder)


def score(model, **options):
    with engine(model, runner="pooling", hf_overrides=dict(RERANKER), **options) as llm:
        (result,) = llm.classify({"prompt_token_ids": PROMPT}, use_tqdm=False)
    return result.outputs.probs[0]


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=full)])
def test_a_rerankers_head_follows_its_tokenizer(tmp_path, caplog, monkeypatch, tied):
    model = tiny_model(tmp_path, "qwen3", tie_word_embeddings=tied)
    logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([PROMPT])).logits[0, -1]
    for no, yes, warm in ((10, 11, False), (12, 10, False), (10, 11, True)):
        save_tokenizer(tmp_path, no=no, yes=yes)
        caplog.clear()
        # A process's first engine sets the logger up again.
        monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
        assert score(model) == pytest.approx((logits[yes] - logits[no]).sigmoid().item(), abs=1e-4)
        assert ("Found the weights" in caplog.text) == warm


@full
def test_a_token_that_the_tokenizer_lacks_is_refused(tmp_path):
    model = tiny_model(tmp_path, "qwen3")
    save_tokenizer(tmp_path, no=10, Yes=11)
    with pytest.raises(Refusal, match="names 'yes'"):
        score(model)


@full
def test_a_reranker_without_the_output_head_is_refused(tmp_path, request):
    torch.use_deterministic_algorithms(True)  # Uninitialized memory is then NaN.
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = tiny_model(tmp_path, "qwen3")
    AutoModel.from_pretrained(model).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, no=10, yes=11)
    with pytest.raises(Refusal, match="lacks the output head"):
        score(model)


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=full)])
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3", marks=full)])
def test_a_decoder_embeds(tmp_path, family, tied):
    model = tiny_model(tmp_path, family, tie_word_embeddings=tied)
    hidden = AutoModel.from_pretrained(model)(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    save_tokenizer(tmp_path)
    with engine(model, runner="pooling") as llm:
        (result,) = llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)
    assert torch.allclose(torch.tensor(result.outputs.embedding), hidden / hidden.norm(), atol=1e-4)


@full
def test_a_dense_module_is_read_at_every_start_or_refused(tmp_path):
    model = tiny_model(tmp_path, "qwen3")
    save_tokenizer(tmp_path)
    hidden = AutoModel.from_pretrained(model)(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    modules = [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (dense := tmp_path / "2_Dense").mkdir()
    sizes = {"in_features": 96, "out_features": 8, "bias": False}
    (dense / "config.json").write_text(json.dumps(sizes))
    with pytest.raises(Refusal, match="2_Dense"), engine(model, runner="pooling"):
        pass
    for weight in torch.randn(2, 8, 96):
        save_file({"linear.weight": weight}, dense / "model.safetensors")
        with engine(model, runner="pooling") as llm:
            (result,) = llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)
        expected = torch.nn.functional.normalize(weight @ hidden, dim=0)
        assert torch.allclose(torch.tensor(result.outputs.embedding), expected, atol=1e-4)
