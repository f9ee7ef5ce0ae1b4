"""Where vLLM meets host/: start-up checks, step size, binding of a rank, KV-cache budget."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import ClassVar

import psutil
import torch
from vllm.config import ParallelConfig, VllmConfig
from vllm.logger import init_logger

from cpu_backend.errors import Refusal
from cpu_backend.host import binding, isa, kv_cache, openmp
from cpu_backend.host import settings as names
from cpu_backend.host.detect import read_machine
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.kv_cache import CacheRequest
from cpu_backend.host.machine import Machine, Memory
from cpu_backend.host.neighbours import Neighbours
from cpu_backend.host.placement import divide_for_overlap, place, share_with_neighbours, thinned
from cpu_backend.host.plan import Plan, RankPlan
from cpu_backend.host.settings import Settings
from cpu_backend.host.units import format_bytes
from cpu_backend.kernels import native, team
from cpu_backend.plugin.config import (
    default_drafter,
    draft,
    media_sizes,
    memory_plan,
    plugin_config,
)
from cpu_backend.plugin.config.memory_plan import MemoryPlan

logger = init_logger(f"vllm.{__name__}")

_planned: ContextVar[Machine | None] = ContextVar("planned", default=None)


def total_memory() -> int:
    machine = _planned.get() or read_machine()
    return min((each.total for each in (machine.memory, machine.cgroup_memory) if each), default=0)


@contextmanager
def planning_for(machine: Machine) -> Iterator[None]:
    """Inside, a configuration is made for this machine, and is not refused for its size."""
    token = _planned.set(machine)
    try:
        yield
    finally:
        _planned.reset(token)


def variant() -> isa.Variant:
    """Of the kernels in use, or of those that a planned machine would use."""
    if machine := _planned.get():
        return isa.select_variant(machine, names.requested_isa())
    return isa.variant_named(native.variant())


def check(config: VllmConfig) -> None:
    """Plan the memory and the step. Refuse bad settings, or a model that cannot run or fit."""
    if plugin_config.read(config).memory_plan is not None:
        return  # vLLM validates again, by when the weights have taken memory
    parallel, (machine, settings) = config.parallel_config, _survey()
    # Ray's nodes are not known yet, so each rank is taken to have one like this.
    ranks = 1 if parallel.use_ray else local_ranks(parallel)
    places = place(machine, ranks, settings).ranks
    if totals := [rank.memory.total for rank in places if rank.memory]:
        media_sizes.limit_processor_cache(config, min(totals))
    threads = min(len(rank.cpus) for rank in places) * parallel.tensor_parallel_size
    needs = _plan_with_drafter(config, threads, places, cache_request(config, settings))
    if needs.step_tokens < config.scheduler_config.max_num_batched_tokens:
        logger.info("max_num_batched_tokens is %d, so that a step stays short", needs.step_tokens)
        memory_plan.limit_step(config, needs.step_tokens)
    needs.write(config)
    if not parallel.use_ray and not _planned.get():  # Under Ray, each worker checks its machine.
        _fitting_plan(config, machine, settings, ranks)
        plugin_config.write(config, local_ranks=ranks)


def _plan_with_drafter(
    config: VllmConfig, threads: int, places: Sequence[RankPlan], request: CacheRequest
) -> MemoryPlan:
    """A drafter that the user did not ask for is kept only if it runs, and memory is to spare."""
    make = partial(memory_plan.make, config, threads, variant().core_flops)
    if not draft.is_default(config) or draft.kind(config) == "ngram":
        return make()
    try:
        needs = make()
    except Refusal as refusal:
        if draft.kind(config) == "copy":
            raise
        reason = str(refusal).partition(" Choose another")[0]
    else:
        if not needs.drafter_share:
            default_drafter.use_text_alone(config)
            return needs
        full_length = max(needs.demand.one_request, needs.request_bytes)
        demand = replace(needs.demand, one_request=full_length)
        if all(
            each.memory and kv_cache.spares_drafter(each.memory, demand, request) for each in places
        ):
            return needs
        reason = f"The rest would take {format_bytes(demand.drafter)}, which is not to spare."
    default_drafter.use_text_alone(config)
    needs = make()
    logger.info("Only each request's own text drafts. %s", reason)
    return needs


def cache_request(config: VllmConfig, settings: Settings) -> CacheRequest:
    """The variable wins over the flags, as it does in vLLM's own CPU build."""
    cache = config.cache_config
    if settings.kv_cache_bytes is not None:
        return CacheRequest(settings.kv_cache_bytes, names.KV_CACHE_SPACE)
    if cache.kv_cache_memory_bytes:
        return CacheRequest(cache.kv_cache_memory_bytes, "--kv-cache-memory-bytes")
    return CacheRequest(utilization=cache.gpu_memory_utilization)


