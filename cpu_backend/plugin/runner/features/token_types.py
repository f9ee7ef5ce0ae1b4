"""Token types, by which a cross-encoder tells the second text of a pair from the first."""

import inspect

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.model_states.encoder_only import EncoderOnlyModelState
from vllm.v1.worker.cpu.model_states.interface import ModelState

from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph


class TokenTypes(Feature):
    """The model always gets them, as zeros where a request has none."""

    @staticmethod
    def is_needed(graph: ModelGraph, state: ModelState) -> bool:
        takes_them = "token_type_ids" in inspect.signature(graph.model.forward).parameters
        return takes_them and isinstance(state, EncoderOnlyModelState)

    def __init__(self, graph: ModelGraph, state: EncoderOnlyModelState) -> None:
        self._by_request: dict[str, torch.Tensor] = state.token_type_ids
        self._buffer = torch.zeros(graph.max_tokens, dtype=torch.int32)
        graph.inputs["token_type_ids"] = lambda num_tokens: self._buffer[:num_tokens]

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        buffer = self._buffer.numpy()
        buffer[: batch.num_tokens] = 0
        for row, req_id in enumerate(batch.req_ids):
            if (types := self._by_request.get(req_id)) is not None:
                start, positions = batch.span(row)
                buffer[start : start + len(positions)] = types.numpy()[positions]
