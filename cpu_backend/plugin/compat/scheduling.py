"""Wrappers that put our schedulers in place. patches.py gives the reasons."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cpu_backend.host import settings
from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from vllm.config import SchedulerConfig
    from vllm.v1.engine.core import EngineCore


def extend_scheduler(choose: Original, config: SchedulerConfig) -> type:
    """Mix ours into the one that vLLM has chosen. A user's own keeps its order of requests."""
    from cpu_backend.plugin.fairness.scheduler import FairScheduler
    from cpu_backend.plugin.prefix_cache.scheduler import DiskCacheScheduler
    from cpu_backend.plugin.scheduler import CPUScheduler

    chosen = choose(config)
    bases = [FairScheduler] if chosen.__module__.startswith("vllm.") else []
    more = [DiskCacheScheduler] if settings.prefix_cache_size() else []
    return type(chosen.__name__, (*bases, *more, CPUScheduler, chosen), {})


def let_scheduler_call_ranks(preprocess: Original, core: EngineCore, request: object) -> object:
    core.scheduler.call_ranks = core.model_executor.collective_rpc
    return preprocess(core, request)