class RankResources:
    """The cores and memory of one worker. A process has one thread team, so one is bound."""

    bound: ClassVar["RankResources | None"] = None

    def __init__(self, config: VllmConfig, local_rank: int) -> None:
        """Plan, and set the memory policy at once, so that every later thread inherits it."""
        self._config = config
        self._machine, self._settings = _survey()
        self._index = config.parallel_config.get_local_gpu_index(local_rank)
        noted = plugin_config.read(config)
        if noted.cpus:
            limit = min(noted.cpus, self._settings.thread_limit or noted.cpus)
            self._settings = replace(self._settings, thread_limit=limit)
        self._plan = _fitting_plan(config, self._machine, self._settings, noted.local_ranks or 1)
        self._rank = self._plan.ranks[self._index]
        self._in_use = self._rank  # Or a part of it, while a neighbour is busy.
        self._neighbours: Neighbours | None = None
        self._turn = (0, 1)
        self._private_before = _private_bytes()
        self.planned_bytes = _resident_bytes() + MemoryPlan.read(config).demand.fixed
        """The most that this process will hold. It is corrected when the KV cache is sized."""
        self._binding = binding.Binding(self._rank)
        RankResources.bound = self
        # numexpr reads this on import, which model code may be the first to ask for.
        os.environ.setdefault(names.NUMEXPR_CEILING, self._rank.env[names.NUMEXPR_CEILING])
        warnings = list(self._plan.warnings) if self._index == 0 else []
        if self._plan.sets_affinity:
            warnings += filter(
                None, [self._binding.restrict_memory(len(self._machine.allowed_nodes))]
            )
        for warning in warnings:
            logger.warning_once(warning)

    def bind(self) -> None:
        """Size and pin the thread team, and report where the kernel says that it landed."""
        cpus = self._rank.cpus
        team.release()  # threads from before the memory policy would not follow it
        torch.set_num_threads(len(cpus))
        self._configure_team(cpus)
        threads = team.thread_ids()
        if self._plan.sets_affinity:
            self._binding.pin(threads)
        else:
            openmp.return_to_first_place(self._settings)
        masks = binding.landed(threads)
        if masks != [set(self._rank.cpus_of_thread(cpu)) for cpu in cpus]:
            self._configure_team([min(mask) for mask in masks])
            reached = self._machine.cores_with(frozenset().union(*masks))
            if self._plan.sets_affinity or len(reached) < len(self._machine.cores_with(cpus)):
                logger.warning(
                    "The threads should be on CPUs %s, one each, but are on %s. Check the "
                    "OMP_*, KMP_* and GOMP_* variables, and whether a sandbox forbids pinning.",
                    format_ids(cpus),
                    " | ".join(map(format_ids, masks)),
                )
        logger.info(
            "Rank %d: %d thread(s) %s CPUs %s, memory on node(s) %s, OpenMP %s",
            self._index,
            len(masks),
            "pinned to" if all(len(mask) == 1 for mask in masks) else "free to move among",
            format_ids(frozenset().union(*masks)),
            format_ids(self._rank.memory_nodes),
            openmp.active_runtime(),
        )
        settings = self._settings
        is_fixed = settings.cpu_lists or settings.overlap_cores or not settings.shares_cores
        if self._plan.pin and not is_fixed:
            with suppress(OSError):  # A sandbox shows no neighbours.
                self._neighbours = Neighbours(cpus[0])
                self._neighbours.begin_work()
                self._neighbours.end_work()

    def begin_step(self) -> None:
        """Divide the cores with any other servers that are busy on them."""
        if self._neighbours and (turn := self._neighbours.begin_work()) != self._turn:
            self._turn, self._in_use = turn, share_with_neighbours(self._rank, *turn)
            self._resize_team(self._in_use)

    def end_step(self) -> None:
        if self._neighbours:
            self._neighbours.end_work()

    def use_threads(self, count: int) -> int:
        """For measurements. Returns how many there are now, which is at most the plan's."""
        self._in_use = thinned(self._rank, count)
        self._resize_team(self._in_use)
        return len(self._in_use.cpus)

    def restore_threads(self) -> None:
        """Undo resets of the thread count, and place new threads. Costs microseconds if none."""
        if torch.get_num_threads() != len(self._in_use.cpus):
            torch.set_num_threads(len(self._in_use.cpus))
        if self._binding.is_stale():
            self._binding.pin(team.thread_ids(), self._in_use)

    @contextmanager
    def divided_cores(self) -> Iterator[None]:
        """Inside, the team leaves the cores that the user has given to communication."""
        divided = divide_for_overlap(self._rank, self._settings.overlap_cores)
        if divided == self._rank:
            yield
            return
        try:
            self._resize_team(divided)
            yield
        finally:
            self._resize_team(self._rank)

    def _resize_team(self, rank: RankPlan) -> None:
        torch.set_num_threads(len(rank.cpus))
        self._configure_team(rank.cpus)
        if self._plan.sets_affinity:
            self._binding.pin(team.thread_ids(), rank)

    @property
    def threads(self) -> int:
        return len(self._in_use.cpus)

    @property
    def rank(self) -> RankPlan:
        return self._rank

    def kv_cache_bytes(self, mapped: int) -> int:
        """The cache's size, now that the weights are loaded: `mapped` bytes of them from files."""
        needs = MemoryPlan.read(self._config)
        weights = max(_private_bytes() - self._private_before - needs.allocated, 0) + mapped
        demand = replace(needs.demand, weights=weights)
        request = cache_request(self._config, self._settings)
        cache = kv_cache.size_cache(_known(self._rank.memory), demand, request)
        to_come = demand.fixed - weights - needs.allocated + cache.size
        self.planned_bytes = _resident_bytes() + to_come
        size = format_bytes(cache.size)
        logger.info("KV cache: %s (%s), committed as it is used", size, cache.reason)
        return round(cache.size * needs.target_share)

    def release(self) -> None:
        """Give the process back its affinity and memory policy."""
        self._binding.undo()
        if self._neighbours:
            self._neighbours.close()
            self._neighbours = None
        if RankResources.bound is self:
            RankResources.bound = None

    def _configure_team(self, cpus: Sequence[int]) -> None:
        machine = self._machine
        caches = {cpu: core.last_cache for core in machine.cores for cpu in core.cpus}
        # Under an inherited policy, no thread's weights are nearer to it than any others.
        nodes = [0 if machine.policy else machine.nodes_of(cpu)[0].id for cpu in cpus]
        team.configure(nodes, [caches[cpu] for cpu in cpus])


