"""What vLLM's executors need settled before they start any rank."""

import importlib.metadata
from collections.abc import Iterator

from packaging.version import Version
from vllm.config import VllmConfig

from cpu_backend.host import queues
from cpu_backend.host.units import format_bytes

# From this release on, RAY_AUTH_TOKEN alone guards every node. Older ones need RAY_AUTH_MODE too.
_OLDEST_RAY = "2.61"


def uses_ray(config: VllmConfig) -> bool:
    return bool(config.parallel_config.use_ray)


def configure(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "ray":
        from cpu_backend.plugin.distributed.ray_executor import RayExecutor

        parallel.distributed_executor_backend = RayExecutor


def problems(config: VllmConfig) -> Iterator[str]:
    parallel, model = config.parallel_config, config.model_config
    ranks, kv_heads = parallel.tensor_parallel_size, model.get_total_num_kv_heads()
    if kv_heads and not model.use_mla and kv_heads % ranks and ranks % kv_heads:
        yield (
            f"{ranks} ranks cannot share this model's {kv_heads} KV heads evenly. Choose another "
            "--tensor-parallel-size, or use --pipeline-parallel-size."
        )
    if parallel.data_parallel_backend == "ray" or (
        uses_ray(config) and parallel.data_parallel_size > 1
    ):
        yield (
            "cpu-backend places tensor and pipeline ranks with Ray, but not data-parallel "
            "replicas. Start one server for each, or use --data-parallel-size without Ray."
        )
    if uses_ray(config):
        yield from _ray_problems()
    if model.is_moe and (parallel.data_parallel_size > 1 or parallel.enable_expert_parallel):
        yield (
            "cpu-backend cannot spread experts over data-parallel or expert-parallel ranks. Use "
            "--tensor-parallel-size, or start one server for each replica."
        )
    if parallel.distributed_executor_backend not in ("uni", None):
        yield from _shared_memory_problems(config)


def _ray_problems() -> Iterator[str]:
    """Ray itself requires one release throughout a cluster."""
    version = importlib.metadata.version("ray")
    if Version(version) < Version(_OLDEST_RAY):
        yield (
            f"Ray {version} may ignore RAY_AUTH_TOKEN, and then runs code for anyone who reaches "
            f"it. Run `pip install 'ray>={_OLDEST_RAY}'` on every machine, and restart the cluster."
        )


def _shared_memory_problems(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    needed = queues.bytes_needed(parallel.local_world_size, parallel.pipeline_parallel_size)
    needed *= max(parallel.data_parallel_size_local, 1)
    if (free := queues.bytes_free()) < needed:
        yield (
            f"These ranks need {format_bytes(needed)} of {queues.FOLDER} for their message "
            f"queues, but {format_bytes(free)} is free. Enlarge it (docker run --shm-size), or "
            "run a single rank, which needs none."
        )
