"""Patches of vLLM's engine: its defaults, its main loop and its KV cache."""

import functools
import queue
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from cpu_backend.host import settings
from cpu_backend.kernels import pages
from cpu_backend.plugin.compat.patching import replaced

_IDLE_SECONDS = 0.5


def install() -> None:
    _hide_cpu_variables()
    _limit_default_step()
    _heed_signals_while_idle()
    _allow_speculation()
    _keep_pooling_models_in_float32()


def _hide_cpu_variables() -> None:
    """Keep the VLLM_CPU_* values from vLLM; the host layer reads them from the environment.

    vLLM's getters crash on values that we accept, such as a KV space of 0.5, and its
    multiprocessing executor would bind the threads that we place.
    """
    from vllm import envs

    envs.environment_variables.update(
        {
            settings.KV_CACHE_SPACE: lambda: None,
            settings.RESERVED_CPUS: lambda: None,
            settings.THREADS_BIND: lambda: "nobind",
        }
    )


def _limit_default_step() -> None:
    """Size the default step for this machine.

    Platform hooks see max_num_batched_tokens only after vLLM has filled in its default, when a
    user's choice can no longer be told from it.
    """
    from vllm.engine.arg_utils import EngineArgs

    from cpu_backend.plugin import resources

    fill_defaults = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args

    @functools.wraps(fill_defaults)
    def fill_and_limit(args: Any, usage: Any, model_config: Any, parallel_config: Any) -> None:
        unset, keep_seqs = args.max_num_batched_tokens is None, args.max_num_seqs is not None
        fill_defaults(args, usage, model_config, parallel_config)
        if unset:
            resources.limit_step(args, model_config, parallel_config, keep_seqs)

    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = fill_and_limit


def _heed_signals_while_idle() -> None:
    """vLLM's idle engine waits without a time limit, so it can sleep through SIGTERM.

    Python runs handlers between bytecodes, and a signal that comes just before the wait does not
    interrupt it. That is common where the engine shares a core with the client that stops it.
    """
    from vllm.v1.engine.core import EngineCoreProc

    take_inputs = EngineCoreProc._process_input_queue

    def get(inputs: queue.Queue[Any], block: bool = True, timeout: float | None = None) -> Any:
        while block and timeout is None:
            with suppress(queue.Empty):
                return queue.Queue.get(inputs, timeout=_IDLE_SECONDS)
        return queue.Queue.get(inputs, block, timeout)

    @functools.wraps(take_inputs)
    def take_inputs_wakefully(engine: Any) -> None:
        engine.input_queue.get = functools.partial(get, engine.input_queue)
        take_inputs(engine)

    EngineCoreProc._process_input_queue = take_inputs_wakefully


def _allow_speculation() -> None:
    """vLLM refuses it for every runner derived from its standalone one, and asks no platform."""
    from vllm.config import VllmConfig

    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features

    @functools.wraps(lacking)
    def still_lacking(config: Any) -> list[str]:
        return [feature for feature in lacking(config) if feature != "speculative decoding"]

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = still_lacking


def _keep_pooling_models_in_float32() -> None:
    """Under `--dtype auto`, vLLM would narrow them to float16, whose range their sums can leave.

    It does so whenever a platform supports float16 at all.
    """
    from vllm.config import model

    choose = model._get_and_verify_dtype

    @functools.wraps(choose)
    def choose_or_keep(
        name: str, config: Any, dtype: Any, *, is_pooling_model: bool, **source: Any
    ) -> torch.dtype:
        if is_pooling_model and str(dtype).lower() == "auto":
            stored = model.ModelArchConfigConvertorBase.get_torch_dtype(config, name, **source)
            dtype = stored if stored == torch.float32 else dtype
        return choose(name, config, dtype, is_pooling_model=is_pooling_model, **source)

    model._get_and_verify_dtype = choose_or_keep


def uncommitted_kv_cache() -> AbstractContextManager[None]:
    """Inside, a new KV cache takes memory only as it is used.

    vLLM's allocator fills the whole cache with zeros, and its CPU runner cannot be given another.
    """
    from vllm.v1.worker import utils

    def allocate(size: int, device: torch.device) -> torch.Tensor:
        return pages.fresh(size).view(torch.int8)

    return replaced(utils, "_allocate_kv_cache_buffer", allocate)
