"""All that decides the bytes of packed weights and of KV blocks, and the ops of a recorded step."""

import cProfile
import gc
import hashlib
import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from blake3 import blake3
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.parameter import BasevLLMParameter

import cpu_backend
from cpu_backend.kernels import library
from cpu_backend.plugin.loader import token_head
from cpu_backend.store import Key
from cpu_backend.store.checkpoints import model_name

_PACKAGE = Path(cpu_backend.__file__).parent
_PACKAGES = ("torch", "transformers", "vllm")
# These say where a model was found, which differs offline. The fingerprint says what it is.
_PLACES = ("model", "model_weights", "revision", "_name_or_path", "_commit_hash")


def weights_key(config: VllmConfig, model: torch.nn.Module, checkpoint: str) -> Key:
    """For a model that has been built, and not yet loaded from the files with that fingerprint."""
    settings, tensor, pipeline = config.model_config, get_tp_group(), get_pp_group()
    classes = {base for module in model.modules() for base in type(module).__mro__}
    modules = (sys.modules.get(each.__module__) for each in classes)
    sources = [getattr(module, "__file__", None) for module in modules]
    shapes = {name: (str(t.dtype), t.shape) for name, t in model.state_dict().items()}
    described = _without_places(settings.hf_config.to_dict())
    return {
        "kind": "weights",
        "model": model_name(settings.model_weights or settings.model),
        "checkpoint": checkpoint,
        "quantization": settings.quantization,
        "dtype": str(settings.dtype).removeprefix("torch."),
        "shard": [[group.rank_in_group, group.world_size] for group in (tensor, pipeline)],
        "variant": library.variant(),
        # The layout is whatever this library packs, so no number has to be kept up to date.
        "layout": _hash_files([library.variant_path()]),
        "config": _hash([described, config.load_config.model_loader_extra_config, shapes]),
        "task": [settings.runner_type, settings.convert_type, token_head.token_ids(settings)],
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
        "source": _hash_files([*filter(None, sources), *_PACKAGE.rglob("*.py")]),
    }


def program_key(config: VllmConfig, weights: Key, traced: Iterable[str], buffers: object) -> Key:
    """`traced` are the source files that a step runs, and `buffers` describes the runner's."""
    environment, _, _, options = compute_env_and_config_hashes(config)
    return {
        **weights,
        "kind": "programs",
        "environment": environment,
        "engine": {part: _hash(_without_places(each)) for part, each in options.items()},
        "buffers": _hash(buffers),
        "traced": _hash_files([*traced, library.PATH]),
    }


def kv_origin(config: VllmConfig, facts: object) -> bytes:
    """`facts` describe the weights and the cache's layout."""
    environment, _, _, options = compute_env_and_config_hashes(config)
    cache, media = config.cache_config, config.model_config.multimodal_config
    settings = [
        [_without_places(options[part]) for part in ("model", "lora", "attention")],
        [cache.cache_dtype, cache.kv_cache_dtype_skip_layers],
        media and [media.compile_factors(), media.video_pruning_rate, media.video_pruning_method],
    ]
    return bytes.fromhex(_hash([facts, settings, environment, _hash_files([library.PATH])]))


def digest_of_weights(model: torch.nn.Module) -> str:
    """Of a loaded model, for where no checkpoint's fingerprint stands for it."""
    digest = blake3()
    weight: BasevLLMParameter
    for weight in model.state_dict(keep_vars=True).values():
        values = weight.packed.data if hasattr(weight, "packed") else weight
        digest.update(values.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def files_run_by(step: Callable[[], object]) -> set[str]:
    """The source files of all the Python functions that `step` calls."""
    files: set[str] = set()
    profiler, collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # Finalizers are no part of the step.
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        step()
    finally:
        if isinstance(profiler, cProfile.Profile):  # It cannot be set as a function.
            profiler.enable()
        else:
            sys.setprofile(profiler)
        if collecting:
            gc.enable()
    return files


def _without_places(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {str(k): _without_places(each) for k, each in value.items() if k not in _PLACES}


def _hash_files(paths: Iterable[str | Path]) -> str:
    files = (path for path in set(map(Path, paths)) if path.is_file())
    return _hash(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files))


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()
