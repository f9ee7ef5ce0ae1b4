"""Fair steps on vLLM's scheduler.

vLLM serves the running requests in order and then the waiting ones, until a step is full. We sort
both, lower the step's size, and limit each prompt that is under way to its share.
"""

import heapq
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from vllm.config import VllmConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from cpu_backend.host.cost_model import STEP_SECONDS
from cpu_backend.plugin.config import plugin_config
from cpu_backend.plugin.fairness import policy
from cpu_backend.plugin.fairness.policy import Prompt
from cpu_backend.plugin.runner import inductor
from cpu_backend.plugin.scheduler import CPUScheduler


class FairScheduler(CPUScheduler):
    max_num_scheduled_tokens: int
    need_mamba_block_aligned_split: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Under this policy, vLLM keeps the order that it is given, and preempts the last request.
        self.policy = SchedulingPolicy.FCFS
        self.waiting = create_request_queue(self.policy, self.queued_workload_tally)
        # vLLM's one hook for the length of a chunk is that for recurrent layers.
        self._aligns_states = self.need_mamba_block_aligned_split
        self.need_mamba_block_aligned_split = True
        self._most_tokens = self.max_num_scheduled_tokens
        self._size = int(self._most_tokens * policy.GAP_SECONDS / STEP_SECONDS)
        self._measures = _may_follow_the_clock(self.vllm_config)
        self._began: dict[int, float] = {}
        """By the id() of each step with prompt tokens that has not ended."""
        self._shares: dict[str, int] = {}
        self._queued_tokens: dict[Request, int] = {}
        """What each waiting request had left to compute, when that was last known."""
        self._pending_blocks: dict[tuple[int, bytes], Request] = {}
        """By its number and hash, the next block of each prompt that is under way."""
        self._is_sorted = True
        self._was_refused = False
        """Whether the last step kept tokens for waiting requests, and could admit none."""
        self._oldest: Request | None = None
        self._oldest_wait = 0.0
        self._overdue: Request | None = None
        self._next_adapter: Request | None = None
        """The first waiting request, if all adapter slots are taken by others."""

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        has_prompts = self.waiting or self.kv_holding_waiting
        if not has_prompts and not any(request.is_prefill_chunk for request in self.running):
            self._shares = {}
            return super().schedule(*args, **kwargs)
        self._most_tokens = self.max_num_scheduled_tokens
        decodes = self._plan()
        try:
            step = super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens = self._most_tokens
        self._review(step, decodes)
        return step

    def update_from_output(
        self, step: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if began := self._began.pop(id(step), None):
            seconds = time.perf_counter() - began
            self._size = policy.resized(self._size, step.total_num_scheduled_tokens, seconds)
        return super().update_from_output(step, output)

    def _plan(self) -> set[str]:
        """Sets the order, the shares and the step's size. Returns the requests that decode."""
        self._sort_waiting()
        has_made_room = self._preempt_for_urgent()
        decodes = [request for request in self.running if not request.is_prefill_chunk]
        under_way = sorted((r for r in self.running if r.is_prefill_chunk), key=self._rank)
        self._pending_blocks = {
            (number, request.block_hashes[number]): request
            for request in reversed(under_way)
            if (number := request.num_computed_tokens // self.hash_block_size)
            < len(request.block_hashes)
        }
        self._overdue = self._find_overdue()
        is_overdue_waiting = self._overdue and self._overdue.status != RequestStatus.RUNNING
        if is_overdue_waiting and not has_made_room:
            self._advance(self._overdue)
        head = self.waiting.peek_request() if self.waiting else None
        self._next_adapter = head if head and self.lacks_adapter_slot(head) else None

        slots = self.max_num_active_reqs - len(self.running) - self.num_waiting_for_streaming_input
        queued = chain(self.kv_holding_waiting, self.waiting)
        waiting = islice(filter(self._is_ready, queued), max(slots, 0))
        in_order: Iterator[Request] = heapq.merge(under_way, waiting, key=self._rank)
        if self._was_refused:  # Those under way may hold the very blocks that are wanted.
            in_order = chain(under_way, waiting)
        if is_overdue_waiting and (self._was_refused or has_made_room or slots <= 0):
            self._overdue = None
        self._shares = dict.fromkeys((request.request_id for request in under_way), 0)
        if first := next(in_order, None):
            self._share_out(first, in_order, decodes)
        return {request.request_id for request in decodes}

    def _advance(self, overdue: Request) -> None:
        """To the head of the queue. If it finds no room there, more urgent ones may still pass."""
        yields = self._was_refused and self._oldest_wait < policy.WAIT_TO_BLOCK_URGENT

        def place(request: Request) -> int:
            is_ahead = yields and request.priority < overdue.priority
            return 0 if is_ahead else 1 if request is overdue else 2

        self._reorder(place)
        self._is_sorted = False

    def _share_out(self, first: Request, others: Iterator[Request], decodes: list[Request]) -> None:
        needs = {r.request_id: r.num_tokens_with_spec - r.num_computed_tokens for r in decodes}
        decode_tokens = sum(needs.values())
        room = max(self._most_tokens - decode_tokens, 0)
        if decodes and first.priority < decodes[-1].priority:
            room = max(room, self._most_tokens // 2)
        answering = list(decodes)
        if self._tokens_left(first) <= max(self._size, policy.SHORT_PROMPT_TOKENS):
            answering.append(first)
        budget = room
        if answering:
            timed = policy.prompt_budget(self._size, decode_tokens, any(map(_streams, answering)))
            budget = min(max(timed, 4 * self.prefill_chunk_alignment), room)
        prompts = map(self._prompt, chain([first], others))
        shares = policy.divide(prompts, budget, room, self._overdue and self._prompt(self._overdue))
        prompt_tokens = sum(shares.values())
        self._shares.update(shares)
        left = self._most_tokens - prompt_tokens
        for request_id, need in needs.items() if decode_tokens > left else ():
            self._shares[request_id] = min(need, left)
            left -= self._shares[request_id]
        total = decode_tokens + max(prompt_tokens, budget)
        self.max_num_scheduled_tokens = min(total, self._most_tokens)

    def _review(self, step: SchedulerOutput, decodes: set[str]) -> None:
        read = [self.requests[each] for each in step.num_scheduled_tokens if each not in decodes]
        if read and self._measures:
            self._began[id(step)] = time.perf_counter()
        for request in read:
            self._queued_tokens.pop(request, None)
        if step.scheduled_new_reqs:
            self.running.sort(key=lambda request: (request.priority, request.arrival_time))
        was_offered = any(self.requests[r].status != RequestStatus.RUNNING for r in self._shares)
        self._was_refused = was_offered and not step.scheduled_new_reqs and not self._was_refused
        if self._oldest in read:
            self._oldest_wait = 0
        elif self._oldest and read:
            is_for_urgent = all(request.priority < self._oldest.priority for request in read)
            self._oldest_wait = policy.wait_after(self._oldest_wait, is_for_urgent)

    def _rank(self, request: Request) -> tuple[int, int, float]:
        """An answer that was preempted goes on before any other of its priority begins."""
        size = -1 if request.num_output_tokens else policy.size_class(self._tokens_left(request))
        return request.priority, size, request.arrival_time

    def _tokens_left(self, request: Request) -> int:
        if request.num_computed_tokens:
            return int(request.num_tokens - request.num_computed_tokens)
        return self._queued_tokens.get(request) or int(request.num_tokens)

    def _prompt(self, request: Request) -> Prompt:
        config, computed = self.scheduler_config, request.num_computed_tokens
        ends = (item.mm_position.offset + item.mm_position.length for item in request.mm_features)
        has_whole_items = config.disable_chunked_mm_input and max(ends, default=0) > computed
        if has_whole_items or not config.enable_chunked_prefill:
            # With less than it needs it would get nothing, so an old estimate will not do.
            cached = computed or self.kv_cache_manager.get_num_cached_tokens(request)
            tokens = request.num_tokens - cached
            return Prompt(request.request_id, tokens, is_whole=True)
        return Prompt(request.request_id, self._tokens_left(request))

    def _sort_waiting(self) -> None:
        if not self._is_sorted:
            self._reorder(self._rank)
            self._is_sorted = True

    def _reorder(self, key: Callable[[Request], Any]) -> None:
        in_order = sorted(self.waiting, key=key)
        self.waiting.remove_requests(in_order)
        self.waiting.prepend_requests(reversed(in_order))

    def _find_overdue(self) -> Request | None:
        def has_prompt_to_read(request: Request) -> bool:
            if request.status == RequestStatus.RUNNING:
                return bool(request.is_prefill_chunk)
            return not self._is_blocked(request) and not self._follows_another(request)

        oldest = next(filter(has_prompt_to_read, self.requests.values()), None)
        if oldest is not self._oldest:
            self._oldest, self._oldest_wait = oldest, 0
        return oldest if self._oldest_wait >= 1 else None

    def _is_blocked(self, request: Request) -> bool:
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            return request.structured_output_request.grammar is None
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return request.request_id not in self.finished_recving_kv_req_ids
        return bool(request.status == RequestStatus.WAITING_FOR_STREAMING_REQ)

    def _is_ready(self, request: Request) -> bool:
        obstacles = (self._is_blocked, self._is_held_back, self.lacks_adapter_slot)
        return not any(applies(request) for applies in obstacles)

    def _is_held_back(self, request: Request) -> bool:
        """An adapter's slot becomes free only if no more of its requests are admitted."""
        if (first := self._next_adapter) and request.lora_request and request is not first:
            is_overdue = first is self._oldest and self._oldest_wait >= 1
            if is_overdue or first.priority < request.priority:
                return True
        return self._follows_another(request)

    def _follows_another(self, request: Request) -> bool:
        """Two prompts that start alike would both compute that start, if they ran side by side."""
        for (number, block_hash), leader in self._pending_blocks.items():
            is_alike = request.block_hashes[number : number + 1] == [block_hash]
            if is_alike and leader.priority <= request.priority and not request.num_computed_tokens:
                shared = _shared_blocks(request, leader) * self.hash_block_size
                self._note_queued(request, request.num_tokens - shared)
                return bool(self.kv_cache_manager.prefix_cache_lookup_enabled(request))
        return False

    def _preempt_for_urgent(self) -> bool:
        """Frees a slot or KV blocks for the first waiting request. Each yields only once."""
        if not self.waiting or not self.running or self.pause_state != PauseState.UNPAUSED:
            return False
        urgent = self.waiting.peek_request()
        if urgent.priority >= self.running[-1].priority or not self._is_ready(urgent):
            return False
        manager, victims = self.kv_cache_manager, []
        hit = manager.coordinator.find_longest_cache_hit(urgent.block_hashes, urgent.num_tokens - 1)
        shared = {block.block_id for group in hit[0] for block in group if block.ref_cnt}
        blocks = self._request_remaining_blocks(urgent) - len(shared)
        blocks -= manager.block_pool.get_num_free_blocks()
        taken = len(self.running) + self.num_waiting_for_streaming_input
        slots = taken + 1 - self.max_num_active_reqs
        for request in reversed(self.running):
            if request.priority <= urgent.priority or (slots <= 0 and blocks <= 0):
                break
            if not request.num_preemptions and not request.num_in_flight_tokens:
                held = chain.from_iterable(manager.get_blocks(request.request_id).blocks)
                blocks -= sum(each.ref_cnt == 1 and each.block_id not in shared for each in held)
                slots -= 1
                victims.append(request)
        if slots > 0 or blocks > 0:
            return False
        for request in victims:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic())
        self._sort_waiting()
        return bool(victims)

    def _note_queued(self, request: Request, tokens: int) -> None:
        tokens = max(min(tokens, self._queued_tokens.get(request, tokens)), 1)
        if tokens != self._queued_tokens.get(request):
            self._queued_tokens[request], self._is_sorted = tokens, False

    # vLLM calls the rest.

    def _enqueue_waiting_request(self, request: Request) -> None:
        super()._enqueue_waiting_request(request)
        if not self._holds_kv_blocks(request):
            self._note_queued(request, self.uncached_tokens(request))

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._note_queued(request, self.uncached_tokens(request))

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._queued_tokens.pop(request, None)
        if request is self._oldest:
            self._oldest = None
        return super()._free_request(request, *args, **kwargs)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Whether it may be admitted now."""
        if self._is_held_back(request):
            return False
        return bool(super()._handle_blocked_waiting_request(request))

    def _mamba_block_aligned_split(self, request: Request, tokens: int, *cached: int) -> int:
        """How many of these tokens the request gets."""
        # What the cache holds may have changed, so a waiting request's share is only an estimate.
        is_overdue = request is self._overdue and not self._prompt(request).is_whole
        if request.status == RequestStatus.RUNNING or is_overdue:
            tokens = min(tokens, self._shares.get(request.request_id, tokens))
        if not self._aligns_states or not tokens:
            return tokens
        # vLLM ends a chunk within a block only if no step could hold a whole block.
        most, self.max_num_scheduled_tokens = self.max_num_scheduled_tokens, tokens
        tokens = super()._mamba_block_aligned_split(request, tokens, *cached)
        self.max_num_scheduled_tokens = most
        return tokens


def _may_follow_the_clock(config: VllmConfig) -> bool:
    """Not if the bits can depend on the chunks, or each rank has a scheduler of its own."""
    model, parallel = config.model_config, config.parallel_config
    has_states = model.is_hybrid or model.is_attention_free
    return not (
        model.enforce_eager
        or inductor.wanted(config)
        or plugin_config.read(config).overlap
        or (has_states and config.cache_config.mamba_ssm_cache_dtype != "float32")
        or parallel.distributed_executor_backend == "external_launcher"
    )


def _shared_blocks(one: Request, other: Request) -> int:
    """A block's hash covers all blocks before it, so a binary search finds where two part."""
    numbers = range(min(len(one.block_hashes), len(other.block_hashes)))
    return bisect_left(numbers, True, key=lambda n: one.block_hashes[n] != other.block_hashes[n])


def _streams(request: Request) -> bool:
    params = request.sampling_params
    return params is not None and params.output_kind != RequestOutputKind.FINAL_ONLY
