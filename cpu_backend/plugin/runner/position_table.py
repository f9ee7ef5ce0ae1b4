"""How many positions a model with learned position embeddings has.

vLLM's context can be longer. RoBERTa's table starts at an offset that vLLM does not subtract, and
VLLM_ALLOW_LONG_MAX_MODEL_LEN lifts the limit for any model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.plugin.runner.failures import Errors, invalid
from cpu_backend.replay import MIN_TOKENS


def measure(
    model: torch.nn.Module, step: Callable[[int], Any], positions: torch.Tensor
) -> list[int]:
    """Run a step at positions 0, 1, 2. A table that is read at consecutive rows holds positions."""
    sizes: list[int] = []

    def watch(table: Any, arguments: tuple[Any, ...]) -> None:
        ids = arguments[0].flatten().tolist() if arguments else []
        if ids and ids == list(range(ids[0], ids[0] + MIN_TOKENS)):
            sizes.append(table.num_embeddings - ids[0] - getattr(table, "offset", 0))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding | VocabParallelEmbedding):
                hooks.enter_context(module.register_forward_pre_hook(watch))
        positions[:MIN_TOKENS] = torch.arange(MIN_TOKENS)
        step(MIN_TOKENS)
    return sizes


def overruns(batch: Batch, limit: int) -> Errors:
    """The requests of this step that have more tokens than the table has positions."""
    return {
        request_id: invalid(
            f"This request has more than {limit} tokens, and the model has positions for no more. "
            f"Shorten it, or serve the model with --max-model-len {limit}."
        )
        for row, request_id in enumerate(batch.request_ids)
        if batch.span(row)[1].stop > limit
    }
