"""Drafts for the next step, from the outcome of the last."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.outputs import DraftTokenIds

from cpu_backend.plugin.runner.static import Inputs
from cpu_backend.plugin.speculation import costs, policy
from cpu_backend.plugin.speculation.draft_model import DraftModel
from cpu_backend.plugin.speculation.lookup import Lookup

logger = init_logger(f"vllm.{__name__}")


class Speculator:
    """`step` runs the target on the runner's buffers, to the logits of every token."""

    @torch.inference_mode()
    def __init__(self, runner: Any, step: Callable[[int], Any], model: DraftModel | None) -> None:
        settings = runner.vllm_config.speculative_config
        self._runner, self._batch = runner, runner.batch
        self._most: int = settings.num_speculative_tokens
        if model is not None:
            model.warm_up(runner)
        self._drafter: policy.Drafter = model or Lookup(
            self._batch, settings.prompt_lookup_min, settings.prompt_lookup_max
        )
        most = min(runner.most_logits, runner.max_model_len)
        self._costs = costs.measure(step, Inputs.of(runner), most)
        timings = zip(self._costs.counts, self._costs.seconds, strict=True)
        logger.info(
            "Drafts are made where they pay, given steps of %s",
            ", ".join(f"{seconds * 1e3:.1f} ms for {count}" for count, seconds in timings),
        )
        self._trusts: dict[int, policy.Trust] = {}
        self._owners: dict[int, str] = {}
        self._readable: dict[int, bool] = {}

    def propose(self, sampled: list[list[int]]) -> DraftTokenIds:
        """`sampled` has the new tokens of each row of the batch."""
        batch, runner = self._batch, self._runner
        room, tokens = {}, 0
        for row, (seat, request) in enumerate(zip(batch.seats, batch.request_ids, strict=True)):
            tokens += 1 if sampled[row] else len(batch.span(row)[1])
            if self._owners.get(seat) != request:
                self._owners[seat], self._trusts[seat] = request, policy.Trust()
                # A media placeholder may have no embedding, so no drafter may read or copy it.
                self._readable[seat] = batch.known(seat).max() < runner.req_states.vocab_size
            if sampled[row] and self._readable[seat] and runner.sampler.takes_drafts(seat):
                self._trusts[seat].learn(len(sampled[row]) - 1)
                limit = min(int(runner.req_states.max_seq_len[seat]), runner.max_model_len)
                room[seat] = limit - len(batch.known(seat)) - 1
        drafts = policy.propose(self._drafter, self._costs, self._trusts, room, tokens, self._most)
        return DraftTokenIds(batch.request_ids, [drafts.get(seat, []) for seat in batch.seats])
