"""Models such as Whisper, whose decoder reads an encoder's output through cross-attention."""

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import SchedulerOutput

from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
from cpu_backend.plugin.runner.attn_metadata import AttentionLayout
from cpu_backend.plugin.runner.buffers import flat_view
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.features.media import try_encoder, update_encoder_cache
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph


class EncoderDecoder(Feature):
    def __init__(self, graph: ModelGraph, layout: AttentionLayout) -> None:
        self._graph, self._layout, self._state = graph, layout, layout.model_state
        graph.inputs["encoder_outputs"] = lambda _: []
        shared = graph.attn_metadata[layout.cross_attention_layers()[0]]
        self._encoder_seq_lens = flat_view(shared.seq_lens)

    def warm_up(self) -> None:
        try_encoder(self._state)

    def update_states(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        update_encoder_cache(self._state, scheduled)

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        for row, req_id in enumerate(batch.req_ids):
            items = self._state.encoder_cache.mm_features.get(req_id, ())
            self._encoder_seq_lens[row] = sum(item.mm_position.get_num_embeds() for item in items)
        if scheduled.scheduled_encoder_inputs:
            self._write_cross_kv(batch, scheduled.scheduled_encoder_inputs)

    @torch.inference_mode()
    @cuda_stubs()
    def _write_cross_kv(self, batch: InputBatch, to_encode: dict[str, list[int]]) -> None:
        """Only the model's Python can write the encoder's keys and values to the cache.

        The rest of this pass is thrown away. The backbone then runs as in any step, so a request's
        result does not depend on whether another has just arrived.
        """
        graph, vllm_batch = self._graph, batch.to_vllm()
        self._state.prepare_inputs_embeds(to_encode, vllm_batch, batch.states)
        arguments = graph.arguments(batch.num_tokens)
        arguments |= self._state.prepare_inputs(vllm_batch, batch.states)
        metadata = self._layout.build_metadata(batch)
        with set_forward_context(metadata, graph.config, num_tokens=batch.num_tokens):
            graph.model(**arguments)
