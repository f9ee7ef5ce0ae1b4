"""Attention metadata from vLLM's builders, for those who cannot use the static form."""

from vllm.v1.core.sched.output import SchedulerOutput

from cpu_backend.plugin.runner.attn_metadata import AttentionLayout
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph


class BuiltMetadata(Feature):
    """A builder may rearrange the batch, and a KV connector expects tensors of the batch's size."""

    def __init__(self, graph: ModelGraph, layout: AttentionLayout) -> None:
        self._graph, self._layout = graph, layout
        if backend := layout.rearranging_backend():
            graph.obstacle = f"{backend} prepares each batch in Python"

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        self._graph.attn_metadata = self._layout.build_metadata(batch)
