"""Runs in the engine's process: replays its last step on other teams."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from cpu_backend.kernels import attention, sampling, team
from cpu_backend.kernels.team import Phase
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
def _team(count: int, virtual: bool) -> Iterator[None]:
    """Of one node, with an L3 for each eight."""
    team.configure([0] * count, [thread // 8 for thread in range(count)], virtual)
    try:
        yield
    finally:
        team.configure([0] * torch.get_num_threads())


def _phases(works: Sequence[Work], count: int, repeats: int) -> list[Phase]:
    """For each phase its shortest run, which was the least disturbed."""
    runs = []
    with _team(count, virtual=True):
        for _ in range(repeats):
            for work in works:
                work()
            runs.append(team.take_phases())
    return [min(same, key=lambda p: p.longest_nanoseconds) for same in zip(*runs, strict=True)]


def on_virtual_threads(engine: Engine, count: int, repeats: int) -> tuple[list[Phase], list[Phase]]:
    """Those of the layers, and of the head."""
    layers, head = _parts(engine)
    phases = _phases([layers, head], count, repeats)
    cut = len(phases) - len(_phases([head], count, repeats=1))
    return phases[:cut], phases[cut:]


def on_real_threads(engine: Engine, count: int, repeats: int) -> list[float]:
    """The least seconds of each part."""
    works = _parts(engine)
    least = [float("inf")] * len(works)
    with _team(count, virtual=False):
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
    batch = ([range(blocks)], [0, tokens], [context])
    table, starts, lengths = (torch.tensor(each, dtype=torch.int32) for each in batch)
    out = torch.empty_like(query)

    def attend() -> None:
        attention.paged_attention(out, query, cache, table, starts, lengths, scale=size**-0.5)

    return sum(phase.longest_nanoseconds for phase in _phases([attend], count, repeats=9))
