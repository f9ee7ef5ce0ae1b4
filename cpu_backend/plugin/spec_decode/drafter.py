"""What the proposer asks of a drafter that has weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.block_table import CPUBlockTables

from cpu_backend.plugin.artifacts.weights import WeightArtifacts
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph

Lengths = Mapping[int, int]
"""How many tokens each req_index has, with its drafts so far."""


@dataclass(frozen=True)
class Target:
    """The model that is served, as a drafter sees it."""

    graph: ModelGraph
    weights: WeightArtifacts
    batch: InputBatch
    tables: CPUBlockTables
    cache: KVCacheConfig
    run_batch: Callable[[ModelGraph], torch.Tensor]
    """Takes the batch through the step's features and this graph, and returns the logits."""


@dataclass(frozen=True)
class PrefixState:
    """A drafter's KV cache, which has the block numbers of one of the target's groups."""

    model: torch.nn.Module
    group: int
    caches: list[torch.Tensor]


class Drafter:
    weights: WeightArtifacts
    max_length: int
    """Of a request that it can draft for."""

    def follow(self, sampled: list[list[int]]) -> None:
        """Runs after each step, while the batch and its hidden states are still there."""

    def tokens_behind(self, req_index: int) -> int:
        """How many it must read before this request's first draft."""
        return 0

    def logits(self, lengths: Lengths) -> torch.Tensor:
        """One step: a row for the next token of each request."""
        raise NotImplementedError

    def prefix_state(self) -> PrefixState | None:
        """What must go to disk with the target's blocks, since it cannot catch up on them."""
        return None

    def release_cache(self) -> None:
        """The target's KV cache has been given back."""
