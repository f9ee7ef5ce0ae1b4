"""Drafts by a small model.

Its KV cache has the block numbers of the target's, so it needs no allocator and shares in prefix
caching. It notes which token each slot was computed for, and catches up wherever that is wrong.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.block_table import CPUBlockTables

from cpu_backend.errors import Refusal
from cpu_backend.kernels import pages, sampling
from cpu_backend.plugin.artifacts.client import StoreClient
from cpu_backend.plugin.artifacts.graphs import GraphArtifacts
from cpu_backend.plugin.config.draft import draft_config
from cpu_backend.plugin.layers.attention import PagedBackend, PagedMetadata
from cpu_backend.plugin.loader import model_loader
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.plugin.sample.sampler import Sampler
from cpu_backend.plugin.spec_decode import costs
from cpu_backend.plugin.spec_decode.policy import Drafts


class _Chunk(NamedTuple):
    """Consecutive tokens of one request."""

    req_index: int
    first_position: int
    tokens: Sequence[int] | NDArray[np.int64]


class DraftModel:
    def __init__(self, target: VllmConfig, client: StoreClient) -> None:
        self._target, self._config = target, draft_config(target)
        config = self._config
        model_loader.register(config.load_config, client)
        with set_current_vllm_config(config):
            self._model = get_model(vllm_config=config)
        self.weights = model_loader.weights_of(self._model)
        context = config.compilation_config.static_forward_context
        self._layers = {name: each for name, each in context.items() if hasattr(each, "kv_cache")}
        backends = {getattr(each, "attn_backend", None) for each in self._layers.values()}
        if backends - {PagedBackend}:
            raise Refusal(
                f"{config.model_config.model} cannot draft: that takes ordinary attention in every "
                "layer. Name another model in --speculative-config, or use the method ngram."
            )

    def warm_up(
        self, batch: InputBatch, sampler: Sampler, tables: CPUBlockTables, cache: KVCacheConfig
    ) -> None:
        """Make a KV cache beside the target's, and record the graph."""
        self._batch, self._sampler = batch, sampler
        group = _unwindowed_group(self._target, cache)
        self._block_size: int = tables.block_sizes[group]
        self._blocks = tables.block_tables[group].numpy()
        self._num_blocks = tables.num_blocks[group].numpy()
        self._max_len = min(self._config.model_config.max_model_len, batch.states.max_model_len)
        self._allocate_cache(cache.num_blocks)

        buffers = batch.buffers.another(slice(group, group + 1))
        paging = (buffers.seq_lens, buffers.block_tables[0], buffers.slot_mappings[0])
        shared = PagedMetadata(buffers.query_start_loc, *paging, self._block_size)
        metadata = dict.fromkeys(self._layers, shared)
        tensors = (buffers.input_ids, buffers.positions, buffers.query_start_loc, *paging)
        self._arrays = [tensor.numpy() for tensor in tensors]
        self._graph = ModelGraph(self._model, self._config, buffers, metadata, has_head=True)
        self._graph.warm_up()
        if not self._config.model_config.enforce_eager:
            self._graph.record(GraphArtifacts.beside(self.weights))
        self._costs = costs.measure(self._graph, self._max_len)

    def release_cache(self) -> None:
        pages.release([self._cache])
        self._cached_tokens.fill(-1)

    def catch_up_seconds(self, req_index: int) -> float:
        known = self._batch.known_tokens(req_index)
        if len(known) >= self._max_len:
            return math.inf
        behind = len(known) - self._num_cached(req_index, known)
        return self._costs(behind) if behind > 2 else 0.0

    def step_seconds(self, requests: int) -> float:
        return self._costs(requests)

    def extend(self, drafts: Drafts) -> dict[int, tuple[int, float]]:
        chunks: list[_Chunk] = []
        total = 0
        for req_index, so_far in drafts.items():
            known = self._batch.known_tokens(req_index)
            length = len(known) + len(so_far)
            if length > min(self._max_len, self._num_blocks[req_index] * self._block_size):
                continue
            first = length - 1 if so_far else self._catch_up(req_index, known)
            chunk = _Chunk(req_index, first, so_far[-1:] or known[first:])
            if total + len(chunk.tokens) <= self._graph.max_logits:
                chunks.append(chunk)
                total += len(chunk.tokens)
        if not chunks:
            return {}
        logits = self._graph.head(self._run_backbone(chunks))
        # With the target's own random numbers, a sampled draft agrees far more often.
        req_indices = [chunk.req_index for chunk in chunks]
        lengths = [chunk.first_position + len(chunk.tokens) for chunk in chunks]
        drawn = self._sampler.draw_at(logits, req_indices, lengths)
        scores, _ = sampling.score_tokens(logits, torch.tensor(drawn, dtype=torch.int32)[:, None])
        confidences = (math.exp(score / 2) for (score,) in scores.tolist())
        return {
            req_index: (token, confidence)
            for req_index, token, confidence in zip(req_indices, drawn, confidences, strict=True)
            if token >= 0
        }

    def _num_cached(self, req_index: int, known: NDArray[np.int64]) -> int:
        """How many leading tokens are in the cache. The last is left for the step that drafts."""
        blocks = self._blocks[req_index, : self._num_blocks[req_index]]
        cached = self._cached_tokens[blocks].reshape(-1)[: len(known) - 1]
        wrong = np.flatnonzero(cached != known[: len(cached)])
        return int(wrong[0]) if len(wrong) else len(cached)

    def _catch_up(self, req_index: int, known: NDArray[np.int64]) -> int:
        """Returns the first token that is left. A wholly accepted draft leaves two."""
        first, last = self._num_cached(req_index, known), len(known) - 1
        if last - first <= 1:
            return first
        for start in range(first, last, self._graph.max_tokens):
            stop = min(start + self._graph.max_tokens, last)
            self._run_backbone([_Chunk(req_index, start, known[start:stop])])
        return last

    def _run_backbone(self, chunks: list[_Chunk]) -> list[int]:
        """Returns the index in the batch of each chunk's last token."""
        input_ids, positions, query_start_loc, seq_lens, block_table, slots = self._arrays
        size, stop, last_tokens = self._block_size, 0, []
        for row, (req_index, first, tokens) in enumerate(chunks):
            start, stop = stop, stop + len(tokens)
            own, blocks = np.arange(first, first + len(tokens)), self._blocks[req_index]
            input_ids[start:stop], positions[start:stop] = tokens, own
            slots[start:stop] = blocks[own // size] * size + own % size
            query_start_loc[row + 1], seq_lens[row] = stop, first + len(tokens)
            block_table[row] = blocks
            last_tokens.append(stop - 1)
        self._cached_tokens.reshape(-1)[slots[:stop]] = input_ids[:stop]
        self._graph.backbone(stop)
        return last_tokens

    def _allocate_cache(self, num_blocks: int) -> None:
        dtype, size = self._config.model_config.dtype, self._block_size
        shapes = {
            name: (num_blocks, layer.num_kv_heads, size, layer.head_size + layer.head_size_v)
            for name, layer in self._layers.items()
        }
        counts = [math.prod(shape) for shape in shapes.values()]
        self._cache = pages.fresh(sum(counts) * dtype.itemsize)
        for name, part in zip(shapes, self._cache.view(dtype).split(counts), strict=True):
            self._layers[name].kv_cache = part.view(shapes[name])
        self._cached_tokens = np.full((num_blocks, size), -1, np.int32)


def _unwindowed_group(target: VllmConfig, cache: KVCacheConfig) -> int:
    """A sliding window gives its early blocks away, which would spoil drafts, but no more."""
    context = target.compilation_config.static_forward_context
    firsts = [context[group.layer_names[0]] for group in cache.kv_cache_groups]
    return min(range(len(firsts)), key=lambda number: bool(firsts[number].sliding_window))
