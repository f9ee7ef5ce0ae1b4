"""One rank: it takes its cores, loads the model, sizes the KV cache and runs the steps."""

import gc
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import wraps
from typing import Any, NoReturn, TypeVar

import psutil
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_world_group
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear, native, roofline
from cpu_backend.plugin import layers
from cpu_backend.plugin.artifacts.client import StoreClient
from cpu_backend.plugin.artifacts.weights import WeightArtifacts
from cpu_backend.plugin.compat import patches
from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
from cpu_backend.plugin.config import plugin_config, resources
from cpu_backend.plugin.distributed import communicator
from cpu_backend.plugin.distributed.agreement import on_all_ranks
from cpu_backend.plugin.distributed.groups import connecting_ranks
from cpu_backend.plugin.distributed.watchdog import Watchdog
from cpu_backend.plugin.layers.stats import weight_stats
from cpu_backend.plugin.loader import model_loader
from cpu_backend.plugin.loader.shards.saving import save_shards
from cpu_backend.plugin.lora.registry import AdapterRegistry
from cpu_backend.plugin.prefix_cache.orders import Block
from cpu_backend.plugin.runner import inductor
from cpu_backend.plugin.runner.model_runner import CPUModelRunner
from cpu_backend.plugin.server import footprint, tmpdir
from cpu_backend.plugin.sleep import Sleeper
from cpu_backend.plugin.status import RankStatus, summary

logger = init_logger(f"vllm.{__name__}")

T = TypeVar("T")


def _others_wait_for(method: Callable[..., T]) -> Callable[..., T]:
    """Tell the other ranks if this part of a step fails. vLLM hears only one rank's exceptions."""

    @wraps(method)
    def guarded(worker: "CPUWorker", *args: object, **kwargs: object) -> T:
        try:
            return method(worker, *args, **kwargs)
        except BaseException:
            if worker._watchdog is not None:
                worker._watchdog.fail()
            raise

    return guarded


