"""What we add to any scheduler. `fairness/` and `prefix_cache/` build on it."""

import copy
import random
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from cpu_backend.plugin.runner.failures import Errors, StepOutput

logger = init_logger(f"vllm.{__name__}")


class CPUScheduler(Scheduler):
    """Ends each request that the runner could not answer, and schedules only real drafts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.num_spec_tokens:  # Without this table, vLLM pads requests for a CUDA graph.
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (
                self.scheduler_config.max_num_seqs + 1
            )
        replica = self.parallel_config.data_parallel_index
        self._seeds = random.Random(f"{self.vllm_config.model_config.seed}/{replica}")

    def add_request(self, request: Request) -> None:
        """Seeds are drawn in the order of arrival, since that of admission depends on the clock."""
        if request.sampling_params is not None and request.sampling_params.seed is None:
            request.sampling_params = copy.copy(request.sampling_params)  # Siblings share it.
            request.sampling_params.seed = self._seeds.getrandbits(63)
        super().add_request(request)

    def lacks_adapter_slot(self, request: Request) -> bool:
        if request.lora_request is None or self.lora_config is None:
            return False
        in_use = {each.lora_request.lora_int_id for each in self.running if each.lora_request}
        return len(in_use | {request.lora_request.lora_int_id}) > self.lora_config.max_loras

    def uncached_tokens(self, request: Request) -> int:
        """What a waiting request would have to compute, if it were admitted now."""
        return int(request.num_tokens - self.kv_cache_manager.get_num_cached_tokens(request))

    def update_draft_token_ids(self, drafts: DraftTokenIds) -> None:
        """A request that sat out a step loses its drafts: the new ones may take all the room."""
        for request in self.running if self.has_mamba_layers else ():
            request.spec_token_ids = []
        super().update_draft_token_ids(drafts)

    def update_from_output(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if isinstance(output, StepOutput) and output.errors:
            self.fail(output.errors)
        return super().update_from_output(scheduled, output)

    def fail(self, errors: Errors) -> None:
        for request_id, error in errors.items():
            request = self.requests.get(request_id)
            if request is None or request.is_finished():
                continue
            logger.warning("Request %s failed. %s", request_id, error.message)
            # A NaN also spoils earlier tokens of its chunk, which another prompt may start with.
            groups = self.kv_cache_manager.get_block_ids(request_id)
            self.kv_cache_manager.evict_blocks({block for blocks in groups for block in blocks})
            # Despite its name, this is where vLLM finds the errors that it sends after a step.
            self.grammar_compile_error_reqs[request_id] = error
