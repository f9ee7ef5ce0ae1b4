"""Mean KL divergence from the unquantized model, and the bytes that it is bought with."""

import hashlib
import re
from argparse import Namespace
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks import llama_build, machine, ours
from benchmarks.workspace import (
    LARGE_MODEL,
    BenchmarkError,
    cached,
    checkpoint,
    making,
    run,
    say,
    verdict,
)
from cpu_backend.cli.bench_table import table
from cpu_backend.plugin.benchmark import Engine

TOPICS = ("assignment", "naming", "exceptions", "import", "objects", "compound")
TEXT = "\n".join(topics[name] for name in TOPICS)
# The text changes with Python's version, so it is part of every cached file's name.
TEXT_ID = hashlib.sha256(TEXT.encode()).hexdigest()[:8]
CHUNKS, CHUNK_TOKENS = 4, 512
# As llama-perplexity does: the predictions made at these positions of each chunk.
SCORED = range(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)
FLAGS = ("--max-logprobs", "-1")

# The most KL and bytes allowed for the large model.
LIMITS = {"8-bit": (0.0022, 1.82e9), "4-bit": (0.048, 1.02e9)}
# Any other model must be no worse than these.
PEER_KINDS = {"8-bit": "Q8_0", "4-bit": "Q4_K_M"}


def divergences(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """KL(expected || actual) of each row of log-probabilities."""
    return (np.exp(expected) * (expected - actual)).sum(axis=-1, dtype=np.float64)


def reference(model: str) -> dict[str, np.ndarray]:
    """The chunks' tokens, and their log-probabilities from transformers in float32."""
    path = cached(model, f"{TEXT_ID}.reference.npz")
    if not path.exists():
        say("Computing the float32 reference with transformers, once")
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        folder = checkpoint(model)
        ids = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"][: CHUNKS * CHUNK_TOKENS]
        chunks = torch.tensor(ids).view(CHUNKS, CHUNK_TOKENS)
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.inference_mode():
            logits = torch.stack([network(chunk[None]).logits[0, SCORED] for chunk in chunks])
        with making(path) as scratch:
            np.savez(scratch, tokens=chunks.numpy(), logprobs=logits.log_softmax(-1).numpy())
    with np.load(path) as saved:
        return dict(saved)


def _logprobs(engine: Engine, tokens: list[int]) -> np.ndarray:
    """The whole vocabulary's log-probabilities at the scored positions, through vLLM."""
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, prompt_logprobs=-1, flat_logprobs=True, detokenize=False)
    flat = engine.llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)[
        0
    ].prompt_logprobs
    rows = np.full((len(SCORED), engine.llm.model_config.get_vocab_size()), np.nan, np.float32)
    for row, position in zip(rows, SCORED, strict=True):
        # vLLM files a prediction under the token that it predicts.
        entries = slice(flat.start_indices[position + 1], flat.end_indices[position + 1])
        row[flat.token_ids[entries]] = flat.logprobs[entries]
    return rows


def predictions(remote: ours.Remote, expected: dict[str, np.ndarray]) -> np.ndarray:
    """From an engine that was started with FLAGS, for the tokens of a `reference`."""
    return np.stack([remote.call(_logprobs, ids) for ids in expected["tokens"].tolist()])


def _peer(model: str, kind: str) -> dict[str, Any]:
    """llama.cpp's own measurement on the same text, against its F16."""
    text, base = cached(model, f"{TEXT_ID}.txt"), cached(model, f"{TEXT_ID}.kld")
    result, gguf = cached(model, f"{TEXT_ID}.{kind}.log"), llama_build.gguf(model, kind)
    if not result.exists():
        say(f"Running llama-perplexity on {kind}, once")
        text.write_text(TEXT)
        program = (llama_build.binaries() / "llama-perplexity", "-t", machine.describe()["cores"])
        command = (*program, "-f", text, "--no-escape", "-c", CHUNK_TOKENS, "--chunks", CHUNKS)
        if not base.exists():
            with making(base) as scratch:
                run(*command, "-m", llama_build.gguf(model, "F16"), "--kl-divergence-base", scratch)
        result.write_text(
            run(*command, "-m", gguf, "--kl-divergence-base", base, "--kl-divergence")
        )
    mean = re.search(r"Mean\s+KLD:\s+(\S+)", result.read_text())
    if not mean:
        raise BenchmarkError(f"llama-perplexity left no mean KL divergence in {result}.")
    return {"kind": kind, "kl": float(mean[1]), "bytes": gguf.stat().st_size}


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or LARGE_MODEL
    expected = reference(model)
    rows = []
    for weight_format in options.formats:
        flags = (*FLAGS, f"--tensor-parallel-size={options.ranks}")
        with ours.start(model, (*ours.FORMATS[weight_format], *flags)) as remote:
            actual = predictions(remote, expected)
            held = remote.call(Engine.weights).held_bytes
        kl = divergences(expected["logprobs"], actual)
        compared = options.peer and weight_format in LIMITS
        rows.append(
            {
                "format": weight_format,
                "kl": kl.mean(),
                "kl_error": kl.std() / np.sqrt(kl.size),
                "same_top": (actual.argmax(-1) == expected["logprobs"].argmax(-1)).mean(),
                "bytes": held,
                "limits": LIMITS.get(weight_format) if model == LARGE_MODEL else None,
                "peer": _peer(model, PEER_KINDS[weight_format]) if compared else None,
            }
        )
    return {"model": model, "rows": rows}


def _cells(row: dict[str, Any]) -> list[str]:
    limits, peer = row["limits"], row["peer"]
    most = limits or (peer and (peer["kl"], peer["bytes"]))
    return [
        row["format"],
        f"{row['kl']:.5f} ± {row['kl_error']:.5f}",
        f"{row['same_top']:.1%}",
        f"{row['bytes'] / 1e9:.3f}",
        f"{peer['kind']}: {peer['kl']:.5f} in {peer['bytes'] / 1e9:.3f} GB" if peer else "",
        f"{limits[0]} in {limits[1] / 1e9} GB" if limits else "",
        verdict(row["kl"] <= most[0] and row["bytes"] <= most[1]) if most else "",
    ]


def render(report: dict[str, Any]) -> str:
    header = [report["model"], "mean KL", "same top token", "GB", "llama.cpp", "limit", ""]
    return table(header, [_cells(row) for row in report["rows"]])
