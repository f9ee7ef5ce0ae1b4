"""What `cpu-backend plan MODEL` reports: a model's needs, and its speed limit on a machine."""

from dataclasses import dataclass, replace

import psutil
import torch

from cpu_backend.errors import Refusal
from cpu_backend.host import kv_cache, openmp
from cpu_backend.host.kv_cache import Demand
from cpu_backend.host.machine import Machine
from cpu_backend.host.placement import place
from cpu_backend.host.plan import Plan
from cpu_backend.kernels import roofline, team
from cpu_backend.plugin import command
from cpu_backend.plugin.server import footprint

# What a server's second process does not share with the first, which has made the same imports.
_SECOND_PROCESS_BYTES = 192 * 2**20


@dataclass(frozen=True)
class ModelPlan:
    """The sizes are those of one rank."""

    placement: Plan
    demand: Demand
    """Its working memory includes the processes themselves."""
    request_bytes: int
    request_tokens: int
    cache: kv_cache.CacheSize | None
    """None if the model does not fit."""
    obstacle: str | None
    """Why it does not."""
    decode_tokens_per_second: float | None
    """Without drafts."""
    drafter: str
    import_bytes: int
    """Of the whole server."""
    process_bytes: int
    optional_bytes: int
    """Of a drafter that nobody has asked for, and that a server short of memory does without."""
    is_sized_by_user: bool
    """Whether a flag or a variable sets the size of the KV cache."""


def plan_model(flags: command.Flags, machine: Machine, timed: bool) -> ModelPlan:
    """`machine` was read before this process imported vLLM. Only the one here can be timed."""
    with command.starting(flags.model):
        from vllm import EngineArgs
        from vllm.usage.usage_lib import UsageContext

        from cpu_backend.plugin.config import cache_sizes, draft, resources
        from cpu_backend.plugin.config.memory_plan import MemoryPlan

        with resources.planning_for(machine):
            arguments = EngineArgs(flags.model, **flags.options)
            config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    needs, settings = MemoryPlan.read(config), openmp.settle()
    ranks = resources.local_ranks(config.parallel_config)
    footprint.trim_heap()
    footprint.drop_gpu_code()  # As a server does.
    imports = psutil.Process().memory_info().rss
    processes = imports // ranks + _SECOND_PROCESS_BYTES
    demand = replace(needs.demand, working=needs.demand.working + processes)
    request = resources.cache_request(config, settings)
    placement = place(machine, ranks, settings, kv_cache.least_memory(demand, request))
    cache = obstacle = None
    try:
        sizes = [
            kv_cache.size_cache(r.memory, demand, request) for r in placement.ranks if r.memory
        ]
        cache = min(sizes, key=lambda each: each.size, default=None)
        if cache is None:
            raise Refusal("The size of this machine's memory is not known.")
    except Refusal as refusal:
        obstacle = str(refusal)
    rate = None
    if timed and config.model_config.runner_type == "generate":
        # The stages of a pipeline take turns, so one stream has the cores of only one.
        bandwidth = _bandwidth(placement, config.parallel_config.tensor_parallel_size)
        rate = bandwidth and bandwidth / needs.streamed_bytes
    drafter_weights = demand.drafter - cache_sizes.draft_state_bytes(config)
    return ModelPlan(
        placement,
        demand,
        request_bytes=needs.request_bytes,
        request_tokens=config.model_config.max_model_len,
        cache=cache,
        obstacle=obstacle,
        decode_tokens_per_second=rate,
        drafter=draft.describe(config),
        import_bytes=imports,
        process_bytes=processes,
        optional_bytes=drafter_weights if draft.is_default(config) else 0,
        is_sized_by_user=request != kv_cache.CacheRequest(),
    )


def _bandwidth(placement: Plan, ranks: int) -> float | None:
    """None where the measurement itself would not fit."""
    threads = sum(len(rank.cpus) for rank in placement.ranks[:ranks])
    room = sum(rank.memory.available for rank in placement.ranks if rank.memory)
    if room < 2 * roofline.read_bytes(threads) + psutil.Process().memory_info().rss:
        return None
    torch.set_num_threads(threads)
    team.configure([0] * threads)
    return roofline.read_bandwidth()
