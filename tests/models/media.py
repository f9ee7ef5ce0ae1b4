"""Texts, pictures and speech for the tests, and what transformers makes of them."""

import io
import shutil
import subprocess

import pytest
import soundfile
import soxr
import torch
from PIL import Image, ImageDraw

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

QUERY = "What is the capital of France?"
TEXTS = ["Paris is the capital of France.", "Hi", "Bees make honey from nectar. " * 25]
SPOKEN = "Hello, how are you today?"
SAMPLE_RATE = 16_000


def speech():
    """As a WAV file's bytes, and as samples."""
    if shutil.which("espeak-ng") is None:
        pytest.skip("espeak-ng is not installed")
    command = ["espeak-ng", "-v", "en-us", "-s", "130", "--stdout", SPOKEN]
    wave = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    return wave, soxr.resample(samples, rate, SAMPLE_RATE)


def picture(width=160, height=120):
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).circle((width // 2, height // 2), min(width, height) // 3, "red")
    return image


def greedy(llm, prompts, max_tokens):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0)
    return llm.generate(prompts, params, use_tqdm=False)


def worst_error(output, logits):
    """`logits` are the reference's, and end with those of the generated tokens."""
    steps = zip(output.token_ids, output.logprobs, strict=True)
    theirs = logits[0, -len(output.token_ids) :].log_softmax(-1)
    pairs = zip(steps, theirs, strict=True)
    return max(abs(ours[token].logprob - float(row[token])) for (token, ours), row in pairs)


def cosines(a, b):
    return torch.cosine_similarity(torch.as_tensor(a), torch.as_tensor(b))
