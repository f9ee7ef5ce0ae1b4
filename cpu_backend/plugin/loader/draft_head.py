"""Loads a draft head. It uses the target's embedding, and for MTP its output head too."""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from cpu_backend.errors import Refusal
from cpu_backend.plugin.artifacts.client import StoreClient
from cpu_backend.plugin.config import draft
from cpu_backend.plugin.loader import model_loader, needless
from cpu_backend.plugin.loader.checkpoint import CheckpointLoader
from cpu_backend.plugin.quantization.readers import Weights

_TABLES = ("embed_tokens", "lm_head", "shared_head.head")


def load_head(config: VllmConfig, target: torch.nn.Module, client: StoreClient) -> torch.nn.Module:
    loader = _HeadLoader(config, target, client)
    with set_current_vllm_config(config):
        head = loader.load_model(config, config.model_config)
    for path, table in loader.shared.items():
        head.set_submodule(path, table)
    return head


def without_shared_tables(
    head: torch.nn.Module, target: torch.nn.Module, config: VllmConfig
) -> dict[str, VocabParallelEmbedding]:
    """Readies a head that was just built. Returns the target's tables, by their path in it."""
    language = getattr(target, "get_language_model", lambda: target)()
    vocabulary, shared = config.model_config.get_vocab_size(), {}
    tables = [
        each
        for each in language.modules()
        if isinstance(each, VocabParallelEmbedding) and each.org_vocab_size == vocabulary
    ]
    for path, layer in list(head.named_modules(remove_duplicate=False)):
        if type(layer) is torch.nn.Linear:  # Only vLLM's own linear layers are packed.
            sizes = (layer.in_features, layer.out_features, layer.bias is not None)
            head.set_submodule(path, ReplicatedLinear(*sizes, return_bias=False))
        elif isinstance(layer, VocabParallelEmbedding) and tables:
            is_output = isinstance(layer, ParallelLMHead)
            table = tables[-1] if is_output else tables[0]
            if table.embedding_dim == layer.embedding_dim and (_is_mtp(config) or not is_output):
                head.set_submodule(path, torch.nn.Identity())
                shared[path] = table
    return shared


def _is_mtp(config: VllmConfig) -> bool:
    return config.speculative_config.method == "mtp"


class _HeadLoader(model_loader.PackingLoader, CheckpointLoader):
    def __init__(self, config: VllmConfig, target: torch.nn.Module, client: StoreClient) -> None:
        super().__init__(config.load_config)
        self._config, self._target, self.client = config, target, client

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        return super().create_model(draft.for_constructor(vllm_config), model_config, prefix)

    def adapt(self, model: torch.nn.Module) -> None:
        self.shared = without_shared_tables(model, self._target, self._config)

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Weights:
        return self._own(super().get_all_weights(model_config, model))

    def _own(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        target, found = self._config.speculative_config.target_model_config, False
        # EAGLE's t2d serves only its training.
        unused = ["t2d", *(each for each in _TABLES if each in " ".join(self.shared))]
        for name, tensor in weights:
            is_heads = not _is_mtp(self._config) or needless.predicts_further_tokens(name, target)
            if is_heads and not any(each in name for each in unused):
                found = True
                yield name, tensor
        if not found:
            raise Refusal(
                f"{self.model_config.model} holds no layers for multi-token prediction. Choose "
                "another method in --speculative-config."
            )
