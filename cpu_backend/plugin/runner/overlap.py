"""--enable-dbo: a step in two halves, each computing while the other's collective is in flight."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger

from cpu_backend import replay
from cpu_backend.errors import Refusal
from cpu_backend.plugin.ranks import relay
from cpu_backend.plugin.runner.recording import record_step
from cpu_backend.plugin.runner.static import Inputs, StaticStep

logger = init_logger(f"vllm.{__name__}")

Scope = Callable[[], AbstractContextManager[None]]


class Overlap:
    """Steps run inside `divided_cores()`."""

    def __init__(self, runner: Any, replays: bool, divided_cores: Scope) -> None:
        parallel = runner.parallel_config
        self._thresholds = parallel.dbo_decode_token_threshold, parallel.dbo_prefill_token_threshold
        self._whole, self._divided_cores = Inputs.of(runner), divided_cores
        self._halves = [self._whole.copy(), self._whole.copy()]
        try:
            self._steps: list[Callable[[int], torch.Tensor]] = [
                StaticStep(runner, half) for half in self._halves
            ]
        except replay.Unrecordable as reason:
            raise Refusal(
                f"A step cannot be split, because {reason}. Remove --enable-dbo."
            ) from None
        if replays:
            with relay.using():
                most = max(-(-runner.max_num_tokens // 2), replay.MIN_TOKENS)
                first = record_step(self._steps[0], most)
            pairs = zip(*(half.tensors().values() for half in self._halves), strict=True)
            self._steps = [first, first.rebound(pairs)]
        self._relay = relay.Relay()
        self.steps_split = 0
        logger.info("Steps of %d decoding or %d other tokens run in two halves", *self._thresholds)

    def splits(self, tokens: int, rows: int) -> bool:
        """Each half reads all the weights again, so a small batch would only lose."""
        return tokens >= max(self._thresholds[tokens > rows], 2)

    @torch.inference_mode()
    def __call__(self, tokens: int, rows: int) -> torch.Tensor:
        """The hidden states of the runner's batch."""
        parts = range(tokens // 2), range(tokens // 2, tokens)
        for half, part in zip(self._halves, parts, strict=True):
            half.take(self._whole, rows, part)
        steps = [partial(step, len(part)) for step, part in zip(self._steps, parts, strict=True)]
        self.steps_split += 1
        with self._divided_cores():
            return torch.cat(self._relay.interleave(steps))

    def close(self) -> None:
        self._relay.close()
