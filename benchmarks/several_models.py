"""A chat model, an embedder and a reranker behind one port, against a server for each."""

import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from benchmarks import contest, ours
from benchmarks.server import Server, random_prompt, serve, serve_models
from benchmarks.workspace import EMBEDDER, LARGE_MODEL, RERANKER, SMALL_MODEL

MOST_MEMORY, LEAST_ALONE, LEAST_TOGETHER, MOST_WAKE = 0.65, 0.95, 0.85, 0.25
_TEXTS, _SECONDS_ALONE, _SECONDS_TOGETHER = 16, 2, 8
_WORDS = ("the", "of", "a", "cat", "sat", "on", "mat", "rain", "fell", "over", "old", "towns")


def texts(count: int) -> list[str]:
    return [" ".join(random.choices(_WORDS, k=40)) for _ in range(count)]


def _chat(server: Server) -> int:
    return len(list(server.arrivals("chat", random_prompt(8), 32)))


def _embed(server: Server) -> int:
    body = {"model": "embed", "input": texts(_TEXTS), "encoding_format": "base64"}
    return len(server.post("/v1/embeddings", body)["data"])


def _rerank(server: Server) -> int:
    body = {"model": "rerank", "query": "Where did the cat sit?", "documents": texts(_TEXTS)}
    return len(server.post("/rerank", body)["results"])


_WORK: dict[str, Callable[[Server], int]] = {"chat": _chat, "embed": _embed, "rerank": _rerank}


def _rate(server: Server, name: str, seconds: float, _: int = 0) -> float:
    """Only what ends in time counts, unless that is nothing: the others may have stopped since."""
    time.sleep(0.3)  # A server that has just been busy still counts as a neighbour.
    began, done, rate = time.monotonic(), 0, 0.0
    while True:
        done += _WORK[name](server)
        taken = time.monotonic() - began
        if taken > seconds:
            return rate or done / taken
        rate = done / taken


def _sum_of_shares(router: Server, apart: Mapping[str, Server], _: int) -> float:
    alone = [_rate(server, name, _SECONDS_ALONE) for name, server in apart.items()]
    with ThreadPoolExecutor(len(apart)) as pool:
        rates = pool.map(partial(_rate, router, seconds=_SECONDS_TOGETHER), apart)
        return sum(rate / own for rate, own in zip(rates, alone, strict=True))


def entries(chat: str, flags: Sequence[str]) -> dict[str, dict[str, Any]]:
    own = {
        flag.removeprefix("--"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)
    }
    return {
        "chat": {"model": chat, **own},
        "embed": {"model": EMBEDDER},
        "rerank": {"model": RERANKER},
    }


@contextmanager
def _apart(models: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, Server]]:
    with ExitStack() as stack:
        servers = {}
        for name, entry in models.items():
            flags = [f"--{key}={value}" for key, value in entry.items() if key != "model"]
            own = serve(entry["model"], [*flags, f"--served-model-name={name}"])
            servers[name] = stack.enter_context(own)
        yield servers


def _memory(servers: Mapping[str, Server]) -> float:
    for name, server in servers.items():
        _WORK[name](server)
    return sum(server.proportional_bytes() for server in set(servers.values())) / 1e9


def _wake_seconds(entry: Mapping[str, Any], rounds: int) -> list[float]:
    """Up to the first token. Sleep has dropped the weights from the page cache."""
    samples = []
    with serve_models({"chat": {**entry, "idle-seconds": 1}}) as router:
        for _ in range(rounds):
            while not router.metric("cpu_backend_asleep"):
                time.sleep(0.5)
            began = time.monotonic()
            samples.append(min(router.arrivals("chat", random_prompt(8), 1))[0] - began)
    return samples


def _less(case: str, target: float, subject: list[float], baseline: float) -> dict[str, Any]:
    sides = {"subject": subject, "baseline": [baseline]}
    return {"case": case, "target": target, "less_is_better": True, **sides}


def _memory_row(models: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The two sides do not run at once, since they would share the pages of their files."""
    with serve_models(models):  # It fills the store.
        pass
    with serve_models(models) as router:
        together = _memory(dict.fromkeys(models, router))
    with _apart(models) as apart:
        case = f"GB in all, with {models['chat']['model']}: three servers"
        return _less(case, MOST_MEMORY, [together], _memory(apart))


def _rows(chat: str, flags: Sequence[str], rounds: int) -> Iterator[dict[str, Any]]:
    models = entries(chat, flags)
    yield _memory_row(entries(SMALL_MODEL, flags))
    yield _memory_row(models)
    with _apart(models) as apart:
        start = apart["chat"].start_seconds
        with serve_models(models) as router:
            for name, server in apart.items():
                sides = (partial(_rate, each, name, _SECONDS_ALONE) for each in (router, server))
                case = f"tokens or texts/s of {name} alone: its own server"
                yield contest.hold(case, LEAST_ALONE, 2 * rounds, *sides)
            shares = partial(_sum_of_shares, router, apart)
            case = "sum of the shares of those speeds, with all busy: 1"
            yield contest.hold(case, LEAST_TOGETHER, rounds, shares, lambda _: 1)
    wakes = _wake_seconds(models["chat"], rounds)
    yield _less("seconds from sleep to a token: a warm start", MOST_WAKE, wakes, start)


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or LARGE_MODEL
    sets = [_rows(model, ours.FORMATS[each], options.rounds) for each in options.formats]
    return {"model": model, "rows": [row for rows in sets for row in rows]}