def _release_bound() -> None:
    if RankResources.bound is not None:
        RankResources.bound.release()


os.register_at_fork(after_in_child=_release_bound)


def _survey() -> tuple[Machine, Settings]:
    """The machine as it is without our own pinning, or OpenMP's, of this thread."""
    _release_bound()
    settings = openmp.settle()
    return _planned.get() or read_machine(), settings


def _fitting_plan(config: VllmConfig, machine: Machine, settings: Settings, ranks: int) -> Plan:
    """A plan in which every rank has room for the model and its cache, or a Refusal."""
    demand, request = MemoryPlan.read(config).demand, cache_request(config, settings)
    plan = place(machine, ranks, settings, kv_cache.least_memory(demand, request))
    for rank in plan.ranks:
        kv_cache.size_cache(_known(rank.memory), demand, request)
        if plugin_config.read(config).overlap:
            divide_for_overlap(rank, settings.overlap_cores)
    return plan


def local_ranks(parallel: ParallelConfig) -> int:
    """Tensor, pipeline and data-parallel ranks on this host."""
    if parallel.distributed_executor_backend == "external_launcher":
        return names.launched_ranks() or int(parallel.local_world_size)
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))


def _known(memory: Memory | None) -> Memory:
    assert memory is not None, "the memory of the host that we run on is always known"
    return memory


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _private_bytes() -> int:
    """Resident bytes that the kernel cannot drop: a mapped checkpoint does not count."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
