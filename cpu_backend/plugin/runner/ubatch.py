"""--enable-dbo: two micro-batches, each computing while the other's collective is in flight."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces_base import VllmModel

from cpu_backend import replay
from cpu_backend.errors import Refusal
from cpu_backend.plugin.artifacts.graphs import GraphArtifacts
from cpu_backend.plugin.distributed import ubatch
from cpu_backend.plugin.runner.attn_metadata import AttentionLayout
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import CUSTOM_OPS, ModelGraph

logger = init_logger(f"vllm.{__name__}")

Scope = Callable[[], AbstractContextManager[None]]


class UBatchGraph(ModelGraph):
    """Runs the backbone of a large batch in two halves, inside `divided_cores()`."""

    def __init__(
        self, model: VllmModel, layout: AttentionLayout, batch: InputBatch, divided_cores: Scope
    ) -> None:
        config = layout.config
        if backend := layout.rearranging_backend():
            raise Refusal(
                f"A step cannot be split, because {backend} prepares each batch in Python. Remove "
                "--enable-dbo."
            )
        super().__init__(model, config, batch.buffers, layout.static_metadata(batch.buffers), True)
        self._batch, self._divided_cores = batch, divided_cores
        self._halves = [
            ModelGraph(model, config, buffers, layout.static_metadata(buffers), False)
            for buffers in (batch.buffers.another(), batch.buffers.another())
        ]
        self.run_half: list[Callable[[int], object]] = [half.forward for half in self._halves]
        self._scheduler = ubatch.UBatchScheduler()
        self.steps_split = 0
        self._decode_threshold = config.parallel_config.dbo_decode_token_threshold
        self._prefill_threshold = config.parallel_config.dbo_prefill_token_threshold
        logger.info(
            "Steps of %d decoding or %d other tokens run in two halves",
            self._decode_threshold,
            self._prefill_threshold,
        )

    def warm_up(self) -> None:
        super().warm_up()
        for half in self._halves:
            half.buffers.fill_dummy()
            half.hidden_states = torch.empty_like(self.hidden_states)

    def record(self, artifacts: GraphArtifacts | None, title: str = "Decode step") -> None:
        super().record(artifacts, title)
        if self.replays_backbone():
            max_tokens = max(-(-self.max_tokens // 2), replay.MIN_TOKENS)
            with ubatch.using():
                first = replay.record(self._halves[0].forward, max_tokens, CUSTOM_OPS)
            pairs = zip(*(half.named_buffers().values() for half in self._halves), strict=True)
            self.run_half = [first, first.rebound(pairs)]

    def backbone(self, num_tokens: int, needs_python: bool = False) -> None:
        # Each half reads all the weights again, so a small batch would only lose.
        only_decodes = num_tokens == len(self._batch.req_ids)
        threshold = self._decode_threshold if only_decodes else self._prefill_threshold
        if num_tokens < max(threshold, 2):
            super().backbone(num_tokens, needs_python)
        else:
            self._run_in_halves(num_tokens)

    @torch.inference_mode()
    def _run_in_halves(self, num_tokens: int) -> None:
        parts = range(num_tokens // 2), range(num_tokens // 2, num_tokens)
        for half, part in zip(self._halves, parts, strict=True):
            half.buffers.fill_from(self.buffers, len(self._batch.req_ids), part)
        steps = [partial(run, len(part)) for run, part in zip(self.run_half, parts, strict=True)]
        self.steps_split += 1
        with self._divided_cores():
            self._scheduler.interleave(steps)
        for half, part in zip(self._halves, parts, strict=True):
            self.hidden_states[part.start : part.stop] = half.hidden_states[: len(part)]

    def forget_recording(self) -> None:
        super().forget_recording()
        self.run_half = [half.forward for half in self._halves]
