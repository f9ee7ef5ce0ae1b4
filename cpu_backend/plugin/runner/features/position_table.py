"""Keeps requests within a table of learned position embeddings.

vLLM's context can be longer. RoBERTa's table starts at an offset that vLLM does not subtract, and
VLLM_ALLOW_LONG_MAX_MODEL_LEN lifts the limit for any model.
"""

from contextlib import ExitStack

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.core.sched.output import SchedulerOutput

from cpu_backend.plugin.distributed import shm
from cpu_backend.plugin.runner.failures import invalid
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.replay import MIN_TOKENS


class PositionTable(Feature):
    def __init__(self, graph: ModelGraph, batch: InputBatch) -> None:
        self._graph, self._batch = graph, batch
        self._limit: int = batch.states.max_model_len

    def warm_up(self) -> None:
        limit, world = min([self._limit, *self._table_sizes()]), get_world_group()
        if world.world_size > 1:
            limit = min(shm.from_everyone(limit, world.cpu_group))
        if limit < self._limit:
            self._limit = limit
            self._batch.cap_positions(limit)

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        for row, req_id in enumerate(batch.req_ids):
            if batch.span(row)[1].stop > self._limit:
                batch.errors[req_id] = invalid(
                    f"This request has more than {self._limit} tokens, and the model has positions "
                    "for no more. Shorten it, or serve the model with --max-model-len "
                    f"{self._limit}."
                )

    def _table_sizes(self) -> list[int]:
        """Run a step at positions 0, 1, 2. A table that is read at consecutive rows holds them."""
        sizes: list[int] = []

        def watch(table: VocabParallelEmbedding, arguments: tuple[torch.Tensor, ...]) -> None:
            ids = arguments[0].flatten().tolist() if arguments else []
            if ids and ids == list(range(ids[0], ids[0] + MIN_TOKENS)):
                sizes.append(table.num_embeddings - ids[0] - getattr(table, "offset", 0))

        with ExitStack() as hooks:
            for module in self._graph.model.modules():
                if isinstance(module, torch.nn.Embedding | VocabParallelEmbedding):
                    hooks.enter_context(module.register_forward_pre_hook(watch))
            self._graph.buffers.positions[:MIN_TOKENS] = torch.arange(MIN_TOKENS)
            self._graph.forward(MIN_TOKENS)
        return sizes
