"""vLLM's Ray executor for nodes that have only CPUs. This module needs Ray."""

import os
import signal

import ray
from ray._private import ray_constants, services
from ray.runtime_env import RuntimeEnv
from ray.util.placement_group import PlacementGroup
from vllm.config import ParallelConfig
from vllm.logger import init_logger
from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.executor import ray_executor_v2

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.host.cluster import spread
from cpu_backend.plugin.compat import patches
from cpu_backend.plugin.config import plugin_config
from cpu_backend.plugin.distributed import loopback

logger = init_logger(f"vllm.{__name__}")

_RESERVE_SECONDS = 120


class RayWorker(ray_executor_v2.RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        """vLLM hands each worker the lists of its whole node, joined: so, one id for each rank."""
        return ray.get_runtime_context().get_node_id(), [self._init_kwargs["rank"]]

    def create_dist_init_method(self) -> str:
        group = ray.util.placement_group_table(ray.util.get_current_placement_group())
        if len(set(group["bundles_to_node_id"].values())) > 1:
            return super().create_dist_init_method()
        self._store = loopback.rendezvous_store(self._parallel_config.world_size)
        return get_tcp_uri(self._store.host, self._store.port)

    def initialize_worker(self, *args: object, assigned_physical_gpu_ids: list[int]) -> None:
        bundles = ray.util.get_current_placement_group().bundle_specs
        cpus = min(bundle["CPU"] for bundle in bundles if "CPU" in bundle)
        share = {"local_ranks": len(assigned_physical_gpu_ids), "cpus": max(int(cpus), 1)}
        plugin_config.write(self._init_kwargs["vllm_config"], **share)
        os.environ.pop(settings.OMP_THREADS, None)  # Ray's own. The driver's is set next.
        super().initialize_worker(*args)


class RayExecutor(ray_executor_v2.RayExecutorV2):
    def _init_executor(self) -> None:
        with patches.applied(patches.RAY_ON_CPUS, RayWorker, _reserve):
            super()._init_executor()

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, object]:
        """The placement group holds the CPUs."""
        return {}


def _reserve(parallel: ParallelConfig) -> None:
    """Join the cluster, and reserve the CPUs that each rank will use, unless the user has."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not ray.is_initialized():
        handler = signal.getsignal(signal.SIGTERM)
        _join_or_start(parallel.ray_runtime_env)
        if signal.getsignal(signal.SIGTERM) != handler:  # Ray's would skip the engine's shutdown.
            signal.signal(signal.SIGTERM, handler)
    group = parallel.placement_group or ray.util.get_current_placement_group()
    if group is None:
        group = _new_group(parallel.world_size)
    elif (count := sum("CPU" in each for each in group.bundle_specs)) != parallel.world_size:
        raise Refusal(
            f"The placement group has {count} bundle(s) with CPUs, for {parallel.world_size} "
            "rank(s). Give each rank one bundle, with as many CPUs as it should use."
        )
    parallel.placement_group = group


def _join_or_start(runtime_env: RuntimeEnv | None) -> None:
    """Where there is no cluster, Ray starts an instance that no other machine needs to reach."""
    if services.get_ray_address_from_environment(None, None) not in (None, "local"):
        ray.init(runtime_env=runtime_env)
        return
    # Ray replaces a loopback address that it is given, unless clusters are switched off. It has
    # read the switch in this process already, and will read it again in those that it starts.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init(runtime_env=runtime_env, include_dashboard=False)


def _new_group(ranks: int) -> PlacementGroup:
    free = ray._private.state.available_resources_per_node()
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted(free, key=lambda node: node != here)
    counts, cpus = spread([int(free[node].get("CPU", 0)) for node in nodes], ranks)
    if threads := settings.read_settings().threads:
        cpus = min(cpus, threads)
    homes = [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]
    group = ray.util.placement_group(
        [{"CPU": cpus}] * ranks,
        bundle_label_selector=[{"ray.io/node-id": node} for node in homes],
    )
    if not group.wait(_RESERVE_SECONDS):
        ray.util.remove_placement_group(group)
        raise Refusal(
            f"Ray did not grant {cpus} CPU(s) to each of {ranks} rank(s) within "
            f"{_RESERVE_SECONDS} s. See with `ray status` what holds them, and start again."
        )
    logger.info("Reserved %d CPU(s) for each rank, on %d node(s)", cpus, len(set(homes)))
    return group
