"""Drafts by a head that reads the target's hidden states: multi-token prediction, or EAGLE-3.

At each position, the head takes the target's state and the next token, and predicts the one after
that. For further drafts, its own state stands in for the target's.
"""

from contextlib import suppress
from typing import NoReturn, cast

import numpy as np
import torch

from cpu_backend.plugin.config.draft import draft_config
from cpu_backend.plugin.loader.draft_head import load_head
from cpu_backend.plugin.spec_decode.drafter import Lengths, PrefixState, Target
from cpu_backend.plugin.spec_decode.small_model import Chunk, SmallModel


class _Cached(Exception):
    """The last layer has written its keys and values."""


class Head(SmallModel):
    def __init__(self, target: Target) -> None:
        config = draft_config(target.graph.config)
        model = load_head(config, target.graph.model, target.weights.client)
        super().__init__(target, model, config)
        graph, width = self._graph, config.model_config.get_hidden_size()
        states = self._states = torch.zeros(graph.max_tokens, width)
        self._latest = np.zeros((target.batch.states.max_num_reqs, width), np.float32)
        """By req_index, the state that goes with its last token or draft."""
        self._dtype = dtype = config.model_config.dtype
        graph.inputs = {name: graph.inputs[name] for name in ("input_ids", "positions")}
        graph.inputs["hidden_states"] = lambda num_tokens: states[:num_tokens].to(dtype)
        self._target = target.graph
        self._combine = None
        if hasattr(target.graph, "more_states"):
            self._combined = torch.zeros_like(states)
            self._combine = graph.add_stage("combination", self._combine_layers)
        self._fill_cache = graph.add_stage("cache", self._forward_to_cache)
        graph.warm_up()
        if not config.model_config.enforce_eager:
            graph.record(None, "Draft step")

    def follow(self, sampled: list[list[int]]) -> None:
        """Every token that stands enters the head's cache, since its state is gone after this."""
        batch, chunks = self._batch, []
        indices: list[int] = []
        for row, req_index in enumerate(batch.req_indices):
            start, positions = batch.span(row)
            tokens = batch.known_from(req_index, positions.start + 1)[: len(positions)]
            if tokens and positions.stop <= self.max_length:
                chunks.append(Chunk(req_index, positions.start, tokens))
                indices += range(start, start + len(tokens))
        if not chunks:
            return
        source = self._target.hidden_states
        if self._combine is not None:
            self._combine(batch.num_tokens)
            source = self._combined
        states, end = self._states.numpy(), 0
        states[: len(indices)] = source.numpy()[indices]
        for chunk in chunks:
            end += len(chunk.tokens)
            self._latest[chunk.req_index] = states[end - 1]
        self._fill_cache(len(self._lay_out(chunks)))

    def logits(self, lengths: Lengths) -> torch.Tensor:
        graph, req_indices, count = self._graph, list(lengths), len(lengths)
        self._lay_out(
            [
                Chunk(req_index, length - 2, [self._batch.token_at(req_index, length - 1)])
                for req_index, length in lengths.items()
            ]
        )
        self._states.numpy()[:count] = self._latest[req_indices]
        graph.backbone(count)
        own_states = getattr(graph, "more_states", graph.hidden_states)
        self._latest[req_indices] = own_states.numpy()[:count]
        return graph.head(range(count))

    def prefix_state(self) -> PrefixState:
        caches = [cast(torch.Tensor, layer.kv_cache) for layer in self._layers.values()]
        return PrefixState(self._graph.model, self._group, caches)

    def _combine_layers(self, num_tokens: int) -> None:
        layers = self._target.more_states[:num_tokens].to(self._dtype)
        self._combined[:num_tokens].copy_(self._graph.model.combine_hidden_states(layers))

    def _forward_to_cache(self, num_tokens: int) -> None:
        """Leaves out the last MLP, which is most of a head's work."""

        def stop(*_: object) -> NoReturn:
            raise _Cached

        *_, last = self._layers.values()
        with last.register_forward_hook(stop), suppress(_Cached):
            self._graph.forward(num_tokens)
