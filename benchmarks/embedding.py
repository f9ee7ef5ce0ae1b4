"""Embedding texts of mixed lengths, against sentence-transformers and ONNX Runtime."""

import random
import time
from argparse import Namespace
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

from benchmarks import contest, ours
from cpu_backend.plugin.benchmark import Engine

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"]
ONNX = {
    (MODELS[0], "16-bit"): ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    (MODELS[0], "8-bit"): ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
}
TEXTS, MOST_WORDS = 256, 100
TARGET = 1.3


def _texts(seed: int) -> list[str]:
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    generator = random.Random(seed)
    starts = (generator.randrange(len(words) - MOST_WORDS) for _ in range(TEXTS))
    return [" ".join(words[start : start + generator.randint(3, MOST_WORDS)]) for start in starts]


def _ours(engine: Engine, texts: list[str]) -> float:
    began = time.perf_counter()
    engine.llm.embed(texts, use_tqdm=False)
    return len(texts) / (time.perf_counter() - began)


def _timed(embed: Callable[[list[str]], object]) -> contest.Side:
    def rate(number: int) -> float:
        texts, began = _texts(number), time.perf_counter()
        embed(texts)
        return len(texts) / (time.perf_counter() - began)

    return rate


def _onnx_runtime(repository: str, file: str) -> Callable[[list[str]], object]:
    """Batches of 32 texts of like length and mean pooling, as in sentence-transformers."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    options = onnxruntime.SessionOptions()
    # Its threads would go on spinning during our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(hf_hub_download(repository, file), options)
    tokenizer = AutoTokenizer.from_pretrained(repository)

    def embed(texts: list[str]) -> object:
        texts, means = sorted(texts, key=len), []
        for start in range(0, len(texts), 32):
            inputs = tokenizer(texts[start : start + 32], padding=True, return_tensors="np")
            mask = inputs["attention_mask"][..., None]
            means.append((session.run(None, dict(inputs))[0] * mask).sum(1) / mask.sum(1))
        return means

    return embed


def measure(options: Namespace) -> dict[str, Any]:
    models = [options.model] if options.model else MODELS
    rows = (_compare(model, each, options.rounds) for model in models for each in options.formats)
    return {"rows": [row for each in rows for row in each]}


def _compare(model: str, weight_format: str, rounds: int) -> list[dict[str, Any]]:
    from sentence_transformers import SentenceTransformer

    flags = ours.FORMATS[weight_format]
    peers: dict[str, tuple[Callable[[list[str]], object], float | None]] = {
        "sentence-transformers": (SentenceTransformer(model, device="cpu").encode, TARGET)
    }
    if export := ONNX.get((model, weight_format)):
        peers[f"ONNX Runtime, {export[1]}"] = _onnx_runtime(*export), None
    case = f"texts/s, {model.rpartition('/')[2]} {' '.join(flags) or 'defaults'}"
    with ours.start(model, flags, warm_up=False) as remote:
        return [
            contest.hold(
                f"{case}: {name}",
                target,
                rounds,
                lambda number: remote.call(_ours, _texts(number)),
                _timed(embed),
            )
            for name, (embed, target) in peers.items()
        ]
