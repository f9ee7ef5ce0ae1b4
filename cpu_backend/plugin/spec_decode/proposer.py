"""Proposes drafts for the next step, from the outcome of the last."""

from vllm.logger import init_logger
from vllm.v1.outputs import DraftTokenIds

from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.plugin.sample.sampler import Sampler
from cpu_backend.plugin.spec_decode import costs, policy
from cpu_backend.plugin.spec_decode.draft_model import DraftModel
from cpu_backend.plugin.spec_decode.ngram import NgramDrafter

logger = init_logger(f"vllm.{__name__}")


class Proposer:
    def __init__(
        self, target: ModelGraph, batch: InputBatch, sampler: Sampler, model: DraftModel | None
    ) -> None:
        settings = target.config.speculative_config
        self._batch, self._sampler = batch, sampler
        self._max_drafts: int = settings.num_speculative_tokens
        self._drafter: policy.Drafter = model or NgramDrafter(
            batch, settings.prompt_lookup_min, settings.prompt_lookup_max
        )
        self._costs = costs.measure(target, batch.states.max_model_len)
        timings = zip(self._costs.counts, self._costs.seconds, strict=True)
        logger.info(
            "Drafts are made where they pay, given steps of %s",
            ", ".join(f"{seconds * 1e3:.1f} ms for {count}" for count, seconds in timings),
        )
        # All three are by req_index, which a later request may take over.
        self._req_ids: dict[int, str] = {}
        self._stats: dict[int, policy.AcceptanceStats] = {}
        self._can_draft: dict[int, bool] = {}

    def propose(self, sampled: list[list[int]]) -> DraftTokenIds:
        """`sampled` has the new tokens of each row of the batch."""
        batch, states = self._batch, self._batch.states
        room, tokens = {}, 0
        for row, (req_index, req_id) in enumerate(
            zip(batch.req_indices, batch.req_ids, strict=True)
        ):
            tokens += 1 if sampled[row] else len(batch.span(row)[1])
            if self._req_ids.get(req_index) != req_id:
                self._req_ids[req_index], self._stats[req_index] = req_id, policy.AcceptanceStats()
                # A media placeholder may have no embedding, so no drafter may read or copy it.
                self._can_draft[req_index] = batch.known_tokens(req_index).max() < states.vocab_size
            if (
                sampled[row]
                and self._can_draft[req_index]
                and self._sampler.takes_drafts(req_index)
            ):
                self._stats[req_index].learn(len(sampled[row]) - 1)
                limit = min(int(states.max_seq_len[req_index]), states.max_model_len)
                room[req_index] = limit - len(batch.known_tokens(req_index)) - 1
        drafts = policy.propose(
            self._drafter, self._costs, self._stats, room, tokens, self._max_drafts
        )
        return DraftTokenIds(batch.req_ids, [drafts.get(each, []) for each in batch.req_indices])
