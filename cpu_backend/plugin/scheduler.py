"""What we add to vLLM's scheduler."""

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from cpu_backend.plugin.runner.failures import Errors, StepOutput

logger = init_logger(f"vllm.{__name__}")


class CPUScheduler(Scheduler):
    """Ends each request that the runner could not answer, with the runner's error."""

    def update_from_output(
        self, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if isinstance(output, StepOutput) and output.errors:
            self._fail(output.errors)
        return super().update_from_output(scheduled, output)

    def _fail(self, errors: Errors) -> None:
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