class CPUWorker(Worker):
    _watchdog: Watchdog | None = None

    @cuda_stubs()
    def init_device(self) -> None:
        gc.freeze()  # Start-up collects garbage five times, and would walk all imports in each.
        self.device = torch.device("cpu")
        self.resources = resources.RankResources(self.vllm_config, self.local_rank)
        with connecting_ranks(self.parallel_config, self.distributed_init_method):
            init_worker_distributed_environment(
                self.vllm_config,
                self.rank,
                tmpdir.rendezvous(self.distributed_init_method),
                self.local_rank,
                current_platform.dist_backend,
            )
        if get_world_group().world_size > 1:
            launched = self.parallel_config.distributed_executor_backend == "external_launcher"
            self._watchdog = Watchdog(get_world_group().cpu_group, _abandon_segments, launched)
        set_random_seed(self.model_config.seed)
        self.model_runner = CPUModelRunner(self.vllm_config, self.resources.divided_cores)
        self.resources.bind()
        self._client = StoreClient(self.resources.rank.cpus, self.resources.rank.memory_nodes)
        self._sleeper = Sleeper(self)
        self._adapters = AdapterRegistry(self.model_runner, lambda: self._sleeper.has_weights)

    @cuda_stubs()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.load_config.load_format = "dummy"
        model_loader.register(self.load_config, self._client)
        super().load_model(load_dummy_weights=load_dummy_weights)
        self.weights = model_loader.weights_of(self.get_model())
        if self.lora_config:
            self.model_runner.lora_manager.versions = self._adapters.versions
        self.resources.restore_threads()

    def determine_available_memory(self) -> int:
        return self.resources.kv_cache_bytes(self.weights.matrices.mapped_bytes)

    def all_weights(self) -> list[WeightArtifacts]:
        """Those of the model, and of a drafter, as far as they have been loaded."""
        if not hasattr(self, "weights"):
            return []
        drafter = self.model_runner.drafter
        return [self.weights, drafter.weights] if drafter else [self.weights]

    @cuda_stubs()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._cache_plan = kv_cache_config
        with patches.applied(patches.UNCOMMITTED_KV_CACHE):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        config = self.vllm_config
        scope = cuda_stubs()
        if inductor.wanted(config):  # Dynamo does not run among the stubs.
            scope = inductor.compiling(config, self.get_model())
        with scope, layers.refusing_failures(self.model_config):
            self.model_runner.warm_up(self.weights)
        if config.speculative_config:
            with cuda_stubs():
                self.model_runner.start_drafting(self.weights)
        if plugin_config.read(config).prefix_cache_bytes:
            self.model_runner.keep_prefixes_on_disk(self.resources.rank.cpus)
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        self.resources.restore_threads()
        footprint.trim_heap()
        if self.rank == 0:
            logger.info(summary(RankStatus(**self.status()), self.parallel_config.world_size))
        return CompilationTimes(config.compilation_config.compilation_time, encoder=0.0)

    @_others_wait_for
    def execute_model(self, scheduled: SchedulerOutput) -> ModelRunnerOutput | None:
        self.resources.begin_step()
        try:
            return self._execute(scheduled)
        finally:
            self.resources.end_step()

    def _execute(self, scheduled: SchedulerOutput) -> ModelRunnerOutput | None:
        if self._sleeper.cache_is_empty and scheduled.total_num_scheduled_tokens:
            self._sleeper.before_first_step()
        alone = self._steps_alone()
        # The guards below cost 0.2 ms with cold caches, which a small model's decode would feel.
        if alone and not scheduled.scheduled_new_reqs and self.model_runner.graph.is_replayed:
            return self.model_runner.execute_model(scheduled)
        self.resources.restore_threads()
        with cuda_stubs():
            if alone:
                return self.model_runner.execute_model(scheduled)
            return super().execute_model(scheduled)

    @_others_wait_for
    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput | None:
        if self._steps_alone():
            return self.model_runner.sample_tokens(grammar)
        return super().sample_tokens(grammar)

    @_others_wait_for
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        if self.model_runner.drafter is None:
            return self.model_runner.take_draft_token_ids()
        self.resources.begin_step()  # Neighbours must see that a drafter takes the cores too.
        try:
            return self.model_runner.take_draft_token_ids()
        finally:
            self.resources.end_step()

    def _steps_alone(self) -> bool:
        """Whether a step can skip the base class, which adds pipelining, pooling and profiling."""
        runner = self.model_runner
        return not (runner.use_pp or runner.is_pooling_model) and self.profiler is None

    def execute_dummy_batch(self) -> None:
        """Replicas share no collective, so an idle one need not keep in step with the others."""

    def probe_forward(self) -> str | None:
        """For /health_generate. It leaves the model alone, whose buffers describe the last step."""
        ones = torch.ones(64, 64)
        is_right = bool((linear.linear(ones, linear.pack(ones)) == 64).all())
        return None if is_right else "The kernels computed a wrong product."

    def status(self) -> dict[str, Any]:
        """The fields of a RankStatus."""
        runner, store, drafter = self.model_runner, self._client, self.drafter_report()
        disk = runner.disk_cache
        status = RankStatus(
            replica=self.parallel_config.data_parallel_index,
            rank=self.rank,
            variant=native.variant(),
            threads=self.resources.threads,
            resident_bytes=psutil.Process().memory_info().rss,
            planned_bytes=self.resources.planned_bytes,
            cpu_seconds=time.process_time(),
            step_mode=runner.step_mode(),
            steps=runner.steps,
            drafter=drafter["name"],
            drafter_bytes=drafter["bytes"],
            store=str(store.store.folder.path) if store.enabled else None,
            store_hits=store.hits | ({"kv_blocks": disk.hits} if disk else {}),
            store_misses=store.misses | ({"kv_blocks": disk.misses} if disk else {}),
            is_asleep=self._sleeper.is_asleep,
        )
        return asdict(status)

    def find_blocks(self, keys: list[bytes]) -> list[bytes]:
        """Those that this rank has on disk."""
        disk = self.model_runner.disk_cache
        return disk.find(keys) if disk else []

    def read_blocks(self, blocks: list[Block], reused: list[int], seconds: float) -> list[bool]:
        self._sleeper.before_first_step()
        runner = self.model_runner
        if runner.disk_cache is None:
            return [False]
        runner.disk_cache.give_up(reused)
        if runner.cache_pages is not None:
            runner.cache_pages.claim_blocks({number for _, number in blocks})
        return runner.disk_cache.read(blocks, seconds)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._adapters.add(lora_request, reread=lora_request.load_inplace)
        return True

    def admit_lora(self, lora_request: LoRARequest, in_use: set[int]) -> LoRARequest:
        return self._adapters.admit(lora_request, in_use)

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self._adapters.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return self._adapters.ids()

    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        if not self._sleeper.has_weights:
            raise Refusal(
                "The weights are asleep or discarded, so there is nothing to save. Call wake_up() "
                "first."
            )
        save_shards(self.get_model(), self.vllm_config, path, pattern, max_size)

    def shutdown(self) -> None:
        if self._watchdog is not None:
            self._watchdog.leave()
        stored = self.all_weights()
        try:
            super().shutdown()
        finally:
            for weights in stored:
                weights.close()
            if hasattr(self, "resources"):
                self.resources.release()

    def synchronize_device(self) -> None:
        """A step is complete when it returns."""

    def weight_stats(self) -> dict[str, int]:
        """The sizes that turn this rank's tokens/s into GB/s and GFLOP/s."""
        return asdict(weight_stats(self.get_model(), get_pp_group().is_last_rank))

    def machine_limits(self) -> dict[str, float]:
        """Bytes/s and FLOP/s that this rank's threads reach at best, measured now."""
        return {
            "read_bandwidth": roofline.read_bandwidth(),
            "peak_flops": roofline.peak_flops(),
            "peak_bfloat16_flops": roofline.peak_flops("bfloat16"),
            "peak_int8_ops": roofline.peak_flops("int8"),
        }

    def drafter_report(self) -> dict[str, Any]:
        return self.model_runner.drafter_report()

    def stop_drafting(self) -> None:
        self.model_runner.stop_drafting()

    def use_threads(self, count: int) -> int:
        return self.resources.use_threads(count)

    def native_share(self) -> float:
        """The share of the ops in this rank's step that our kernels run; 0 if it is eager."""
        return self.model_runner.graph.native_share()

    def start_op_profile(self) -> None:
        self.model_runner.start_op_profile()

    def stop_op_profile(self) -> dict[str, float]:
        """Seconds spent in each op since start_op_profile()."""
        return self.model_runner.stop_op_profile()

    def sleep(self, level: int = 1) -> None:
        self._sleeper.sleep(level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        self._sleeper.wake_up(tags)

    def discard(self, tags: Collection[str]) -> None:
        self._sleeper.discard(tags)

    def reload_weights(
        self,
        weights_iterator: object = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if weights_iterator is not None or not is_checkpoint_format:
            self._refuse_weight_access()
        self._sleeper.reload(weights_path)

    def rebuild_model(self, path: str | None) -> None:
        """Start again from loading, with an empty KV cache of the same size."""
        previous = self.model_config.model
        self.model_config.model = path or previous
        self.compilation_config.static_forward_context.clear()
        try:
            on_all_ranks(self.load_model)  # Or else the others would wait in the warm-up.
        except BaseException:
            self.model_config.model = previous
            raise
        with set_current_vllm_config(self.vllm_config):
            self.initialize_from_config(self._cache_plan)
        self.compile_or_warm_up_model()

    def _refuse_weight_access(self, *args: object, **kwargs: object) -> NoReturn:
        raise Refusal(
            "cpu-backend holds weights only in its packed form, so they cannot be edited, hashed "
            "or tensorized. To change them, write a checkpoint, call sleep(level=2), and give "
            "reload_weights its path."
        )

    reset_weights = save_tensorized_model = compute_weight_checksums = _refuse_weight_access


def _abandon_segments() -> None:
    for segment in communicator.segments().values():
        segment.abandon()
