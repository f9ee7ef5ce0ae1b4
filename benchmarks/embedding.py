"""Embedding texts of mixed lengths, against sentence-transformers. Both compute in float32."""

import random
import time
from argparse import Namespace
from pydoc_data.topics import topics
from typing import Any

from benchmarks import contest, ours
from cpu_backend.plugin.workloads import Engine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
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


def measure(options: Namespace) -> dict[str, Any]:
    from sentence_transformers import SentenceTransformer

    model, rows = options.model or MODEL, []
    peer = SentenceTransformer(model, device="cpu")

    def theirs(number: int) -> float:
        texts, began = _texts(number), time.perf_counter()
        peer.encode(texts)
        return len(texts) / (time.perf_counter() - began)

    for weight_format in options.formats:
        flags = ["--dtype", "float32", *ours.FORMATS[weight_format]]
        with ours.start(model, flags, warm_up=False) as remote:
            sides = (lambda number: remote.call(_ours, _texts(number))), theirs
            case = f"texts/s, {' '.join(flags)}: sentence-transformers"
            rows.append(contest.hold(case, TARGET, options.rounds, *sides))
    return {"model": model, "rows": rows}
