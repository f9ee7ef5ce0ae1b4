"""Wrappers that let a GGUF file stand where vLLM expects a model. patches.py gives the reasons."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def describe_first(initialize: Original, config: ModelConfig, *args: object) -> None:
    """As for a model in object storage, `model` becomes a folder and `model_weights` the source."""
    from cpu_backend.plugin.loader.gguf import description, location

    if found := location.find(str(config.model), config.revision, config.hf_token):
        if config.tokenizer == config.model:
            config.tokenizer = None
        with_tokenizer = config.tokenizer is None and not config.skip_tokenizer_init
        config.served_model_name = config.served_model_name or config.model
        config.model = description.folder_for(found, with_tokenizer)
        config.model_weights, config.revision = str(found), None
        if with_tokenizer:
            config.tokenizer = f"{config.model}/{description.TOKENIZER}"
    initialize(config, *args)


def skip_speculators(look: Original, **arguments: Any) -> object:
    if not _is_gguf(arguments["model"]):
        return look(**arguments)
    return arguments["model"], arguments["tokenizer"], arguments["vllm_speculative_config"]


def keep_name_offline(find: Original, model: str, revision: str | None = None) -> object:
    return model if _is_gguf(model) else find(model, revision)


def _is_gguf(model: object) -> bool:
    from cpu_backend.plugin.loader.gguf import location

    return location.may_name(str(model))
