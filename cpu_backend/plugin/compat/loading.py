"""Wrappers of how vLLM reads a model's config and its tensors. patches.py gives the reasons."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError

from cpu_backend.errors import Refusal, Unbuildable
from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

Weights = Iterable[tuple[str, torch.Tensor]]
Note = Callable[[torch.Tensor], None]
"""Is told of each tensor that a model drops by name, or whose part is switched off."""


def choose_definition(
    configure: Original, args: EngineArgs, *more: object, **kwargs: object
) -> VllmConfig:
    """The sweep covers each model that can get here, but for those with code of their own."""
    from vllm.logger import init_logger

    spare = copy.copy(args)
    try:
        return configure(args, *more, **kwargs)
    except Unbuildable as refusal:
        if args.model_impl != "auto" or args.trust_remote_code:
            raise
        spare.model_impl = "transformers"
        try:
            config = configure(spare, *more, **kwargs)
        except Exception as error:
            raise refusal from error
        init_logger(f"vllm.{__name__}").info(
            "vLLM's definition of %s cannot be built here, so transformers' is used.",
            config.model_config.architectures[0],
        )
        return config


def explain_model_config(configure: Original, args: EngineArgs) -> ModelConfig:
    from transformers import PreTrainedConfig

    try:
        return configure(args)
    except ValidationError as error:
        if "does not support `--runner generate`" not in str(error) or args.runner != "auto":
            raise
        raise Refusal(
            f"{args.model} cannot run on cpu-backend. vLLM defines its architecture only for GPUs. "
            "Choose another model."
        ) from error
    except AttributeError as error:
        if not isinstance(error.obj, PreTrainedConfig):
            raise
        raise Refusal(
            f"vLLM needs the key {error.name}, which the config.json of {args.model} lacks. Copy "
            "it from the config.json that the model was published with."
        ) from error


def default_to_absolute_positions(verify: Original, model: ModelConfig) -> None:
    vars(model.hf_config).setdefault("position_embedding_type", "absolute")
    verify(model)


def refuse_architecture(explain: Original, registry: object, architectures: list[str]) -> None:
    try:
        explain(registry, architectures)
    except ValueError as error:
        reason, listed, _ = str(error).partition("Supported architectures")
        if listed:
            reason = (
                "Neither vLLM nor cpu-backend has this architecture, and vLLM cannot run "
                "transformers' definition of it. Choose one that docs/models.md lists."
            )
        elif "failed to be inspected" in reason:
            reason = (
                "vLLM's code for it cannot be imported here, most often for want of a GPU's "
                "library, which the log above names. Choose another model."
            )
        raise Unbuildable(
            f"{', '.join(architectures)} cannot run on cpu-backend. {reason}"
        ) from None


def _keep_rope_under_overrides(
    get_config: Original,
    name: str,
    trust_remote_code: bool,
    revision: str | None,
    *args: object,
    hf_overrides_kw: dict[str, object],
    hf_overrides_fn: Callable[[PreTrainedConfig], PreTrainedConfig] | None,
    **kwargs: object,
) -> PreTrainedConfig:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    from cpu_backend.plugin.config import rope_overrides

    rope = {key: value for key, value in hf_overrides_kw.items() if key in rope_overrides.KEYS}
    config = get_config(
        *(name, trust_remote_code, revision, *args),
        hf_overrides_kw={k: v for k, v in hf_overrides_kw.items() if k not in rope},
        hf_overrides_fn=hf_overrides_fn
        and functools.partial(rope_overrides.apply, hf_overrides_fn),
        **kwargs,
    )
    rope_overrides.require_one_base(get_hf_file_to_dict("config.json", name, revision) or {})
    return rope_overrides.apply(lambda each: each.update(rope) or each, config)


def complete_config(
    get_config: Original, name: str, trust: bool, revision: str | None, *args: object, **kwargs: Any
) -> PreTrainedConfig:
    from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

    from cpu_backend.plugin.quantization import settings_files

    def read_file(file: str) -> dict[str, object] | None:
        exists = file_or_path_exists(name, file, revision)
        return get_hf_file_to_dict(file, name, revision) if exists else None

    config = _keep_rope_under_overrides(get_config, name, trust, revision, *args, **kwargs)
    settings_files.settle(config, read_file)
    return config


def keep_rope_under_dict_overrides(
    apply_dicts: Original, config: PreTrainedConfig, dicts: dict[str, object]
) -> None:
    from cpu_backend.plugin.config import rope_overrides

    rope_overrides.apply(lambda each: apply_dicts(each, copy.deepcopy(dicts)) or each, config)


def find_head_in_chosen_files(
    has_head: Original, name: str, *, revision: str | None = None
) -> bool | None:
    from cpu_backend.plugin.loader import files

    chosen = files.standard_files(Path(name))
    if not chosen:
        return has_head(name, revision=revision)
    try:
        return any(each.endswith("lm_head.weight") for each in files.tensor_names(chosen))
    except SafetensorError:  # It is a pickle, or damaged, which the loader will report.
        return None


def note_unmapped(apply: Original, note: Note, mapper: WeightsMapper, weights: Weights) -> Weights:
    for transform in mapper.weights_transforms:
        weights = transform(weights)
    weights = _noting(note, weights, lambda name: mapper.map_name(name) is None)
    return apply(dataclasses.replace(mapper, weights_transforms=[]), weights)


def note_ignored(
    load_module: Original,
    note: Note,
    loader: AutoWeightsLoader,
    prefix: str,
    module: torch.nn.Module,
    weights: Weights,
) -> Iterable[str]:
    from vllm.model_executor.models.utils import StageMissingLayer

    if isinstance(module, StageMissingLayer):
        for _, tensor in weights:
            note(tensor)
    elif module is loader.module:
        ignored = tuple(loader.ignore_unexpected_prefixes)
        weights = _noting(note, weights, lambda name: f"{name}.".startswith(ignored))
    return load_module(loader, prefix, module, weights)


def _noting(
    note: Note, weights: Weights, is_declined: Callable[[str], bool]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        if is_declined(name):
            note(tensor)
        yield name, tensor
