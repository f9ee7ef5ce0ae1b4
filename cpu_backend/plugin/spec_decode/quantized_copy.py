"""Drafts by a 4-bit copy of the model's own weights.

It is a second recording of the same model. So it reads the target's KV cache and never has to
catch up, and LoRA and media apply as they do to the target. The keys and values that it writes lie
past the request's end, where the next step overwrites them.
"""

import torch

from cpu_backend.plugin.artifacts.graphs import GraphArtifacts
from cpu_backend.plugin.config.draft import COPY_BITS
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.plugin.spec_decode.drafter import Drafter, Lengths, Target


class QuantizedCopy(Drafter):
    def __init__(self, target: Target) -> None:
        self._target, self.max_length = target, target.batch.states.max_model_len
        graph = target.graph
        distinct = {id(each): each for each in graph.model.parameters()}
        streamed = [each for each in distinct.values() if getattr(each, "is_copied", False)]
        self.weights = target.weights.quantized_copy([w.packed for w in streamed], COPY_BITS)
        self._graph = ModelGraph(
            graph.model, graph.config, graph.buffers, graph.attn_metadata, True, graph.max_logits
        )
        self._graph.inputs = graph.inputs
        for weight, copy in zip(streamed, self.weights.matrices.weights.values(), strict=True):
            weight.original, weight.packed = weight.packed, copy.packed
        try:
            self._graph.warm_up()
            self._graph.record(GraphArtifacts.beside(self.weights), "Draft step")
        finally:
            for weight in streamed:
                weight.packed = vars(weight).pop("original")

    def logits(self, lengths: Lengths) -> torch.Tensor:
        self._target.batch.fill_for_drafter(lengths)
        return self._target.run_batch(self._graph)
