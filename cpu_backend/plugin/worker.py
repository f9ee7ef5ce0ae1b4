"""One rank: it takes its cores, loads the model, sizes the KV cache and runs the steps."""

import gc
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import wraps
from typing import Any, NoReturn

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_world_group
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from cpu_backend.errors import Refusal
from cpu_backend.kernels import limits
from cpu_backend.plugin import compilation, footprint, layers, leftovers, resources
from cpu_backend.plugin.compat.engine import uncommitted_kv_cache
from cpu_backend.plugin.compat.ranks import connecting_ranks
from cpu_backend.plugin.compat.shards import reading_shards_with
from cpu_backend.plugin.inert import inert_accelerator
from cpu_backend.plugin.layers.stats import weight_stats
from cpu_backend.plugin.lora.registry import AdapterRegistry
from cpu_backend.plugin.model_runner import CPUModelRunner
from cpu_backend.plugin.ranks import communicator
from cpu_backend.plugin.ranks.agreement import on_all_ranks
from cpu_backend.plugin.ranks.lifeline import Lifeline
from cpu_backend.plugin.shards.loading import load_shards
from cpu_backend.plugin.shards.saving import save_shards
from cpu_backend.plugin.sleep import Sleeper
from cpu_backend.plugin.speculation.draft_model import DraftModel
from cpu_backend.plugin.stored.programs import StoredPrograms
from cpu_backend.plugin.stored.shelf import Shelf
from cpu_backend.plugin.stored.weights import StoredWeights


def _others_wait_for(method: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a step that has collectives. vLLM hears of only one rank's exceptions in these."""

    @wraps(method)
    def guarded(worker: "CPUWorker", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(worker, *args, **kwargs)
        except BaseException:
            if worker._lifeline is not None:
                worker._lifeline.fail()
            raise

    return guarded


class CPUWorker(Worker):
    _lifeline: Lifeline | None = None

    @inert_accelerator()
    def init_device(self) -> None:
        gc.freeze()  # Start-up collects garbage five times, and would walk all imports in each.
        self.device = torch.device("cpu")
        self.resources = resources.RankResources(self.vllm_config, self.local_rank)
        with connecting_ranks(self.parallel_config, self.distributed_init_method):
            init_worker_distributed_environment(
                self.vllm_config,
                self.rank,
                leftovers.rendezvous(self.distributed_init_method),
                self.local_rank,
                current_platform.dist_backend,
            )
        if get_world_group().world_size > 1:
            launched = self.parallel_config.distributed_executor_backend == "external_launcher"
            self._lifeline = Lifeline(get_world_group().cpu_group, _abandon_segments, launched)
        set_random_seed(self.model_config.seed)
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)
        self.resources.bind()
        self._shelf = Shelf(self.resources.rank.cpus)
        self._sleeper = Sleeper(self)
        self._adapters = AdapterRegistry(self.model_runner, lambda: self._sleeper.has_weights)

    @inert_accelerator()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.weights = StoredWeights(
            self.vllm_config, self._shelf, self.resources.rank.memory_nodes
        )
        with (
            self.weights.loading(self.get_model),
            layers.on_our_kernels(self.vllm_config),
            layers.refusing_gpu_kernels(),
            reading_shards_with(load_shards),
        ):
            super().load_model(load_dummy_weights=load_dummy_weights)
        if self.lora_config:
            self.model_runner.lora_manager.versions = self._adapters.versions
        if footprint.draft_model(self.vllm_config) and self.model_runner.draft_model is None:
            nodes = self.resources.rank.memory_nodes
            self.model_runner.draft_model = DraftModel(self.vllm_config, self._shelf, nodes)
        self.resources.restore_threads()

    def determine_available_memory(self) -> int:
        return self.resources.kv_cache_bytes(
            sum(w.matrices.mapped_bytes for w in self.all_weights())
        )

    def all_weights(self) -> list[StoredWeights]:
        """Of the model, and of a draft model."""
        holders: tuple[Any, ...] = (
            self,
            getattr(getattr(self, "model_runner", None), "draft_model", None),
        )
        return [holder.weights for holder in holders if hasattr(holder, "weights")]

    @inert_accelerator()
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._cache_plan = kv_cache_config
        with uncommitted_kv_cache():
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        config, key = self.vllm_config, self.weights.key
        scope = inert_accelerator()
        if compilation.wanted(config):  # Dynamo does not run among the stand-ins.
            scope = compilation.compiling(config, self.get_model())
        with scope, layers.refusing_gpu_kernels():
            stored = StoredPrograms(config, self._shelf, key) if key else None
            self.model_runner.warm_up(stored, self.resources.divided_cores)
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        self.resources.restore_threads()
        return CompilationTimes(config.compilation_config.compilation_time, encoder=0.0)

    @_others_wait_for
    def execute_model(self, scheduler_output: Any) -> Any:
        if self._sleeper.cache_is_empty and scheduler_output.total_num_scheduled_tokens:
            self._sleeper.before_first_step()
        alone = self._steps_alone()
        # The guards below cost 0.2 ms with cold caches, which a small model's decode would feel.
        if alone and not scheduler_output.scheduled_new_reqs and self.model_runner.replays:
            return self.model_runner.execute_model(scheduler_output)
        self.resources.restore_threads()
        with inert_accelerator():
            if alone:
                return self.model_runner.execute_model(scheduler_output)
            return super().execute_model(scheduler_output)

    @_others_wait_for
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._steps_alone():
            return self.model_runner.sample_tokens(grammar_output)
        return super().sample_tokens(grammar_output)

    def _steps_alone(self) -> bool:
        """Whether a step can skip the base class, which adds pipelining, pooling and profiling."""
        runner = self.model_runner
        return not (runner.use_pp or runner.is_pooling_model) and self.profiler is None

    @_others_wait_for
    @inert_accelerator()
    def execute_dummy_batch(self) -> None:
        super().execute_dummy_batch()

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
        if self._lifeline is not None:
            self._lifeline.leave()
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
        return {"read_bandwidth": limits.read_bandwidth(), "peak_flops": limits.peak_flops()}

    def native_share(self) -> float:
        """Of the ops in this rank's step; 0 if it is not replayed."""
        return self.model_runner.native_share()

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

    def _refuse_weight_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(
            "cpu-backend holds weights only in its packed form, so they cannot be edited, hashed "
            "or tensorized. To change them, write a checkpoint, call sleep(level=2), and give "
            "reload_weights its path."
        )

    reset_weights = save_tensorized_model = compute_weight_checksums = _refuse_weight_access


def _abandon_segments() -> None:
    for segment in communicator.segments().values():
        segment.abandon()
