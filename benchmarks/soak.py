"""Mixed, cancelled and bad requests against a server whose KV cache is too small for them all."""

import random
import re
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import openai

from benchmarks import ours
from benchmarks.server import Server, serve
from benchmarks.workspace import SMALL_MODEL, say, verdict
from cpu_backend.cli.bench_table import table

CONTEXT = 512
FLAGS = (f"--max-model-len={CONTEXT}", "--num-gpu-blocks-override=14")
MOST_GROWTH = 0.02
_CLIENTS, _WARM_UP_SHARE = 8, 0.25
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


def _client(server: Server, model: str, seed: int, deadline: float) -> Counter[str]:
    luck, seen = random.Random(seed), Counter[str]()
    shared = random.Random(0).choices(range(100, 40000), k=128)
    with server.client() as client:
        while time.monotonic() < deadline:
            prompt = luck.choices(range(100, 40000), k=luck.choice([1, 8, 60, 250]))
            body = {"prompt": shared * luck.randrange(2) + prompt, "ignore_eos": True}
            body |= {"max_tokens": luck.choice([4, 30, 120]), **luck.choice(_OPTIONS)}
            chunks, allowed = luck.choice([None, None, 1, 10, 10**6]), {"answered", "cancelled"}
            if luck.random() < 0.15:
                bad = luck.choice(REFUSED + EXTREME)
                body, chunks = {"max_tokens": 8, **bad}, None
                allowed = {"refused"} if bad in REFUSED else {"refused", "answered"}
            result = outcome(client, model, body, chunks)
            seen[result if result in allowed else f"FAULT: {result}: {str(body)[-200:]}"] += 1
    return seen


def drive(server: Server, model: str, seconds: float) -> dict[str, Any]:
    began, memory, probes = time.monotonic(), [], Counter[str]()
    with server.client() as client, ThreadPoolExecutor(_CLIENTS) as pool:

        def probe() -> str:
            options: dict[str, Any] = {"messages": _PROBE, "temperature": 0, "max_tokens": 7}
            return client.chat.completions.create(model=model, **options).choices[0].message.content

        expected = probe()
        runs = [pool.submit(_client, server, model, n, began + seconds) for n in range(_CLIENTS)]
        while not all(run.done() for run in runs):
            probes[probe()] += 1
            memory.append((time.monotonic() - began, server.memory()))
            time.sleep(1)
        outcomes = sum((run.result() for run in runs), Counter[str]())
    warm = [sizes for moment, sizes in memory if moment > _WARM_UP_SHARE * seconds]
    some = len(warm) // 10 + 1
    preemptions = re.findall(r"^vllm:num_preemptions_total\S* (\S+)", server.get("/metrics"), re.M)
    return {
        "outcomes": dict(outcomes),
        "probe": expected,
        "probes": dict(probes),
        "preemptions": round(sum(map(float, preemptions))),
        "memory": memory,
        "growth": {
            kind: [median(sizes[kind] for sizes in end) for end in (warm[:some], warm[-some:])]
            for kind in warm[0]
        },
    }


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or SMALL_MODEL, []
    for weight_format in options.formats:
        with serve(model, [*ours.FORMATS[weight_format], *FLAGS]) as server:
            say(f"Soaking for {options.minutes} minutes")
            rows.append({"format": weight_format} | drive(server, model, 60 * options.minutes))
    return {"model": model, "rows": rows}


def render(report: dict[str, Any]) -> str:
    def lines(row: dict[str, Any]) -> str:
        probes = row["probes"]
        right = probes.get(row["probe"], 0)
        cells = [
            *([name, str(n), verdict("FAULT" not in name)] for name, n in row["outcomes"].items()),
            ["preemptions", str(row["preemptions"]), verdict(row["preemptions"] > 0)],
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
