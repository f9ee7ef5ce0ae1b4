"""Drafts for recurrent layers, whose state cannot be taken back once a token has entered it."""

from collections.abc import Mapping

import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from cpu_backend.kernels import pages
from cpu_backend.plugin.runner.buffers import flat_view
from cpu_backend.plugin.runner.failures import StepOutput
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph


class DraftStates(Feature):
    """The state after each draft goes to a pool, and the last accepted one from there to the cache.

    The pool has `num_speculative_tokens` rows for the whole step.
    """

    def __init__(self, graph: ModelGraph, cache: KVCacheConfig) -> None:
        config = graph.config
        rows = torch.tensor([[-1, 0, 0]] * len(graph.buffers.seq_lens), dtype=torch.int32)
        self._rows, self._no_drafts = flat_view(rows), flat_view(rows.clone())
        self._has_drafts = False
        self._pool_rows: dict[int, int] = {}
        """By req_index, while a drafter runs the model one token after the other."""
        self._groups = []
        for number, group in enumerate(cache.kv_cache_groups):
            states: list[tuple[torch.Tensor, torch.Tensor]] = []
            for name in group.layer_names:
                layer = config.compilation_config.static_forward_context[name]
                if isinstance(layer, MambaBase):
                    own = [each.flatten(1) for each in layer.kv_cache]
                    layer.draft_states = [_pool(e, config.num_speculative_tokens) for e in own]
                    graph.attn_metadata[name].draft_rows = rows
                    states += zip(own, layer.draft_states, strict=True)
            if states:
                self._groups.append((graph.buffers.block_tables[number], group.block_size, states))

    def room_after(self, length: int) -> int:
        """A cached block must hold the state at its end, so drafts stay within a block."""
        return min(-length % block_size for _, block_size, _ in self._groups)

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        if batch.is_drafting:
            self._follow_drafter(batch)
        elif self._has_drafts or scheduled.scheduled_spec_decode_tokens:
            self._place(batch, scheduled.scheduled_spec_decode_tokens)

    def _place(self, batch: InputBatch, drafts: Mapping[str, list[int]]) -> None:
        self._rows[:] = self._no_drafts
        self._pool_rows, self._has_drafts, used = {}, bool(drafts), 0
        for row, req_id in enumerate(batch.req_ids):
            count = len(drafts.get(req_id, ()))
            self._rows[3 * row + 1], self._rows[3 * row + 2] = used, count
            used += count

    def _follow_drafter(self, batch: InputBatch) -> None:
        """Nothing that a drafter computes may reach the cache's states."""
        self._has_drafts = True
        for row, req_index in enumerate(batch.req_indices):
            source = self._pool_rows.get(req_index, -1)
            own = self._pool_rows.setdefault(req_index, len(self._pool_rows))
            self._rows[3 * row], self._rows[3 * row + 1], self._rows[3 * row + 2] = source, own, 1

    @torch.inference_mode()
    def _keep(self, row: int, pool_row: int, position: int) -> None:
        for table, block_size, states in self._groups:
            block = int(table[row, position // block_size])
            for cached, pool in states:
                cached[block].copy_(pool[pool_row])

    def after_sample(
        self, batch: InputBatch, scheduled: SchedulerOutput, output: StepOutput
    ) -> None:
        for row, tokens in enumerate(output.sampled_token_ids if self._has_drafts else ()):
            if len(tokens) > 1:  # All but the last are accepted drafts.
                self._keep(row, self._rows[3 * row + 1] + len(tokens) - 2, batch.span(row)[1][-1])


def _pool(states: torch.Tensor, rows: int) -> torch.Tensor:
    return pages.fresh(rows * states[0].nbytes).view(states.dtype).view(rows, -1)
