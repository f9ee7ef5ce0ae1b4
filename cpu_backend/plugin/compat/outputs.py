"""Wrappers that carry a step's errors and logprobs to the user. patches.py gives the reasons."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.logprobs import LogprobsProcessor
    from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput
    from vllm.v1.outputs import LogprobsLists


def report_errors_offline(
    process: Original,
    processor: OutputProcessor,
    outputs: list[EngineCoreOutput],
    *args: object,
    **kwargs: object,
) -> OutputProcessorOutput:
    """Give a failed request's error to the caller of `vllm.LLM`, as a server does to clients."""
    errors = {}
    for output in outputs:
        if output.error and (state := processor.request_states.get(output.request_id)):
            output.stop_reason = output.error.message
            if state.detokenizer is None:  # The request pools.
                output.pooling_output = torch.empty(0)
                errors[state.external_req_id] = output.error
    processed = process(processor, outputs, *args, **kwargs)
    for result in processed.request_outputs if errors else ():
        if result.request_id in errors:
            result.error = errors[result.request_id]
    return processed


def unpack_logprobs(
    update: Original,
    processor: LogprobsProcessor,
    output: EngineCoreOutput,
    flat: LogprobsLists | None = None,
    index: int = 0,
) -> None:
    own = None
    if flat is not None and processor.num_logprobs is not None:
        from cpu_backend.plugin.sample.logprobs import unpack

        own = unpack(flat, index)
    update(processor, output, own, 0)
