"""Starts the drafter that the configuration names. One that we chose yields if it cannot run."""

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger

from cpu_backend.errors import Refusal
from cpu_backend.plugin import layers
from cpu_backend.plugin.config import draft
from cpu_backend.plugin.config.cache_sizes import draft_state_bytes
from cpu_backend.plugin.config.memory_plan import MemoryPlan
from cpu_backend.plugin.distributed.agreement import on_all_ranks
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.plugin.spec_decode.draft_model import DraftModel
from cpu_backend.plugin.spec_decode.drafter import Drafter, Target
from cpu_backend.plugin.spec_decode.head import Head
from cpu_backend.plugin.spec_decode.quantized_copy import QuantizedCopy

logger = init_logger(f"vllm.{__name__}")

_DRAFTERS = {"copy": QuantizedCopy, "draft_model": DraftModel, "mtp": Head, "eagle3": Head}


def prepare_target(model: torch.nn.Module, config: VllmConfig) -> None:
    if config.speculative_config and config.speculative_config.uses_aux_hidden_states:
        from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

        eagle3_utils.set_eagle3_aux_hidden_state_layers(model, config.speculative_config)


def is_exact_or_asked_for(graph: ModelGraph) -> bool:
    """Only our own kernels are known to give the same bits for any number of tokens."""
    if graph.config.speculative_config is None:
        return False
    if draft.is_default(graph.config) and not (graph.is_replayed and graph.native_share() == 1):
        logger.info("Nothing is drafted, because the ops that PyTorch runs might change an answer")
        return False
    return True


def load_drafter(target: Target) -> Drafter | None:
    config = target.graph.config
    if (make := _DRAFTERS.get(draft.kind(config) or "")) is None:
        return None
    made: list[Drafter] = []
    try:
        with layers.refusing_failures(config.speculative_config.draft_model_config):
            on_all_ranks(lambda: made.append(make(target)))
    except Refusal as refusal:
        if not draft.is_default(config):
            raise
        logger.info("Only each request's own text drafts. %s", refusal)
        return None
    return made[0]


def report(config: VllmConfig, is_drafting: bool, drafter: Drafter | None) -> dict[str, object]:
    """What drafts on this rank, and the memory that the plan gives it."""
    if not is_drafting:
        return {"name": "none", "bytes": 0}
    size = MemoryPlan.read(config).demand.drafter
    if drafter is None and draft.kind(config) != "ngram":
        return {"name": draft.OWN_TEXT, "bytes": draft_state_bytes(config)}
    return {"name": draft.describe(config), "bytes": size}
