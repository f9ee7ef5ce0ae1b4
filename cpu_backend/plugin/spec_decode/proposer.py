"""Proposes drafts for the next step, from the outcome of the last."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import torch
from vllm.distributed import get_tp_group
from vllm.v1.outputs import DraftTokenIds

from cpu_backend.plugin.config import draft
from cpu_backend.plugin.config.memory_plan import MemoryPlan
from cpu_backend.plugin.sample.sampler import Sampler
from cpu_backend.plugin.spec_decode import policy
from cpu_backend.plugin.spec_decode.costs import MOST_DRAFTS, Costs, CostTable
from cpu_backend.plugin.spec_decode.drafter import Drafter, Target
from cpu_backend.plugin.spec_decode.ngram import Text
from cpu_backend.plugin.spec_decode.policy import AcceptanceStats, Drafts

# A request may stop long before its limit, so catching up must pay within this many tokens.
_HORIZON = 128
# Searching the text in vain may take this share of the time. Where steps are very short, the search
# therefore rests for some of them.
_SEARCH_SHARE, _LONGEST_REST = 0.005, 7


@dataclass(slots=True)
class _Request:
    req_id: str
    limit: int
    """Its most tokens, or 0 if it takes no drafts."""
    text: Text
    of_text: AcceptanceStats = field(default_factory=AcceptanceStats)
    of_drafter: AcceptanceStats = field(default_factory=AcceptanceStats)


class Proposer:
    """Looks in each request's own text first, which is free, and runs the drafter for the rest."""

    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        drafter: Drafter | None,
        state_room: Callable[[int], int] | None,
    ) -> None:
        """With recurrent layers, `state_room` limits the drafts after so many tokens."""
        config = target.graph.config
        self._batch, self._sampler, self._drafter = target.batch, sampler, drafter
        self._state_room, self._match_lengths = state_room, draft.match_lengths(config)
        self._most: int = config.num_speculative_tokens
        self._budget = min(MOST_DRAFTS, self._most) if state_room else MOST_DRAFTS
        self._costs = CostTable(MemoryPlan.read(config).drafter_share)
        self._requests: dict[int, _Request] = {}
        """By req_index, which a later request may take over."""
        self._last_drafter_step: tuple[Costs, int, float] | None = None
        self._rest = 0

    def propose(self, sampled: list[list[int]], seconds: float) -> DraftTokenIds | None:
        """`sampled` has the new tokens of each row of the batch, whose step took `seconds`."""
        if self._rest:
            self._rest -= 1
            return None
        batch, started = self._batch, perf_counter()
        req_ids, req_indices = batch.req_ids, batch.req_indices
        if self._drafter is not None:
            self._drafter.follow(sampled)
        room, requests, context = {}, 0, 0
        for req_id, req_index, tokens in zip(req_ids, req_indices, sampled, strict=True):
            if tokens:
                length = batch.num_known(req_index)
                requests, context = requests + 1, context + length
                if (own := self._learn(req_id, req_index, tokens, length)) > 0:
                    room[req_index] = own
        drafts: Drafts = {}
        if requests:
            costs = self._costs.of(requests, context)
            self._learn_costs(costs, requests, seconds)
            if not costs.needs_plain_step and costs.margin(0) * requests < policy.HIGHEST_CHANCE:
                drafts = self._draft(room, costs, requests)
                if not drafts and self._drafter is None:
                    self._begin_rest((perf_counter() - started) / seconds)
        return DraftTokenIds(req_ids, [drafts.get(each, []) for each in req_indices])

    def _begin_rest(self, share: float) -> None:
        self._rest = min(int(share / _SEARCH_SHARE), _LONGEST_REST)
        for request in self._requests.values() if self._rest else ():
            request.of_text.guess = policy.Guess()

    def _learn(self, req_id: str, req_index: int, tokens: list[int], length: int) -> int:
        """Returns how many drafts the request has room for."""
        request, states = self._requests.get(req_index), self._batch.states
        if request is None or request.req_id != req_id or len(request.text) > length:
            limit = min(int(states.max_seq_len[req_index]), states.max_model_len)
            limit *= self._sampler.takes_drafts(req_index)
            request = self._requests[req_index] = _Request(req_id, limit, Text(states.vocab_size))
        request.of_text.learn(tokens)
        request.of_drafter.learn(tokens)
        room = min(request.limit - length - 1, self._most)
        return min(room, self._state_room(length)) if self._state_room else room

    def _learn_costs(self, costs: Costs, requests: int, seconds: float) -> None:
        batch, (last, self._last_drafter_step) = self._batch, (self._last_drafter_step, None)
        drafter_seconds = last[2] if last else 0.0
        if self._drafter is not None and (ranks := get_tp_group()).world_size > 1:
            # The ranks run the drafter together, so they must all decide alike.
            total = ranks.all_reduce(torch.tensor([[seconds, drafter_seconds]]))
            seconds, drafter_seconds = (total[0] / ranks.world_size).tolist()
        if last:
            last[0].learn_drafter_step(last[1], drafter_seconds)
        if len(batch.logits_indices) == batch.num_tokens and requests == len(batch.req_ids):
            costs.learn_step(requests, batch.num_tokens - requests, seconds)

    def _draft(self, room: dict[int, int], costs: Costs, requests: int) -> Drafts:
        best = {}
        if self._match_lengths:
            for req_index, count in room.items():
                request = self._requests[req_index]
                request.text.extend(self._batch.known_from(req_index, len(request.text)))
                request.of_text.guess = request.text.guess(*self._match_lengths, count)
                if request.of_text.guess.tokens:
                    best[req_index] = request.of_text
        steps = 0
        if self._drafter is not None:
            wanted = self._room_for_drafter(self._drafter, room, costs, requests)
            stats = {req_index: self._requests[req_index].of_drafter for req_index in wanted}
            self._seconds = 0.0
            steps = policy.run_drafter(self._extend, costs, stats, wanted, requests, self._budget)
            self._last_drafter_step = costs, requests, self._seconds
            best |= {req_index: each for req_index, each in stats.items() if each.guess.tokens}
        return policy.choose(best, costs, requests, steps * costs.drafter_step, self._budget)

    def _room_for_drafter(
        self, drafter: Drafter, room: dict[int, int], costs: Costs, requests: int
    ) -> dict[int, int]:
        """Of the requests for which it promises more than their own text does."""
        wanted = {}
        for req_index, count in room.items():
            request, length = self._requests[req_index], self._batch.num_known(req_index)
            count = min(count, drafter.max_length - length)
            speed_up = policy.best_speed_up(request.of_drafter.usual_chance, costs, requests, count)
            likely = [chance for chance in request.of_text.chances() if chance > 0.5]
            if speed_up <= max((1 + sum(likely)) / costs.of(len(likely)), 1):
                continue
            saving = (1 - 1 / speed_up) * min(request.limit - length, _HORIZON) / requests
            if (drafter.tokens_behind(req_index) - 1) * costs.drafter_step * costs.margin(
                0
            ) < saving:
                wanted[req_index] = count
        return wanted

    def _extend(self, drafts: Drafts) -> dict[int, tuple[int, float]]:
        assert self._drafter is not None
        started, batch = perf_counter(), self._batch
        lengths = {each: batch.num_known(each) + len(tokens) for each, tokens in drafts.items()}
        drawn = self._sampler.draw_drafts(self._drafter.logits(lengths), lengths)
        for req_index, (token, _) in drawn.items():
            batch.put_draft(req_index, lengths[req_index], token)
        # The last step of a round counts, since the first may have had to catch up.
        self._seconds = perf_counter() - started
        return drawn
