"""Patches of the way in which vLLM finds and reads a checkpoint."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from cpu_backend.plugin.compat.patching import replaced
from cpu_backend.plugin.published import scheme


def install() -> None:
    _refuse_gguf()


def _refuse_gguf() -> None:
    """vLLM fails on such a model's missing config.json before it asks the platform anything."""
    from vllm.engine.arg_utils import EngineArgs

    configure = EngineArgs.create_engine_config

    @functools.wraps(configure)
    def check_and_configure(args: Any, *more: Any, **kwargs: Any) -> Any:
        scheme.refuse_gguf(str(args.model))
        return configure(args, *more, **kwargs)

    EngineArgs.create_engine_config = check_and_configure


def on_model_created(prepare: Callable[[torch.nn.Module], None]) -> AbstractContextManager[None]:
    """Inside, `prepare` sees each model after it is built and before its weights are read.

    vLLM has no hook at that point, and none that replaces the method of every unquantized layer:
    `register_oot` goes by exact class name, and models derive classes of their own.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    create_model = BaseModelLoader.create_model

    def create_and_prepare(*args: Any, **kwargs: Any) -> torch.nn.Module:
        model = create_model(*args, **kwargs)
        prepare(model)
        return model

    return replaced(BaseModelLoader, "create_model", create_and_prepare)


def around_checkpoint_reading(
    load: Callable[[torch.nn.Module, Callable[[], list[str]], Callable[[], None]], None],
) -> AbstractContextManager[None]:
    """Inside, vLLM's default loader calls `load(model, files, read)` to fill a model.

    `files()` lists the checkpoint's files, and `read()` does what the loader would have done.
    A loader of our own would take up `--load-format`, by which this one chooses its files.
    """
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def load_through(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
        def files() -> list[str]:
            return loader._prepare_weights(
                model_config.model,
                None,
                model_config.revision,
                getattr(model, "fall_back_to_pt_during_load", True),
                getattr(model, "allow_patterns_overrides", None),
            )[1]

        load(model, files, lambda: load_weights(loader, model, model_config))

    return replaced(DefaultModelLoader, "load_weights", load_through)
