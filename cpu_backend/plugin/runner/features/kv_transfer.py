"""--kv-transfer-config: lets a KV connector load blocks before the step and save them after it."""

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.kv_connector import KVConnector

from cpu_backend.plugin.prefix_cache.file_connector import ExampleConnector
from cpu_backend.plugin.runner.failures import StepOutput
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph


class KVTransfer(Feature):
    """A connector expects a call before and after each layer.

    In eager mode the layers make those calls. Around a replay, it gets them all at once.
    """

    def __init__(self, graph: ModelGraph, driver: KVConnector) -> None:
        self._graph, self._driver, self._connector = graph, driver, get_kv_transfer_group()
        self._layers = graph.config.compilation_config.static_forward_context
        if isinstance(self._connector, ExampleConnector):
            self._connector.identify(graph.model)

    def update_states(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        """The scheduler drops a token that was drawn from blocks which failed to load."""
        cached, states = scheduled.scheduled_cached_reqs, batch.states
        for req_id, num_outputs in zip(cached.req_ids, cached.num_output_tokens, strict=True):
            req_index = states.req_id_to_index[req_id]
            batch.truncate(req_index, int(states.prompt_len_np[req_index]) + num_outputs)

    @torch.inference_mode()
    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        with self._graph.forward_context(batch.num_tokens):
            self._driver.pre_forward(scheduled, batch.to_vllm())
            for name in self._replayed_layers(batch):
                self._connector.wait_for_layer_load(name)

    @torch.inference_mode()
    def after_forward(self, batch: InputBatch) -> None:
        with self._graph.forward_context(batch.num_tokens):
            for name in self._replayed_layers(batch):
                metadata = self._graph.attn_metadata[name]
                self._connector.save_kv_layer(name, self._layers[name].kv_cache, metadata)
        self._driver.finish_forward()

    @torch.inference_mode()
    def after_sample(
        self, batch: InputBatch, scheduled: SchedulerOutput, output: StepOutput
    ) -> None:
        output.kv_connector_output = self._driver.post_forward(scheduled.finished_req_ids)

    def _replayed_layers(self, batch: InputBatch) -> list[str]:
        replays = self._graph.replays_backbone() and not batch.needs_python
        return list(self._graph.attn_metadata) if replays else []
