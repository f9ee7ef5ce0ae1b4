"""Speculative decoding against the same model without it, one request at a time."""

import json
import random
import time
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import ours
from benchmarks.workspace import LARGE_MODEL, SMALL_MODEL, BenchmarkError, say, verdict
from cpu_backend.cli.bench_table import table
from cpu_backend.plugin.benchmark import Engine

PROMPTS = Path(__file__).resolve().parents[2] / "shared" / "prompts.json"
NEW_TOKENS = 96
KINDS = ("chat", "edit", "hopeless")
METHODS = {
    "draft": {"model": SMALL_MODEL, "num_speculative_tokens": 6},
    "ngram": {
        "method": "ngram",
        "num_speculative_tokens": 10,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 5,
    },
}
# Hopeless answers are drawn evenly from a few tokens, so that drafts are made and fail.
_HOPELESS, _HOPELESS_CHOICES = 5, 10
# The prompts, the temperature and the ratio to reach.
CASES: dict[str, list[tuple[str, float, float | None]]] = {
    "draft": [("chat", 0, 1.4), ("chat", 0.7, None), ("hopeless", 1, 0.95)],
    "ngram": [("edit", 0, 1.8), ("hopeless", 1, 0.95)],
}


def _answer(engine: Engine, text: str, temperature: float, hopeless: bool) -> dict[str, Any]:
    """The time includes the prompt's."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=temperature, max_tokens=NEW_TOKENS, seed=0)
    if hopeless:  # A draft model does not know of these. N-grams recur, and foretell nothing.
        vocabulary = range(engine.llm.model_config.get_vocab_size())
        params.allowed_token_ids = random.Random(0).sample(vocabulary[100:], _HOPELESS_CHOICES)
        # The bias makes their logits positive, and the penalty then divides them to nearly 0.
        params.logit_bias = dict.fromkeys(params.allowed_token_ids, 100.0)
        params.repetition_penalty = 1000
    engine.llm.reset_prefix_cache()
    began = time.perf_counter()
    (result,) = engine.llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)
    tokens = list(result.outputs[0].token_ids)
    return {"speed": len(tokens) / (time.perf_counter() - began), "tokens": tokens}


def _case(
    sides: dict[str, ours.Remote], texts: list[str], temperature: float, hopeless: bool
) -> dict[str, Any]:
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    for number, text in enumerate(texts):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            runs[name].append(sides[name].call(_answer, text, temperature, hopeless))
        say(f"[{number + 1}] " + ", ".join(f"{k} {v[-1]['speed']:.1f}" for k, v in runs.items()))
    pairs = zip(*runs.values(), strict=True)
    same = sum(one["tokens"] == other["tokens"] for one, other in pairs)
    return {"same": same} | {name: [run["speed"] for run in each] for name, each in runs.items()}


def measure(options: Namespace) -> dict[str, Any]:
    if not options.prompts.is_file():
        raise BenchmarkError(
            f"{options.prompts} is absent. Give --prompts a JSON file with lists `chat` and `edit`."
        )
    prompts, model = json.loads(options.prompts.read_text()), options.model or LARGE_MODEL
    prompts["hopeless"], rows = prompts["chat"][:_HOPELESS], []
    for weight_format in options.formats:
        flags = ours.FORMATS[weight_format]
        with ours.start(model, flags) as plain:
            for method in options.methods:
                config = json.dumps(METHODS[method])
                with ours.start(model, [*flags, "--speculative-config", config]) as drafting:
                    for kind, temperature, target in CASES[method]:
                        if kind not in options.kinds:
                            continue
                        sides = {"with": drafting, "without": plain}
                        row = _case(sides, prompts[kind], temperature, kind == "hopeless")
                        case = f"{weight_format}, {method}, {kind}, temperature {temperature}"
                        rows.append(row | {"case": case, "target": target})
    return {"model": model, "rows": rows}


def _cells(row: dict[str, Any]) -> list[str]:
    ratios = [one / other for one, other in zip(row["with"], row["without"], strict=True)]
    ratio, target = median(ratios), row["target"]
    return [
        row["case"],
        f"{median(row['with']):.1f}",
        f"{median(row['without']):.1f}",
        f"{ratio:.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{row['same']} of {len(ratios)}",
        f"{target} {verdict(ratio >= target)}" if target else "",
    ]


def render(report: dict[str, Any]) -> str:
    header = [report["model"], "tokens/s", "without", "ratio", "same output", "target"]
    return table(header, [_cells(row) for row in report["rows"]])
