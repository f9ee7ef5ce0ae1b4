"""Embedders, rerankers and classifiers: vLLM's pooler turns hidden states into results."""

import torch
from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner

from cpu_backend.plugin.runner.failures import NOT_FINITE, StepOutput
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.features.lora import LoRA
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.replay import MIN_TOKENS


class Pooling(Feature):
    def __init__(self, graph: ModelGraph, pooler: PoolingRunner, lora: LoRA | None) -> None:
        self._graph, self._pooler, self._lora = graph, pooler, lora

    def warm_up(self) -> None:
        if self._lora is not None:
            num_reqs = min(MIN_TOKENS, self._pooler.max_num_reqs)
            token_counts = [1] * (num_reqs - 1) + [MIN_TOKENS - num_reqs + 1]
            self._lora.before_pooler([""] * num_reqs, token_counts)
        self._pooler.dummy_pooler_run(self._hidden_states(0, MIN_TOKENS))

    @torch.inference_mode()
    def after_sample(
        self, batch: InputBatch, scheduled: SchedulerOutput, output: StepOutput
    ) -> None:
        rows = range(len(batch.req_ids))
        # A pooler's ops in PyTorch may sum in another order for a batch of requests.
        parts = [rows[row : row + 1] for row in rows] if envs.VLLM_BATCH_INVARIANT else [rows]
        output.pooler_output = [result for part in parts for result in self._pool(batch, part)]
        for req_id, result in zip(batch.req_ids, output.pooler_output, strict=True):
            if result is not None and not torch.isfinite(result).all():
                batch.errors.setdefault(req_id, NOT_FINITE)

    def _pool(self, batch: InputBatch, rows: range) -> list[torch.Tensor | None]:
        """A request whose prompt is not complete yet has no result."""
        vllm_batch = batch.to_vllm(rows)
        hidden_states = self._hidden_states(batch.span(rows.start)[0], vllm_batch.num_tokens)
        if self._lora is not None:
            self._lora.before_pooler(vllm_batch.req_ids, vllm_batch.num_scheduled_tokens)
        results, finished = self._pooler.pool(hidden_states, vllm_batch, batch.states)
        return [result if done else None for result, done in zip(results, finished, strict=True)]

    def _hidden_states(self, start: int, count: int) -> torch.Tensor:
        """A copy, since a pooler may keep it."""
        graph = self._graph
        return graph.hidden_states[start : start + count].to(graph.hidden_dtype, copy=True)
