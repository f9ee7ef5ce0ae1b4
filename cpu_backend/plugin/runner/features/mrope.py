"""M-RoPE: positions with several axes, such as time, height and width."""

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.model_executor.models.interfaces import SupportsMRoPE
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.model_states.default import DefaultModelState
from vllm.v1.worker.cpu.rope import RopeState

from cpu_backend.plugin.runner.buffers import flat_view
from cpu_backend.plugin.runner.failures import invalid
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph

logger = init_logger(f"vllm.{__name__}")


class MRoPE(Feature):
    """The model works out a prompt's positions. Later tokens count on from the largest."""

    def __init__(self, graph: ModelGraph, state: DefaultModelState, batch: InputBatch) -> None:
        self._rope = state.rope_state = _BoundedRopeState(state.rope_state, graph.model, batch)
        if state.mm_pruner is not None:
            state.mm_pruner.rope_state = self._rope
        graph.inputs["positions"] = self._rope.get_positions
        self._axes = [flat_view(axis) for axis in self._rope.positions]
        self._deltas = flat_view(self._rope.prefill_delta)
        self._prefill_lens = flat_view(batch.states.prefill_len)

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        for row, req_index in enumerate(batch.req_indices):
            start, positions = batch.span(row)
            in_prompt = positions[: max(self._prefill_lens[req_index] - positions.start, 0)]
            if in_prompt:
                known = self._rope.read_prefill_positions(req_index, in_prompt.stop).numpy()
                target = self._rope.positions.numpy()[:, start : start + len(in_prompt)]
                target[:] = known[:, in_prompt.start :]
            for offset in range(len(in_prompt), len(positions)):
                for axis in self._axes:
                    axis[start + offset] = positions[offset] + self._deltas[req_index]


class _BoundedRopeState(RopeState):
    """Keeps positions inside the rotary table. A video's count its seconds, not its tokens.

    A request that would leave the table fails, and runs its one step at position 0.
    """

    def __init__(self, state: RopeState, model: torch.nn.Module, batch: InputBatch) -> None:
        self.__dict__ = vars(state)  # The tables are large, so they are taken over.
        self._requests, self._errors = batch.states, batch.errors
        tables = (each for each in model.modules() if isinstance(each, MRotaryEmbedding))
        self._limit = min((len(each.cos_sin_cache) for each in tables), default=2**31 - 1)

    def init_prefill_positions(
        self,
        req_index: int,
        model: SupportsMRoPE,
        tokens: list[int],
        mm_features: list[MultiModalFeatureSpec],
    ) -> None:
        try:
            positions, delta = model.get_mrope_input_positions(tokens, mm_features)
        except Exception as error:
            logger.exception("The positions of a request's media cannot be worked out")
            self._refuse(req_index, f"The model cannot place this request's media: {error}")
        else:
            self.update_prefill_positions(req_index, positions, delta)

    def update_prefill_positions(self, req_index: int, positions: torch.Tensor, delta: int) -> None:
        longest = min(int(self._requests.max_seq_len[req_index]), self._requests.max_model_len)
        first, last = int(positions.min()), max(int(positions.max()), longest - 1 + int(delta))
        if first < 0 or last >= self._limit:
            self._refuse(
                req_index,
                f"This request needs positions {first} to {last}, but the model has 0 to "
                f"{self._limit - 1}. A video's positions grow with its duration: send a shorter "
                "one, correct its fps, or lower max_tokens.",
            )
        else:
            super().update_prefill_positions(req_index, positions, delta)

    def _refuse(self, req_index: int, message: str) -> None:
        self._errors[self._requests.index_to_req_id[req_index]] = invalid(message)
        zeros = torch.zeros(self.num_dims, self._requests.max_model_len)
        super().update_prefill_positions(req_index, zeros, 0)
