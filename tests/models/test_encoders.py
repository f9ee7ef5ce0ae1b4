"""Embeddings, reranking and speech with real models, against their own libraries."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoProcessor, WhisperForConditionalGeneration

from cpu_backend.kernels import attention
from tests.engine.support import engine
from tests.models import media, small

FLOAT32 = {"dtype": "float32", "max_model_len": None}
full = pytest.mark.full


def embed(llm):
    return [each.outputs.embedding for each in llm.embed(media.TEXTS, use_tqdm=False)]


@pytest.fixture(scope="module")
def embeddings():
    return SentenceTransformer(media.MINILM, device="cpu").encode(media.TEXTS)


def test_embeddings_match_and_not_with_a_broken_op(embeddings, monkeypatch):
    with engine(media.MINILM, max_model_len=None) as llm:
        assert small.native_share(llm) > 0.9
        assert media.cosines(embed(llm), embeddings).min() >= 0.9999
        llm.collective_rpc(lambda worker: worker.model_runner.forget_recording())
        assert media.cosines(embed(llm), embeddings).min() >= 0.9999
        attend = attention.encoder_attention
        monkeypatch.setattr(
            attention, "encoder_attention", lambda *given, **_: attend(*given[:6], 20)
        )
        assert media.cosines(embed(llm), embeddings).min() < 0.999


@full
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_embeddings(embeddings, dtype):
    with engine(media.MINILM, dtype=dtype, max_model_len=None) as llm:
        assert media.cosines(embed(llm), embeddings).min() >= 0.999


@full
@pytest.mark.parametrize(("quantization", "least"), [("cpu_int8", 0.998), ("cpu_int4", 0.95)])
def test_quantized_embeddings(embeddings, quantization, least):
    with engine(media.MINILM, quantization=quantization, **FLOAT32) as llm:
        assert media.cosines(embed(llm), embeddings).min() >= least


def test_reranking_matches():
    pairs = [(media.QUERY, text) for text in media.TEXTS]
    expected = CrossEncoder(media.RERANKER, device="cpu").predict(pairs)
    with engine(media.RERANKER, **FLOAT32) as llm:
        scores = [
            each.outputs.score for each in llm.score(media.QUERY, media.TEXTS, use_tqdm=False)
        ]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("dtype", ["auto", pytest.param("bfloat16", marks=full)])
def test_with_batch_invariance_a_score_is_the_same_in_any_batch(dtype):
    with engine(media.RERANKER, {"VLLM_BATCH_INVARIANT": "1"}, dtype=dtype) as llm:
        together = llm.score(media.QUERY, media.TEXTS, use_tqdm=False)
        alone = [llm.score(media.QUERY, text, use_tqdm=False)[0] for text in media.TEXTS]
    assert [each.outputs.score for each in together] == [each.outputs.score for each in alone]


def transcribe(llm, clips):
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompts = [
        {"prompt": start, "multi_modal_data": {"audio": (clip, media.SAMPLE_RATE)}}
        for clip in clips
    ]
    return media.greedy(llm, prompts, 10)


@torch.inference_mode()
def speech_error(results, clips):
    model = WhisperForConditionalGeneration.from_pretrained(media.WHISPER)
    extract = AutoProcessor.from_pretrained(media.WHISPER).feature_extractor
    errors = []
    for result, clip in zip(results, clips, strict=True):
        features = extract(clip, sampling_rate=media.SAMPLE_RATE, return_tensors="pt")
        ids = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]])
        logits = model(**features, decoder_input_ids=ids).logits
        errors.append(media.worst_error(result.outputs[0], logits))
    return max(errors)


def test_speech_matches_and_not_with_a_broken_op(monkeypatch):
    samples = media.speech()[1]
    clips = [samples, samples[: len(samples) // 3]]
    with engine(media.WHISPER, **FLOAT32) as llm:
        assert small.native_share(llm) > 0.9
        results = transcribe(llm, clips)
        assert "how are you" in results[0].outputs[0].text.lower()
        assert speech_error(results, clips) < small.TOLERANCE
        assert transcribe(llm, clips[1:])[0].outputs[0].logprobs == results[1].outputs[0].logprobs
        llm.collective_rpc(lambda worker: worker.model_runner.forget_recording())
        attend = attention.paged_attention
        monkeypatch.setattr(
            attention,
            "paged_attention",
            lambda *given, **options: attend(
                *given[:6], given[6] / (1 + options["cross"]), **options
            ),
        )
        assert speech_error(transcribe(llm, clips[:1]), clips[:1]) > 10 * small.TOLERANCE


@full
def test_quantized_speech():
    with engine(media.WHISPER, quantization="cpu_int8", **FLOAT32) as llm:
        (result,) = transcribe(llm, [media.speech()[1]])
    assert "how are you" in result.outputs[0].text.lower()
