"""The model loader: it packs what a checkpoint holds, accounts for it, and owns the result."""

import logging
from contextlib import closing
from functools import partial
from typing import ClassVar

import torch
from safetensors import SafetensorError
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor import model_loader as registry
from vllm.model_executor.model_loader.base_loader import BaseModelLoader, get_bound_model_loader

from cpu_backend.errors import Refusal
from cpu_backend.plugin import layers
from cpu_backend.plugin.artifacts.client import StoreClient
from cpu_backend.plugin.artifacts.weights import WeightArtifacts
from cpu_backend.plugin.loader import projector, token_head
from cpu_backend.plugin.loader.accounting import Ledger
from cpu_backend.plugin.loader.checkpoint import CheckpointLoader
from cpu_backend.plugin.loader.matrices import copied_matrices
from cpu_backend.plugin.loader.packing import Packed, Packer, require_finite
from cpu_backend.plugin.loader.shards.loading import ShardLoader
from cpu_backend.plugin.quantization import methods
from cpu_backend.plugin.quantization.tensor import received_by

_OUR_READERS = {
    registry.DefaultModelLoader: CheckpointLoader,
    registry.ShardedStateLoader: ShardLoader,
}


class PackingLoader(BaseModelLoader):
    """register() mixes this into the loader that reads the files of a --load-format."""

    reader: ClassVar[type[BaseModelLoader]]
    client: StoreClient
    on_packed: Packed | None = None

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        self.model_config = model_config
        self.weights = WeightArtifacts(vllm_config, self.client)
        self._packer = Packer(model_config, self.load_config)
        self._packer.on_packed = self.on_packed
        try:
            with closing(self._packer), received_by(self._packer.receive):
                model = super().load_model(vllm_config, model_config, prefix)
            self._ledger.settle()
            for name, parameter in model.named_parameters():
                require_finite(name, parameter)
            layers.bind(model, vllm_config)
            self.weights.keep(model)
        except BaseException:
            self.weights.close()
            raise
        return model

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        """Build the model, and refuse what cannot run before any weight is read."""
        create = partial(super().create_model, vllm_config, model_config, prefix)
        model = layers.build(create, model_config)
        self.adapt(model)
        token_head.token_ids(model_config)  # Refuses a token that the tokenizer lacks.
        projector.require_readable(model_config)
        for matrix in copied_matrices(model):  # Packing hides their roles.
            matrix.weight.is_copied = True
        self._packer.adopt(model)
        self._ledger = Ledger(model, model_config, methods.checkpoint_scheme(model_config))
        return model

    def adapt(self, model: torch.nn.Module) -> None:
        """May change a model that was just built, before its weights are counted."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        read = partial(super().load_weights, model, model_config)
        try:
            if isinstance(self, CheckpointLoader):
                self.weights.load(model, partial(self.files_of, model), read)
            else:
                read()
        except SafetensorError as error:
            raise Refusal(
                f"A file of {model_config.model} is cut short or damaged ({error}). Download or "
                "export the checkpoint again."
            ) from error


def register(load_config: LoadConfig, client: StoreClient) -> None:
    """Become vLLM's loader for this --load-format, which keeps its name and its meaning."""
    present = registry.get_model_loader_cls(load_config)
    reader = getattr(present, "reader", None) or _OUR_READERS.get(present, present)
    loader = type(reader.__name__, (PackingLoader, reader), {"reader": reader, "client": client})
    log = logging.getLogger(registry.__name__)
    log.disabled = True  # It would warn at every start that a loader is being replaced.
    try:
        registry.register_model_loader(load_config.load_format)(loader)
    finally:
        log.disabled = False


def weights_of(model: torch.nn.Module) -> WeightArtifacts:
    return get_bound_model_loader(model).weights
