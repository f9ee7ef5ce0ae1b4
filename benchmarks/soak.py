"""Mixed, cancelled and bad requests against three models on one port, of which one is killed.

The chat model drafts, and keeps prefixes on disk. Its KV cache is too small for all its requests.
"""

import math
import os
import random
import re
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

import openai
import psutil

from benchmarks import ours
from benchmarks.server import Server, serve_models
from benchmarks.several_models import entries, texts
from benchmarks.workspace import SMALL_MODEL, empty_store, say, verdict
from cpu_backend.cli.bench_table import table
from cpu_backend.host.settings import PREFIX_CACHE_SIZE, SPECULATION
from cpu_backend.store.blocks import BlockFiles

CONTEXT = 512
FLAGS = (f"--max-model-len={CONTEXT}", "--num-gpu-blocks-override=14")
MOST_GROWTH = 0.02
_CLIENTS, _WARM_UP_SHARE, _KILL_SHARE = 8, 0.25, 0.1
_DISK_BYTES = 256 << 20
_POOLER_ROUNDING = 1e-5  # Relative. PyTorch sums in another order for another batch.
_PROBE = [{"role": "user", "content": "What is the capital of France?"}]

_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"top_k": 20, "min_p": 0.05, "seed": 1},
    {"n": 3},
    {"logprobs": 5},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": ["the", "\n"], "ignore_eos": False},
    {"logit_bias": {"28": 5}, "bad_words": ["and"]},
    {"structured_outputs": {"regex": "[a-z ]+"}, "ignore_eos": False},
]
REFUSED: list[dict[str, Any]] = [
    {"prompt": ""},
    {"prompt": []},
    {"prompt": [5] * (CONTEXT + 1)},
    {"prompt": [-1]},
    {"prompt": [2**31]},
    {"max_tokens": 0},
    {"temperature": -1},
    {"top_p": 0},
    {"logprobs": 10**6},
    {"allowed_token_ids": [2**31]},
    {"logit_bias": {str(2**31): 1}},
    {"structured_outputs": {"regex": "("}},
]
# vLLM may refuse these or answer them.
EXTREME: list[dict[str, Any]] = [
    {"temperature": 1e-30},
    {"temperature": 1e30, "top_k": 2**62, "top_p": 1e-30},
    {"repetition_penalty": 1e30},
    {"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 4},
    {"stop_token_ids": [2**31, -1], "min_tokens": 4},
]


def outcome(client: openai.OpenAI, model: str, body: dict[str, Any], chunks: int | None) -> str:
    """Sends a request. With `chunks` it streams, and hangs up after so many."""
    try:
        answer: Any = client.completions.create(
            model=model, prompt=[5], stream=chunks is not None, extra_body=body
        )
        if chunks is None:
            ends = [choice.finish_reason for choice in answer.choices]
        else:
            ends = []
            with answer:
                for number, chunk in enumerate(answer):
                    if number == chunks:
                        return "cancelled"
                    ends += [each.finish_reason for each in chunk.choices if each.finish_reason]
    except openai.BadRequestError:
        return "refused"
    except openai.APIError as error:
        return f"FAULT: {error}"
    whole = len(ends) == body.get("n", 1) and set(ends) <= {"stop", "length"}
    return "answered" if whole else f"FAULT: ended with {ends}"


@dataclass
class Outage:
    """When the chat model's server was killed."""

    began: float | None = None

    def explains(self, sent: float) -> bool:
        """A request that comes later than it takes to notice a death waits for the restart."""
        return self.began is not None and sent - 1 < self.began < time.monotonic()


def _client(server: Server, model: str, seed: int, deadline: float, outage: Outage) -> Counter[str]:
    luck, seen = random.Random(seed), Counter[str]()
    with server.client() as client:
        while (sent := time.monotonic()) < deadline:
            shared = random.Random(luck.randrange(8)).choices(range(100, 40000), k=128)
            prompt = luck.choices(range(100, 40000), k=luck.choice([1, 8, 60, 250]))
            body = {"prompt": shared * luck.randrange(2) + prompt, "ignore_eos": True}
            body |= {"max_tokens": luck.choice([4, 30, 120]), **luck.choice(_OPTIONS)}
            body["priority"] = luck.choice([0, 0, 0, -1, 1])
            chunks, allowed = luck.choice([None, None, 1, 10, 10**6]), {"answered", "cancelled"}
            if luck.random() < 0.15:
                bad = luck.choice(REFUSED + EXTREME)
                body, chunks = {"max_tokens": 8, **bad}, None
                allowed = {"refused"} if bad in REFUSED else {"refused", "answered"}
            result = outcome(client, model, body, chunks)
            if "being restarted" in result and outage.explains(sent):
                seen["ended by the kill"] += 1
            else:
                seen[result if result in allowed else f"FAULT: {result}: {str(body)[-200:]}"] += 1
    return seen


def _pooling_client(server: Server, name: str, deadline: float) -> Counter[str]:
    """The first text is always the same, and so must its result be. Pauses let the model sleep."""
    seen, expected, (first,) = Counter[str](), None, texts(1)
    while time.monotonic() < deadline:
        batch = [first, *texts(random.randrange(8))]
        if name == "embed":
            answer = server.post("/v1/embeddings", {"model": name, "input": batch})
            result = answer["data"][0]["embedding"]
        else:
            body = {"model": name, "query": "cat", "documents": batch}
            results = server.post("/rerank", body)["results"]
            result = [each["relevance_score"] for each in results if each["index"] == 0]
        expected = expected or result
        is_same = math.dist(result, expected) <= _POOLER_ROUNDING * math.hypot(*expected)
        seen[f"{name} answered" if is_same else f"FAULT: {name} changed its answer"] += 1
        time.sleep(random.choice([0, 0, 0.5, 3]))
    return seen


def _kill_first_model(server: Server) -> None:
    def is_its_server(process: psutil.Process) -> bool:
        return any(str(each.laddr).endswith("/0/http") for each in process.net_connections("unix"))

    next(filter(is_its_server, server.processes())).kill()


def drive(server: Server, model: str, seconds: float, is_routed: bool = False) -> dict[str, Any]:
    began, memory, probes, outage = time.monotonic(), [], Counter[str](), Outage()
    with server.client() as client, ThreadPoolExecutor(_CLIENTS + 2) as pool:

        def probe() -> str:
            options: dict[str, Any] = {"messages": _PROBE, "temperature": 0, "max_tokens": 7}
            return client.chat.completions.create(model=model, **options).choices[0].message.content

        expected, end = probe(), began + seconds
        runs = [pool.submit(_client, server, model, n, end, outage) for n in range(_CLIENTS)]
        for name in ("embed", "rerank") if is_routed else ():
            runs.append(pool.submit(_pooling_client, server, name, end))
        while not all(run.done() for run in runs):
            probes[probe()] += 1
            memory.append((time.monotonic() - began, server.memory()))
            if is_routed and not outage.began and memory[-1][0] > _KILL_SHARE * seconds:
                outage.began = time.monotonic()
                _kill_first_model(server)
            time.sleep(1)
        outcomes = sum((run.result() for run in runs), Counter[str]())
    warm = [sizes for moment, sizes in memory if moment > _WARM_UP_SHARE * seconds]
    some = len(warm) // 10 + 1
    return {
        "outcomes": dict(outcomes),
        "probe": expected,
        "probes": dict(probes),
        "preemptions": round(server.metric("vllm:num_preemptions_total")),
        "memory": memory,
        "growth": {
            kind: [median(sizes[kind] for sizes in end) for end in (warm[:some], warm[-some:])]
            for kind in warm[0]
        },
    }


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or SMALL_MODEL, []
    for weight_format in options.formats:
        flags = [word for flag in FLAGS for word in flag.split("=")]
        models = entries(model, [*ours.FORMATS[weight_format], *flags])
        models["rerank"]["idle-seconds"] = 2
        with empty_store() as folder:
            os.environ |= {SPECULATION: "1", PREFIX_CACHE_SIZE: f"{_DISK_BYTES >> 20}MiB"}
            with serve_models(models) as server:
                say(f"Soaking for {options.minutes} minutes")
                row = drive(server, "chat", 60 * options.minutes, is_routed=True)
                row["restarts"] = server.metric("cpu_backend_model_restarts_total")
                row["drafts"] = server.metric("vllm:spec_decode_num_accepted_tokens_total")
                hits = re.findall(r'_hits_total.*"kv_blocks".* (\S+)', server.get("/metrics"))
            row["blocks"] = sum(map(float, hits))
            row["disk"] = sum(BlockFiles(folder, _DISK_BYTES).sizes())
            rows.append({"format": weight_format} | row)
    return {"model": model, "rows": rows}


def render(report: dict[str, Any]) -> str:
    def lines(row: dict[str, Any]) -> str:
        probes = row["probes"]
        right = probes.get(row["probe"], 0)
        cells = [
            *([name, str(n), verdict("FAULT" not in name)] for name, n in row["outcomes"].items()),
            ["preemptions", str(row["preemptions"]), verdict(row["preemptions"] > 0)],
            ["restarts", f"{row['restarts']:.0f}", verdict(row["restarts"] == 1)],
            ["accepted drafts", f"{row['drafts']:.0f}", verdict(row["drafts"] > 0)],
            ["blocks read from disk", f"{row['blocks']:.0f}", verdict(row["blocks"] > 0)],
            ["MiB on disk", str(row["disk"] >> 20), verdict(row["disk"] <= _DISK_BYTES)],
            [
                "right probes",
                f"{right} of {sum(probes.values())}",
                verdict(len(probes) == 1 and right > 0),
            ],
        ]
        for kind, (before, after) in row["growth"].items():
            growth = f"{after / before - 1:+.2%} of {before / 1e9:.2f} GB"
            steady = after < before * (1 + MOST_GROWTH)
            cells.append([f"{kind} memory after warm-up", growth, verdict(steady)])
        return table([f"{report['model']}, {row['format']}", "", ""], cells)

    return "\n".join(map(lines, report["rows"]))
