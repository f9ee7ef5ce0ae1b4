"""Patches of the way in which vLLM finds and reads a checkpoint."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from cpu_backend.plugin.compat.patching import override, replaced
from cpu_backend.plugin.published import scheme


def install() -> None:
    _refuse_gguf()
    _keep_rope_parameters()
    _find_heads_in_chosen_files()


def _refuse_gguf() -> None:
    """vLLM fails on such a model's missing config.json before it asks the platform anything."""
    from vllm.engine.arg_utils import EngineArgs

    configure = EngineArgs.create_engine_config

    @functools.wraps(configure)
    def check_and_configure(args: Any, *more: Any, **kwargs: Any) -> Any:
        scheme.refuse_gguf(str(args.model))
        return configure(args, *more, **kwargs)

    EngineArgs.create_engine_config = check_and_configure


def _keep_rope_parameters() -> None:
    """No hook sees a model's config both before and after `--hf-overrides`.

    vLLM applies plain values and functions in one place, and dictionaries in another.
    """
    from vllm.config import model
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    from cpu_backend.plugin.rope import overrides

    get_config, apply_dicts = model.get_config, model.ModelConfig._apply_dict_overrides

    def get_and_override(
        name: str,
        trust_remote_code: bool,
        revision: str | None,
        *args: Any,
        hf_overrides_kw: dict[str, Any],
        hf_overrides_fn: Callable[[Any], Any] | None,
        **kwargs: Any,
    ) -> Any:
        rope = {key: value for key, value in hf_overrides_kw.items() if key in overrides.KEYS}
        config = get_config(
            *(name, trust_remote_code, revision, *args),
            hf_overrides_kw={k: v for k, v in hf_overrides_kw.items() if k not in rope},
            hf_overrides_fn=hf_overrides_fn and functools.partial(overrides.apply, hf_overrides_fn),
            **kwargs,
        )
        overrides.require_one_base(get_hf_file_to_dict("config.json", name, revision) or {})
        return overrides.apply(lambda each: each.update(rope) or each, config)

    @functools.wraps(apply_dicts)
    def apply_dicts_and_keep(config: Any, dicts: dict[str, Any]) -> None:
        overrides.apply(lambda each: apply_dicts(each, copy.deepcopy(dicts)) or each, config)

    override(model, "get_config", get_and_override)
    override(model.ModelConfig, "_apply_dict_overrides", staticmethod(apply_dicts_and_keep))


def _find_heads_in_chosen_files() -> None:
    """vLLM unties a head if any file in the folder has one, even a file that is not loaded."""
    from vllm.config import model

    from cpu_backend.plugin.loader import files

    has_head = model.checkpoint_has_lm_head

    def has_head_in_chosen_files(name: str, *, revision: str | None = None) -> bool | None:
        chosen = files.standard_files(Path(name))
        if not chosen:
            return has_head(name, revision=revision)
        try:
            return any(each.endswith("lm_head.weight") for each in files.tensor_names(chosen))
        except SafetensorError:  # It is a pickle, or damaged, which the loader will report.
            return None

    override(model, "checkpoint_has_lm_head", has_head_in_chosen_files)


def choosing_files(model_config: Any) -> AbstractContextManager[None]:
    """Inside, vLLM's default loader reads the files that transformers would.

    A loader of our own would take up `--load-format`, by which this one chooses its files.
    """
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    from cpu_backend.plugin.loader import files

    prepare = DefaultModelLoader._prepare_weights

    def choose(
        loader: Any, name: str, subfolder: str | None, revision: Any, pt: bool, patterns: Any
    ) -> Any:
        find = functools.partial(prepare, loader, name, subfolder, revision, pt)
        load_format = loader.load_config.load_format
        if patterns or subfolder or load_format not in files.LOAD_FORMATS:
            return find(patterns)
        if name != model_config.model:
            return find(None)
        folder, found = Path(name), None
        if not folder.is_dir():
            found = find(None)
            folder = Path(found[0])
            if Path(found[1][0]).name.startswith("consolidated"):
                return found
            # Of a repository that has an index, vLLM downloads only the shards.
            fetched = (folder / files.SINGLE_FILE).is_file()
            if not fetched and file_or_path_exists(name, files.SINGLE_FILE, revision):
                find([files.SINGLE_FILE])
        chosen = files.choose(folder, load_format, model_config.hf_config)
        if not chosen:
            return found or find(None)
        safe = chosen[0].suffix == ".safetensors"
        return str(folder), list(map(str, chosen)), safe, "model.safetensors.index.json"

    return replaced(DefaultModelLoader, "_prepare_weights", choose)


@contextmanager
def on_tensor_declined(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Inside, `note` sees each tensor that a model drops by name, or whose part is switched off.

    vLLM does not tell these from the tensors that it drops because it finds no place for them.
    """
    from vllm.model_executor.models.utils import AutoWeightsLoader, StageMissingLayer, WeightsMapper

    apply, load_module = WeightsMapper.apply, AutoWeightsLoader._load_module

    def noting(weights: Any, declines: Callable[[str], bool]) -> Iterator[Any]:
        for name, tensor in weights:
            if declines(name):
                note(tensor)
            yield name, tensor

    def note_and_apply(mapper: Any, weights: Any) -> Any:
        for transform in mapper.weights_transforms:
            weights = transform(weights)
        weights = noting(weights, lambda name: mapper.map_name(name) is None)
        return apply(dataclasses.replace(mapper, weights_transforms=[]), weights)

    def note_and_load(loader: Any, prefix: str, module: Any, weights: Any) -> Any:
        if isinstance(module, StageMissingLayer):
            for _, tensor in weights:
                note(tensor)
        elif module is loader.module:
            ignored = tuple(loader.ignore_unexpected_prefixes)
            weights = noting(weights, lambda name: f"{name}.".startswith(ignored))
        return load_module(loader, prefix, module, weights)

    with (
        replaced(WeightsMapper, "apply", note_and_apply),
        replaced(AutoWeightsLoader, "_load_module", note_and_load),
    ):
        yield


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
