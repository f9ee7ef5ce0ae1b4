"""Reads an ordinary checkpoint. vLLM opens the files, and we choose them as transformers does."""

import re
import time
from functools import partial
from pathlib import Path

import torch
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import file_or_path_exists

from cpu_backend.plugin.loader import files
from cpu_backend.plugin.loader.gguf import location
from cpu_backend.plugin.quantization.readers import Weights

logger = init_logger(f"vllm.{__name__}")


class CheckpointLoader(DefaultModelLoader):
    model_config: ModelConfig
    """Of the model that is being loaded."""

    def files_of(self, model: torch.nn.Module) -> list[str]:
        """Downloads them if need be."""
        config = self.model_config
        if gguf := location.find(config.model_weights, token=config.hf_token):
            return gguf.paths()
        allows_pickles = getattr(model, "fall_back_to_pt_during_load", True)
        patterns = getattr(model, "allow_patterns_overrides", None)
        return self._prepare_weights(config.model, None, config.revision, allows_pickles, patterns)[
            1
        ]

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Weights:
        if gguf := location.find(model_config.model_weights, token=model_config.hf_token):
            self.counter_before_loading_weights = time.perf_counter()
            return _gguf_weights(gguf, model_config.dtype)
        return super().get_all_weights(model_config, model)

    def track_weights_loading(
        self, model: torch.nn.Module, loaded: set[str] | None, *args: object, **kwargs: object
    ) -> None:
        """vLLM misses a parameter that was loaded under the second of its two names."""
        if loaded is not None:
            named = dict(model.named_parameters(remove_duplicate=False))
            filled = {id(named[name]) for name in named.keys() & loaded}
            loaded |= {name for name, each in named.items() if id(each) in filled}
        try:
            super().track_weights_loading(model, loaded, *args, **kwargs)
        except ValueError as error:  # It lists every missing tensor, in one line.
            raise files.missing(min(re.findall(r"'(.*?)'", str(error)))) from error

    def _prepare_weights(
        self,
        name: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
    ) -> tuple[str, list[str], bool, str]:
        """The folder, its weight files, whether those are safetensors, and their index's name."""
        find = partial(super()._prepare_weights, name, subfolder, revision, fall_back_to_pt)
        load_format = self.load_config.load_format
        if allow_patterns_overrides and files.standard_files(Path(name)):
            # transformers saves no folder for each part, whatever the published model has.
            patterns = [each for each in allow_patterns_overrides if any(Path(name).glob(each))]
            allow_patterns_overrides = patterns or None
        if allow_patterns_overrides or subfolder or load_format not in files.LOAD_FORMATS:
            return find(allow_patterns_overrides)
        if name != self.model_config.model:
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
        chosen = files.choose(folder, load_format, self.model_config.hf_config)
        if not chosen:
            return found or find(None)
        is_safetensors = chosen[0].suffix == ".safetensors"
        return str(folder), list(map(str, chosen)), is_safetensors, "model.safetensors.index.json"


def _gguf_weights(gguf: location.Location, dtype: torch.dtype) -> Weights:
    from cpu_backend.plugin.loader.gguf import families, weights

    gguf.paths()
    with gguf.opened() as model:
        if cost := weights.cost_of_widening(model):
            logger.warning(cost)
        family = families.family_of(model)
        yield from weights.read(model, family, families.config_of(model, family), dtype)
