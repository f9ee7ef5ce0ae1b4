"""Wrappers of the engine's defaults, main loop and KV cache. patches.py gives the reasons."""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from cpu_backend.host import settings
from cpu_backend.kernels import pages
from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCoreProc

_IDLE_SECONDS = 0.5
_OUR_FEATURES = ("speculative decoding", "prompt embeddings", "custom logits processors")

Getters = dict[str, Callable[[], object]]


def without_cpu_variables(getters: Getters) -> Getters:
    """The host layer reads these from the environment itself. Other modules hold this table too."""
    getters[settings.KV_CACHE_SPACE] = getters[settings.RESERVED_CPUS] = lambda: None
    getters[settings.THREADS_BIND] = lambda: "nobind"
    return getters


def note_default_step(
    fill_defaults: Original, args: EngineArgs, usage: object, model: ModelConfig, *more: object
) -> None:
    """Tell the memory plan how far it may lower the step, unless the user has chosen one."""
    from cpu_backend.plugin.config import plugin_config

    if args.max_num_batched_tokens is None:
        plugin_config.write(args, least_step=args.max_num_seqs or 1)
    # vLLM cuts the step to the requests' text, which may be less than an encoder's one item.
    if chosen := model.is_encoder_decoder and args.max_num_seqs:
        args.max_num_seqs = None
    fill_defaults(args, usage, model, *more)
    args.max_num_seqs = chosen or args.max_num_seqs


def keep_attention_backend(run_model_hooks: Original, config: VllmConfig) -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    attention, chosen = config.attention_config, config.attention_config.backend
    attention.backend = chosen or AttentionBackendEnum.CPU_ATTN
    try:
        run_model_hooks(config)
    finally:
        attention.backend = chosen


def spawn_for_shared_tensors(verify: Original, model: ModelConfig, *args: object) -> None:
    from cpu_backend.plugin import entry

    verify(model, *args)
    if model.multimodal_config and model.multimodal_config.mm_tensor_ipc == "torch_shm":
        entry.spawn_engines()


def take_inputs_wakefully(take_inputs: Original, engine: EngineCoreProc) -> None:
    """Python runs signal handlers between bytecodes, so the wait must end now and then."""
    engine.input_queue.get = functools.partial(_get_in_short_waits, engine.input_queue)
    take_inputs(engine)


def _get_in_short_waits(
    inputs: queue.Queue[object], block: bool = True, timeout: float | None = None
) -> object:
    while block and timeout is None:
        with suppress(queue.Empty):
            return queue.Queue.get(inputs, timeout=_IDLE_SECONDS)
    return queue.Queue.get(inputs, block, timeout)


def allow_our_features(unsupported: Original, config: VllmConfig) -> list[str]:
    return [feature for feature in unsupported(config) if feature not in _OUR_FEATURES]


def keep_pooling_in_float32(
    choose: Original,
    name: str,
    config: PreTrainedConfig,
    dtype: str | torch.dtype,
    *,
    is_pooling_model: bool,
    **source: object,
) -> torch.dtype:
    from vllm.config.model import ModelArchConfigConvertorBase

    if is_pooling_model and str(dtype).lower() == "auto":
        stored = ModelArchConfigConvertorBase.get_torch_dtype(config, name, **source)
        dtype = stored if stored == torch.float32 else dtype
    return choose(name, config, dtype, is_pooling_model=is_pooling_model, **source)


def allocate_uncommitted(size: int, device: torch.device) -> torch.Tensor:
    """A KV cache that takes memory only as it is used."""
    return pages.fresh(size).view(torch.int8)
