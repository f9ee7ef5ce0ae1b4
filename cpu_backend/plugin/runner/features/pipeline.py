"""Pipeline parallelism: activations go to the next rank, and sampled tokens back to all."""

import torch
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.pp_utils import PPHandler

from cpu_backend.plugin.runner.failures import StepOutput
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph


class Pipeline(Feature):
    """`inbox` is the static buffer for what a rank receives. The first rank has none."""

    def __init__(
        self, graph: ModelGraph, handler: PPHandler, inbox: IntermediateTensors | None
    ) -> None:
        self._handler, self._inbox = handler, inbox
        self._generates = graph.config.model_config.runner_type != "pooling"
        if inbox is not None:
            graph.inputs["intermediate_tensors"] = lambda num_tokens: inbox[:num_tokens]
            if not requires_raw_input_tokens(graph.model):
                graph.inputs["input_ids"] = lambda _: None

    def update_states(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        """Take in the tokens that the last rank has sampled. A req_index of -1 has none."""
        if sampled := self._handler.get_prev_sampled_outputs():
            req_indices, tokens = sampled["idx_mapping"], sampled["sampled_tokens"]
            for req_index, (token,) in zip(req_indices.tolist(), tokens.tolist(), strict=True):
                if req_index >= 0:
                    batch.append(req_index, token)

    @torch.inference_mode()
    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        if self._inbox is not None and batch.received is not None:
            for name, buffer in self._inbox.tensors.items():
                buffer[: batch.num_tokens] = batch.received.tensors[name][: batch.num_tokens]

    def after_sample(
        self, batch: InputBatch, scheduled: SchedulerOutput, output: StepOutput
    ) -> None:
        if not self._generates:
            return
        if not self._handler.is_last_rank:
            self._handler.receive(batch.to_vllm())
            return
        sampled = output.sampled_token_ids
        counts = torch.tensor([len(tokens) for tokens in sampled], dtype=torch.int32)
        padded = torch.tensor([tokens or [0] for tokens in sampled], dtype=torch.int64)
        self._handler.broadcast(padded, counts, torch.zeros_like(counts), batch.to_vllm())
