"""Prompts that are given as embeddings, in whole or in part."""

from typing import NamedTuple, cast

import torch
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.core.sched.output import SchedulerOutput

from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph, Stage


class _Prompt(NamedTuple):
    positions: range
    """The scheduler leaves out those that are in the prefix cache."""
    embeddings: torch.Tensor
    is_token: torch.Tensor
    """[positions, 1]. Where it is set, the token's own embedding stays."""


class PromptEmbeds(Feature):
    """Tokens are embedded as usual, by this feature or by Media, and then overwritten."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self._prompts: dict[str, _Prompt] = {}
        self._embed_text: Stage | None = None
        if graph.inputs["inputs_embeds"](1) is None:
            model = graph.config.model_config
            shape = (graph.max_tokens, model.get_inputs_embeds_size())
            buffer = torch.zeros(shape, dtype=model.dtype)
            graph.inputs["inputs_embeds"] = lambda num_tokens: buffer[:num_tokens]
            if not requires_raw_input_tokens(graph.model):
                graph.inputs["input_ids"] = lambda _: None
            self._embed_text = graph.add_stage("embedding", self._embed_ids)

    def update_states(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        for req_id in self._prompts.keys() - batch.states.req_id_to_index.keys():
            del self._prompts[req_id]
        for request in scheduled.scheduled_new_reqs:
            self._prompts.pop(request.req_id, None)
            if (embeddings := request.prompt_embeds) is not None:
                first = request.prompt_embeds_offset
                is_token = torch.tensor(request.prompt_is_token_ids or [False] * len(embeddings))
                positions = range(first, first + len(embeddings))
                self._prompts[request.req_id] = _Prompt(positions, embeddings, is_token[:, None])

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        if self._embed_text is not None:
            self._embed_text(batch.num_tokens)
        for row, req_id in enumerate(batch.req_ids):
            if (prompt := self._prompts.get(req_id)) is not None:
                self._overwrite(prompt, *batch.span(row))

    @torch.inference_mode()
    def _overwrite(self, prompt: _Prompt, start: int, positions: range) -> None:
        count = min(positions.stop, prompt.positions.stop) - positions.start
        if count > 0:
            target = self._rows(start + count)[start:]
            own = slice(first := positions.start - prompt.positions.start, first + count)
            target.copy_(torch.where(prompt.is_token[own], target, prompt.embeddings[own]))

    def _embed_ids(self, num_tokens: int) -> None:
        graph = self._graph
        self._rows(num_tokens).copy_(
            graph.model.embed_input_ids(graph.buffers.input_ids[:num_tokens])
        )

    def _rows(self, count: int) -> torch.Tensor:
        return cast(torch.Tensor, self._graph.inputs["inputs_embeds"](count))
