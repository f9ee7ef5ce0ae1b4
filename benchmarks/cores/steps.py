"""Runs in the engine's process: replays its last step on other teams."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cpu_backend.kernels import attention, sampling, team
from cpu_backend.kernels.team import Phase, Threads
from cpu_backend.plugin.benchmark import Engine

Work = Callable[[], object]


def _parts(engine: Engine) -> tuple[Work, Work]:
    """The layers; and the head with a draw at vLLM's default settings."""
    runner = engine.llm.llm_engine.model_executor.driver_worker.model_runner
    graph, batch = runner.graph, runner.input_batch
    rows = torch.zeros(len(batch.logits_indices), dtype=torch.int32)
    draw = sampling.Draw(rows, rows)
    draw.configure(0, sampling.Settings())
    return lambda: graph.backbone(batch.num_tokens), lambda: draw(graph.head(batch.logits_indices))


@contextmanager
def _team(count: int, threads: Threads) -> Iterator[None]:
    """Of one node, with an L3 for each eight."""
    team.configure([0] * count, [thread // 8 for thread in range(count)], threads)
    try:
        yield
    finally:
        team.configure([0] * torch.get_num_threads())


def _phases(works: list[Work], count: int, threads: Threads, repeats: int) -> list[list[Phase]]:
    """Of each work, and for each phase its shortest run, which was the least interrupted."""
    runs: list[list[list[Phase]]] = [[] for _ in works]
    with _team(count, threads):
        for _ in range(repeats):
            for work, own in zip(works, runs, strict=True):
                work()
                own.append(team.take_phases())
    return [
        [min(same, key=lambda phase: phase.longest_nanoseconds) for same in zip(*own, strict=True)]
        for own in runs
    ]


def on_virtual_threads(engine: Engine, count: int, is_long: bool) -> list[list[Phase]]:
    threads = Threads.VIRTUAL_BY_CPU_TIME if is_long else Threads.VIRTUAL_BY_WALL_CLOCK
    return _phases(list(_parts(engine)), count, threads, repeats=3 if is_long else 9)


def on_real_threads(engine: Engine, count: int, repeats: int) -> list[float]:
    """The least seconds of each part."""
    works = _parts(engine)
    least = [float("inf")] * len(works)
    with _team(count, Threads.REAL):
        for _ in range(repeats):
            for i, work in enumerate(works):
                began = time.perf_counter()
                work()
                least[i] = min(least[i], time.perf_counter() - began)
    return least


def attention_nanoseconds(
    engine: Engine, tokens: int, context: int, count: int, config: dict[str, Any]
) -> int:
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, blocks = engine.llm.model_config.get_head_size(), context // 128
    cache = torch.randn(blocks, kv_heads, 128, 2 * size).bfloat16()
    query = torch.randn(tokens, heads, size)
    batch = [torch.tensor(v, dtype=torch.int32) for v in ([range(blocks)], [0, tokens], [context])]
    out = torch.empty_like(query)

    def attend() -> None:
        attention.paged_attention(out, query, cache, *batch, scale=size**-0.5)

    (phases,) = _phases([attend], count, Threads.VIRTUAL_BY_WALL_CLOCK, repeats=9)
    return sum(phase.longest_nanoseconds for phase in phases)
