"""A drafter with layers of its own.

Its KV cache has the block numbers of the target's, so it needs no allocator and shares in prefix
caching.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import VllmConfig

from cpu_backend.kernels import pages
from cpu_backend.plugin.config.cache_sizes import draft_cache_shapes
from cpu_backend.plugin.layers.attention import PagedMetadata
from cpu_backend.plugin.loader import model_loader
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.plugin.spec_decode.drafter import Drafter, Target


class Chunk(NamedTuple):
    """Consecutive tokens of one request."""

    req_index: int
    first_position: int
    tokens: Sequence[int] | NDArray[np.int64]


class SmallModel(Drafter):
    def __init__(self, target: Target, model: torch.nn.Module, config: VllmConfig) -> None:
        self.weights, self._batch = model_loader.weights_of(model), target.batch
        self.max_length = min(config.model_config.max_model_len, target.batch.states.max_model_len)
        self._last_token = config.model_config.get_vocab_size() - 1
        self._group = group = _widest_attention(target)
        self._block_size: int = target.tables.block_sizes[group]
        self._blocks = target.tables.block_tables[group].numpy()
        self._layers = self._allocate_cache(config, target.cache.num_blocks)

        buffers = target.batch.buffers.another(slice(group, group + 1))
        paging = (buffers.seq_lens, buffers.block_tables[0], buffers.slot_mappings[0])
        shared = PagedMetadata(buffers.query_start_loc, *paging, self._block_size)
        tensors = (buffers.input_ids, buffers.positions, buffers.query_start_loc, *paging)
        self._arrays = [tensor.numpy() for tensor in tensors]
        metadata = dict.fromkeys(self._layers, shared)
        self._graph = ModelGraph(model, config, buffers, metadata, has_head=True)

    def release_cache(self) -> None:
        pages.release([self._cache])

    def _lay_out(self, chunks: Sequence[Chunk]) -> NDArray[np.int64]:
        """Fill the buffers. Returns the cache slot of each token."""
        input_ids, positions, query_start_loc, seq_lens, block_table, slots = self._arrays
        size, stop = self._block_size, 0
        for row, (req_index, first, tokens) in enumerate(chunks):
            start, stop = stop, stop + len(tokens)
            own, blocks = np.arange(first, first + len(tokens)), self._blocks[req_index]
            # A media placeholder may have no embedding.
            input_ids[start:stop], positions[start:stop] = np.minimum(tokens, self._last_token), own
            slots[start:stop] = blocks[own // size] * size + own % size
            query_start_loc[row + 1], seq_lens[row] = stop, first + len(tokens)
            block_table[row] = blocks
        return slots[:stop]

    def _allocate_cache(self, config: VllmConfig, num_blocks: int) -> dict[str, torch.nn.Module]:
        dtype, context = config.model_config.dtype, config.compilation_config.static_forward_context
        shapes = draft_cache_shapes(config, self._block_size)
        counts = [num_blocks * math.prod(shape) for shape in shapes.values()]
        self._cache = pages.fresh(sum(counts) * dtype.itemsize)
        for name, part in zip(shapes, self._cache.view(dtype).split(counts), strict=True):
            context[name].kv_cache = part.view(num_blocks, *shapes[name])
        return {name: context[name] for name in shapes}


def _widest_attention(target: Target) -> int:
    """Its cache group. A window gives its early blocks away, which spoils drafts, but no more."""
    context = target.graph.config.compilation_config.static_forward_context
    firsts = [context[group.layer_names[0]] for group in target.cache.kv_cache_groups]
    attending = [number for number, layer in enumerate(firsts) if hasattr(layer, "head_size")]
    return min(attending, key=lambda number: bool(firsts[number].sliding_window))
