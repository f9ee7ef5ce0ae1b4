"""The default drafts against CPU_BACKEND_SPECULATION=0, on real prompts."""

import json
import os
import random
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks import ours
from benchmarks.server import serve
from benchmarks.targets import LEAST_GAIN
from benchmarks.workspace import LARGE_MODEL, BenchmarkError, say, verdict
from cpu_backend.cli.bench_table import table
from cpu_backend.host.settings import SPECULATION
from cpu_backend.plugin.benchmark import Engine

PROMPTS = Path(__file__).resolve().parents[2] / "shared" / "prompts.json"
NEW_TOKENS, CONTEXT, STREAMS = 96, 4096, 16
_ROUNDS, _STARTS, _HOPELESS_CHOICES = 5, 3, 10
_CHAT_GAIN, _EDIT_GAIN, _LONGEST_START = 1.5, 1.8, 1.15
# Both engines are loaded at once, so neither may plan with all the memory.
_FLAGS = ("--kv-cache-memory-bytes=2G", "--max-model-len=-1", "--enable-trace-replay")


@dataclass(frozen=True)
class Case:
    texts: str
    """Which list of the prompts' file."""
    temperature: float = 0
    is_hopeless: bool = False
    """The answer is forced to be random among a few tokens, so that drafts are made and fail."""
    streams: int = 1
    context: int = 0
    """Tokens of other text before the prompt. They are cached, and so not timed."""


CASES = {
    "chat": Case("chat"),
    "sampled": Case("chat", temperature=0.7),
    "edit": Case("edit"),
    "hopeless": Case("chat", is_hopeless=True),
    "streams": Case("chat", streams=STREAMS),
    "long": Case("chat", context=CONTEXT),
}
KINDS = [*CASES, "start"]


def _answer(engine: Engine, texts: list[str], case: Case, seed: int) -> dict[str, Any]:
    """The time includes the prompt's."""
    from pydoc_data.topics import topics

    from vllm import SamplingParams

    llm, params = engine.llm, SamplingParams(temperature=case.temperature, seed=0)
    params.max_tokens = NEW_TOKENS
    if case.is_hopeless:
        luck = random.Random(seed)
        choices = luck.sample(range(100, llm.model_config.get_vocab_size()), _HOPELESS_CHOICES)
        params.trace_decode_token_ids = luck.choices(choices, k=NEW_TOKENS)
    if case.context:
        tokenizer = llm.get_tokenizer()
        manual = "".join(topics.values())[: 8 * case.context]
        context = tokenizer.decode(tokenizer.encode(manual)[: case.context])
        texts = [f"{context}\n\nLeave that aside. {text}" for text in texts]
    chats = [[{"role": "user", "content": text}] for text in texts]
    if case.context:
        llm.chat(chats, SamplingParams(max_tokens=1), use_tqdm=False)
    else:
        llm.reset_prefix_cache()
    began = time.perf_counter()
    tokens = [list(each.outputs[0].token_ids) for each in llm.chat(chats, params, use_tqdm=False)]
    return {"speed": sum(map(len, tokens)) / (time.perf_counter() - began), "tokens": tokens}


def _compare(sides: dict[str, ours.Remote], case: Case, texts: list[str]) -> dict[str, Any]:
    batches = [[text] for text in texts]
    if case.streams > 1:
        batches = [(texts * case.streams)[: case.streams]] * 2 * _ROUNDS
    elif case.context:
        batches = batches[:_ROUNDS]
    elif len(batches) < _ROUNDS:
        batches *= 3
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    for number, batch in enumerate(batches):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            runs[name].append(sides[name].call(_answer, batch, case, number))
        say(f"[{number + 1}] " + ", ".join(f"{k} {v[-1]['speed']:.1f}" for k, v in runs.items()))
    pairs = zip(*runs.values(), strict=True)
    same = sum(one["tokens"] == other["tokens"] for one, other in pairs)
    return {"same": same} | {name: [run["speed"] for run in each] for name, each in runs.items()}


def _sides(flags: Sequence[str], config: str | None) -> Iterator[tuple[str, Sequence[str]]]:
    """The flags of each, while the environment is its own."""
    with mock.patch.dict(os.environ, {SPECULATION: "1"}):
        yield "with", [*flags, "--speculative-config", config] if config else flags
    yield "without", flags


def _starts(model: str, flags: Sequence[str], config: str | None) -> dict[str, Any]:
    """Seconds until a server is healthy. The first round may have filled the store."""
    seconds: dict[str, list[float]] = {}
    for _ in range(1 + _STARTS):
        for name, own in _sides(flags, config):
            with serve(model, own) as server:
                seconds.setdefault(name, []).append(server.start_seconds)
    return {name: each[1:] for name, each in seconds.items()}


def _target(model: str, weight_format: str, kind: str) -> float:
    if model == LARGE_MODEL and kind == "edit":
        return _EDIT_GAIN
    return (
        _CHAT_GAIN
        if (model, weight_format, kind) == (LARGE_MODEL, "16-bit", "chat")
        else LEAST_GAIN
    )


def measure(options: Namespace) -> dict[str, Any]:
    if not options.prompts.is_file():
        raise BenchmarkError(
            f"{options.prompts} is absent. Give --prompts a JSON file with lists `chat` and `edit`."
        )
    prompts, model = json.loads(options.prompts.read_bytes()), options.model or LARGE_MODEL
    rows, kinds = [], [kind for kind in options.kinds if kind in CASES]
    for weight_format in options.formats:
        flags = ours.FORMATS[weight_format]
        with ExitStack() as running:
            sides = {
                name: running.enter_context(ours.start(model, own))
                for name, own in _sides([*flags, *_FLAGS], options.config)
            }
            drafter = sides["with"].call(Engine.drafter)["name"]
            for kind in kinds:
                say(f"{weight_format}, {kind}, drafted by {drafter}")
                row = _compare(sides, CASES[kind], prompts[CASES[kind].texts])
                row |= {"case": f"{weight_format}, {kind}", "drafter": drafter}
                rows.append(row | {"target": _target(model, weight_format, kind)})
        if "start" in options.kinds:
            row = {"case": f"{weight_format}, warm start in seconds", "most": _LONGEST_START}
            rows.append(row | _starts(model, flags, options.config))
    return {"model": model, "rows": rows, "failed": not all(map(_is_met, rows))}


def _ratios(row: dict[str, Any]) -> list[float]:
    return [one / other for one, other in zip(row["with"], row["without"], strict=True)]


def _is_met(row: dict[str, Any]) -> bool:
    if "most" in row:
        return median(_ratios(row)) <= row["most"]
    return median(_ratios(row)) >= row["target"] and row["same"] == len(row["with"])


def _cells(row: dict[str, Any]) -> list[str]:
    ratios = _ratios(row)
    return [
        row["case"],
        f"{median(row['with']):.1f}",
        f"{median(row['without']):.1f}",
        f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{row['same']} of {len(ratios)}" if "same" in row else "",
        f"{row.get('target') or row['most']} {verdict(_is_met(row))}",
    ]


def render(report: dict[str, Any]) -> str:
    header = [report["model"], "tokens/s", "without", "ratio", "same output", "target"]
    return table(header, [_cells(row) for row in report["rows"]])
