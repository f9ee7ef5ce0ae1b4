"""Patches that carry a step's errors and log-probabilities from the runner to the user."""

import functools
from typing import Any

import torch


def install() -> None:
    _extend_the_scheduler()
    _report_errors_offline()
    _unpack_logprobs()


def _extend_the_scheduler() -> None:
    """Mix our scheduler into the one that vLLM has chosen.

    `scheduler_cls` holds one class, which the user or the model may have named already.
    """
    from vllm.config import SchedulerConfig

    choose = SchedulerConfig.get_scheduler_cls

    @functools.wraps(choose)
    def choose_and_extend(config: Any) -> type:
        from cpu_backend.plugin.scheduler import CPUScheduler

        chosen = choose(config)
        if issubclass(CPUScheduler, chosen):
            return CPUScheduler
        return type(chosen.__name__, (CPUScheduler, chosen), {})

    SchedulerConfig.get_scheduler_cls = choose_and_extend


def _report_errors_offline() -> None:
    """Give a failed request's error to the caller of `vllm.LLM`, as the server gives it to clients.

    vLLM drops the message, and raises an AssertionError over the whole batch if the request pools.
    """
    from vllm.outputs import PoolingRequestOutput
    from vllm.v1.engine.output_processor import OutputProcessor

    process = OutputProcessor.process_outputs

    @functools.wraps(process)
    def process_with_errors(processor: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        errors = {}
        for output in outputs:
            if output.error and (state := processor.request_states.get(output.request_id)):
                output.stop_reason = output.error.message
                if state.detokenizer is None:
                    output.pooling_output = torch.empty(0)
                    errors[state.external_req_id] = output.error
        processed = process(processor, outputs, *args, **kwargs)
        for result in processed.request_outputs if errors else ():
            if isinstance(result, PoolingRequestOutput) and result.request_id in errors:
                result.error = errors[result.request_id]
        return processed

    OutputProcessor.process_outputs = process_with_errors


def _unpack_logprobs() -> None:
    """vLLM expects one table for a step, so a request for all log-probabilities would slow all."""
    from vllm.v1.engine.logprobs import LogprobsProcessor

    from cpu_backend.plugin.runner.logprobs import unpack

    update = LogprobsProcessor.update_from_output

    @functools.wraps(update)
    def unpack_and_update(processor: Any, output: Any, flat: Any = None, index: int = 0) -> None:
        wanted = flat is not None and processor.num_logprobs is not None
        update(processor, output, unpack(flat, index) if wanted else None, 0)

    LogprobsProcessor.update_from_output = unpack_and_update
