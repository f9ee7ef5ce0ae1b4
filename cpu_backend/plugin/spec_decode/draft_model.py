"""Drafts by a small model that the user has named.

It notes which token each slot of its cache was computed for, and catches up wherever that is wrong.
"""

from itertools import accumulate

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from cpu_backend.plugin.artifacts.graphs import GraphArtifacts
from cpu_backend.plugin.config.draft import draft_config
from cpu_backend.plugin.loader import model_loader
from cpu_backend.plugin.spec_decode.drafter import Lengths, Target
from cpu_backend.plugin.spec_decode.small_model import Chunk, SmallModel


class DraftModel(SmallModel):
    def __init__(self, target: Target) -> None:
        config = draft_config(target.graph.config)
        model_loader.register(config.load_config, target.weights.client)
        with set_current_vllm_config(config):
            super().__init__(target, get_model(vllm_config=config), config)
        self._cached_tokens = np.full((target.cache.num_blocks, self._block_size), -1, np.int32)
        self._graph.warm_up()
        if not config.model_config.enforce_eager:
            self._graph.record(GraphArtifacts.beside(self.weights), "Draft step")

    def release_cache(self) -> None:
        super().release_cache()
        self._cached_tokens.fill(-1)

    def tokens_behind(self, req_index: int) -> int:
        length = self._batch.num_known(req_index)
        return length - 1 - self._num_cached(req_index, length)

    def logits(self, lengths: Lengths) -> torch.Tensor:
        # After a wholly accepted draft, two tokens are new. They go together if there is room.
        most = 2 if 2 * len(lengths) <= self._graph.max_tokens else 1
        chunks = [self._catch_up(req_index, length, most) for req_index, length in lengths.items()]
        self._run(chunks)
        return self._graph.head([end - 1 for end in accumulate(len(c.tokens) for c in chunks)])

    def _num_cached(self, req_index: int, length: int) -> int:
        """How many leading tokens are in the cache. The last is left for the step that drafts."""
        blocks = self._blocks[req_index, : -(-length // self._block_size)]
        cached = self._cached_tokens[blocks].reshape(-1)[: length - 1]
        tokens = np.minimum(self._batch.first_tokens(req_index, length - 1), self._last_token)
        wrong = np.flatnonzero(cached != tokens)
        return int(wrong[0]) if len(wrong) else length - 1

    def _catch_up(self, req_index: int, length: int, most: int) -> Chunk:
        """Reads all but the last tokens, of which it returns up to `most`."""
        tokens, first = self._batch.first_tokens(req_index, length), length - 1
        if length == self._batch.num_known(req_index):
            first = self._num_cached(req_index, length)
        while length - first > most:
            stop = min(first + self._graph.max_tokens, length - 1)
            self._run([Chunk(req_index, first, tokens[first:stop])])
            first = stop
        return Chunk(req_index, first, tokens[first:])

    def _run(self, chunks: list[Chunk]) -> None:
        slots = self._lay_out(chunks)
        self._cached_tokens.reshape(-1)[slots] = self._graph.buffers.input_ids.numpy()[: len(slots)]
        self._graph.backbone(len(slots))
