"""Sets up a rank's prefix cache on disk, for the model and the KV cache that it has now."""

from collections.abc import Collection, Iterable, Sequence

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from cpu_backend.host import settings
from cpu_backend.host.units import format_bytes
from cpu_backend.plugin.artifacts import keys
from cpu_backend.plugin.config import plugin_config
from cpu_backend.plugin.loader.model_loader import weights_of
from cpu_backend.plugin.prefix_cache.disk import DiskCache
from cpu_backend.store.blocks import MARK, BlockFiles

logger = init_logger(f"vllm.{__name__}")


def open_disk_cache(
    config: VllmConfig,
    models: Sequence[torch.nn.Module],
    groups: Sequence[Sequence[torch.Tensor]],
    step_mode: str,
    cpus: Collection[int],
) -> DiskCache | None:
    """`models` are those whose keys and values the blocks hold."""
    files = BlockFiles(settings.cache_dir(), plugin_config.read(config).prefix_cache_bytes)
    try:
        files.create()
        files.prune()
    except OSError as error:
        logger.warning(
            "No prompts are kept on disk, since %s cannot be used: %s. Mend that, or name "
            "another folder in %s.",
            *(files.path, error, settings.CACHE_DIR),
        )
        return None
    weights = [
        weights_of(model).key or keys.weights_key(config, model, keys.digest_of_weights(model))
        for model in models
    ]
    layout = [[(cache.dtype, cache.shape[1:]) for cache in group] for group in groups]
    origin = keys.kv_origin(config, [MARK, weights, layout, step_mode])
    logger.info("Up to %s of prompts are kept in %s", format_bytes(files.cap), files.path)
    return DiskCache(files, origin, groups, cpus)


def caches_by_group(config: VllmConfig, cache: KVCacheConfig) -> list[list[torch.Tensor]]:
    layers = config.compilation_config.static_forward_context
    return [
        _distinct(layers[name].kv_cache for name in group.layer_names)
        for group in cache.kv_cache_groups
    ]


def _distinct(caches: Iterable[torch.Tensor | Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """A recurrent layer has several states, and some attention layers read another's cache."""
    found = {}
    for cache in caches:
        for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
            found[tensor.data_ptr()] = tensor
    return list(found.values())
