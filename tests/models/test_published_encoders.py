"""Much-used encoders as they are published, with no flags, and quirks of their checkpoints."""

import json

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.engine.support import engine, two_cpus
from tests.models import media, small
from tests.sweep.compare import Case

full = pytest.mark.full
SENTENCES = ["I loved every minute of it.", "Ada Lovelace left London for Turin.", media.TEXTS[2]]


@torch.inference_mode()
def probabilities(kind, model):
    reference = kind.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [reference(**tokenizer(s, return_tensors="pt")).logits[0].softmax(-1) for s in SENTENCES]


def test_distilbert_classifies():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with engine(model, max_model_len=None) as llm:
        assert small.native_share(llm) > 0.95
        ours = [torch.tensor(each.outputs.probs) for each in llm.classify(SENTENCES)]
    theirs = probabilities(transformers.AutoModelForSequenceClassification, model)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@full
def test_mpnet_embeds():
    model = "sentence-transformers/all-mpnet-base-v2"
    texts = [*SENTENCES, "word " * 380]
    with engine(model, max_model_len=None) as llm:
        assert small.native_share(llm) > 0.95
        ours = torch.tensor([each.outputs.embedding for each in llm.embed(texts)])
    theirs = SentenceTransformer(model, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@full
def test_bert_finds_names():
    model = "dslim/bert-base-NER"
    with engine(model, max_model_len=None) as llm:
        ours = [each.outputs.data for each in llm.encode(SENTENCES, pooling_task="token_classify")]
    theirs = probabilities(transformers.AutoModelForTokenClassification, model)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def worst_error(case, **options):
    with engine(case.folder, **case.options() | options) as llm:
        return max(case.errors(llm))


@pytest.mark.parametrize("name", ["MPNetModel", "DebertaV2ForSequenceClassification"])
def test_relative_positions_match_from_the_checkpoint_and_from_the_store(tmp_path, name):
    case = Case(name, tmp_path)
    assert [worst_error(case) < small.TOLERANCE for _ in range(2)] == [True, True]


@full
@two_cpus
@pytest.mark.parametrize("name", ["MPNetModel", "DebertaModel", "JambaForCausalLM"])
def test_our_own_models_match_on_two_ranks(tmp_path, name):
    assert worst_error(Case(name, tmp_path), tensor_parallel_size=2) < small.TOLERANCE


def test_an_encoder_with_attention_sinks(tmp_path):
    case = Case("OpenAIPrivacyFilterForTokenClassification", tmp_path)
    assert worst_error(case) < small.TOLERANCE


def test_xlm_roberta_with_zero_token_types_and_no_position_embedding_type(tmp_path):
    case = Case("XLMRobertaModel", tmp_path)
    case.reference.embeddings.token_type_embeddings.weight.data.zero_()
    case.reference.save_pretrained(tmp_path)
    assert "position_embedding_type" not in json.loads((tmp_path / "config.json").read_text())
    assert worst_error(case) < small.TOLERANCE
