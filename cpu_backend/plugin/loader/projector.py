"""The Dense modules of sentence-transformers, whose weights lie in folders of their own."""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.models.adapters import _load_st_projector
from vllm.transformers_utils.config import try_get_dense_modules

from cpu_backend.errors import Refusal


def require_readable(config: ModelConfig) -> None:
    """vLLM leaves out a module that it cannot load, and would serve the vectors before it."""
    if config.runner_type != "pooling":
        return
    if modules := try_get_dense_modules(config.model, revision=config.revision):
        layers = _load_st_projector(config) or ()
        if sum(isinstance(layer, torch.nn.Linear) for layer in layers) < len(modules):
            folders = ", ".join(module["folder"] for module in modules)
            raise Refusal(
                f"Not every Dense module of {config.model} ({folders}) can be loaded, so its "
                "vectors would be wrong. Download or export the checkpoint again."
            )
