"""One rank: it takes its cores, loads the model, sizes the KV cache and runs the steps."""

from dataclasses import asdict
from typing import Any, NoReturn

import torch
from vllm.distributed import get_pp_group
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from cpu_backend.errors import Refusal
from cpu_backend.kernels import limits
from cpu_backend.plugin import compat, compilation, layers, resources
from cpu_backend.plugin.inert import inert_accelerator
from cpu_backend.plugin.layers.stats import weight_stats
from cpu_backend.plugin.runner import CPUModelRunner


class CPUWorker(Worker):
    @inert_accelerator()
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.resources = resources.RankResources(self.vllm_config, self.local_rank)
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)
        self.resources.bind()

    @inert_accelerator()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with layers.on_our_kernels(self.vllm_config), layers.refusing_gpu_kernels():
            super().load_model(load_dummy_weights=load_dummy_weights)
        self.resources.restore_threads()

    def determine_available_memory(self) -> int:
        return self.resources.kv_cache_bytes()

    @inert_accelerator()
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        with compat.uncommitted_kv_cache():
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # Dynamo does not run among the stand-ins.
        config = self.vllm_config
        scope = compilation.compiling(config) if compilation.wanted(config) else inert_accelerator()
        with scope, layers.refusing_gpu_kernels():
            self.model_runner.warm_up()
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        self.resources.restore_threads()
        return CompilationTimes(language_model=config.compilation_config.compilation_time, encoder=0.0)

    @inert_accelerator()
    def execute_model(self, scheduler_output: Any) -> Any:
        self.resources.restore_threads()
        if self._steps_alone():
            return self.model_runner.execute_model(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._steps_alone():
            return self.model_runner.sample_tokens(grammar_output)
        return super().sample_tokens(grammar_output)

    def _steps_alone(self) -> bool:
        """Whether a step can skip the base class, which adds only pipelining and profiling."""
        return self.parallel_config.pipeline_parallel_size == 1 and self.profiler is None

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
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

    def start_op_profile(self) -> None:
        self.model_runner.start_op_profile()

    def stop_op_profile(self) -> dict[str, float]:
        """Seconds spent in each op since start_op_profile()."""
        return self.model_runner.stop_op_profile()

    def _refuse_sleep(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(
            "Sleep mode moves weights from a GPU to main memory, where cpu-backend has them "
            "already. Stop the engine to free its memory."
        )

    def _refuse_weight_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(
            "cpu-backend holds weights only in its packed form, so they can be neither replaced "
            "nor saved. Start a new engine from the checkpoint."
        )

    sleep = wake_up = discard = _refuse_sleep
    reload_weights = reset_weights = _refuse_weight_access
    save_sharded_state = save_tensorized_model = _refuse_weight_access
