"""The scheduler's side of the prefix cache on disk, which is a second tier beneath vLLM's own.

Just before a request is admitted, its blocks are read back into vLLM's pool under their hashes. All
else is an ordinary hit, so windows, recurrent states and drafts need nothing of their own.
"""

import math
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher
from vllm.v1.core.block_pool import BlockHashToBlockMap
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from cpu_backend.plugin.fairness.policy import GAP_SECONDS
from cpu_backend.plugin.prefix_cache.orders import Block, Orders
from cpu_backend.plugin.runner.failures import Errors
from cpu_backend.plugin.scheduler import CPUScheduler

_ON_DISK = -1


class _WatchedBlocks(BlockHashToBlockMap):
    """The pool's table from keys to blocks."""

    def __init__(self, blocks: list[KVCacheBlock]) -> None:
        super().__init__(blocks)
        self.on_disk: Collection[bytes] = ()
        """A look-up finds these keys too, and gets a block that stands in."""
        self.being_saved: set[int] = set()
        self.reused: list[int] = []

    def in_memory(self, key: bytes) -> KVCacheBlock | None:
        return super().get_one_block(key)

    def get_one_block(self, key: bytes) -> KVCacheBlock | None:
        block = self.in_memory(key)
        if block is None and key in self.on_disk:
            return KVCacheBlock(_ON_DISK, block_hash=key)
        return block

    def pop(self, key: bytes, block_id: int) -> KVCacheBlock | None:
        if block_id in self.being_saved:
            self.being_saved.remove(block_id)
            self.reused.append(block_id)
        return super().pop(key, block_id)

    def clear(self) -> None:
        self.reused += self.being_saved
        self.being_saved.clear()
        super().clear()

    def take_reused(self) -> list[int]:
        reused, self.reused = self.reused, []
        return reused


class DiskCacheScheduler(CPUScheduler):
    call_ranks: Callable[..., list[Any]]
    """The engine's `collective_rpc`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pool = self.kv_cache_manager.block_pool
        self._table = self._pool.cached_block_hash_to_block = _WatchedBlocks(self._pool.blocks)
        self._spoiled: list[bytes] = []
        self._to_save: list[Request] = []
        self._unsaved: set[Request] = set()
        """Requests whose prompts have not been computed to the end."""
        self._deadline = math.inf
        """For reading back, in the step that is being scheduled."""
        self._has_read = False
        self._this_run = secrets.token_hex(16)

    def add_request(self, request: Request) -> None:
        if request.mm_features:
            self._identify_media(request)
        self._unsaved.add(self.requests.get(request.request_id, request))
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._deadline = time.monotonic() + GAP_SECONDS if self.running else math.inf
        self._has_read = False
        step = super().schedule(*args, **kwargs)
        for request_id in step.num_scheduled_tokens if self._unsaved else ():
            request = self.requests[request_id]
            if request in self._unsaved and not request.is_prefill_chunk:
                self._unsaved.remove(request)
                self._to_save.append(request)
        if self._table.reused or self._spoiled or self._to_save:
            to_save = [self._blocks_to_save(request) for request in self._to_save]
            # No connector runs beside this cache, so its field is free.
            step.kv_connector_metadata = Orders(self._table.take_reused(), self._spoiled, to_save)
            self._spoiled, self._to_save = [], []
        return step

    def uncached_tokens(self, request: Request) -> int:
        return int(request.num_tokens - self._longest_hit(request)[1])

    def fail(self, errors: Errors) -> None:
        for request in filter(None, map(self.requests.get, errors)):
            self._spoiled += (key for key, _ in self._keys(request))
        super().fail(errors)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """The answer is the start of the next turn's prompt."""
        self._unsaved.discard(request)
        if request.num_computed_tokens and request.status != RequestStatus.FINISHED_ERROR:
            self._to_save.append(request)
        return super()._free_request(request, *args, **kwargs)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Whether it may be admitted now."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        if request.num_computed_tokens or self.lacks_adapter_slot(request):
            return True  # It has its blocks, or vLLM is about to pass it over.
        return self._read_back(request)

    def _blocks_to_save(self, request: Request) -> list[Block]:
        found = ((key, self._table.in_memory(key)) for key, _ in self._keys(request))
        blocks = [(key, block.block_id) for key, block in found if block is not None]
        self._table.being_saved.update(number for _, number in blocks)
        return blocks

    def _read_back(self, request: Request) -> bool:
        """Whether that is done. Beside other requests, it takes a gap's time out of each step."""
        hit, _ = self._longest_hit(request)
        keys = [block.block_hash for block in hit if block.block_id == _ON_DISK]
        if keys and self._has_read and time.monotonic() > self._deadline:
            return False
        resident = [block for block in hit if block.block_id != _ON_DISK]
        self._pool.touch(resident)  # Or else they might be evicted for the others.
        is_done = True
        if 0 < len(keys) <= self._pool.get_num_free_blocks():
            is_done = self._read(keys, dict(self._keys(request)))
        self._pool.free_blocks(reversed(resident))
        return is_done

    def _read(self, keys: list[bytes], ends: dict[bytes, int]) -> bool:
        blocks = self._pool.get_new_blocks(len(keys))
        wanted = [(key, block.block_id) for key, block in zip(keys, blocks, strict=True)]
        seconds, self._has_read = self._deadline - time.monotonic(), True
        ranks = self.call_ranks("read_blocks", args=(wanted, self._table.take_reused(), seconds))
        # Each rank tells how it fared with as many blocks as it had time for.
        for key, block, *are_read in zip(keys, blocks, *ranks, strict=False):
            if all(are_read):
                self._pool._insert_block_hash(key, block, ends[key])
        self._pool.free_blocks(reversed(blocks))
        return min(map(len, ranks)) == len(keys) or not all(map(all, ranks))

    def _longest_hit(self, request: Request) -> tuple[list[KVCacheBlock], int]:
        """The blocks and tokens that vLLM would find, if all on disk were in memory."""
        manager = self.kv_cache_manager
        if not manager.prefix_cache_lookup_enabled(request):
            return [], 0
        if absent := [key for key, _ in self._keys(request) if not self._table.in_memory(key)]:
            ranks = self.call_ranks("find_blocks", args=(absent,))
            self._table.on_disk = set(ranks[0]).intersection(*ranks)
        groups, tokens, _ = manager.coordinator.find_longest_cache_hit(
            request.block_hashes, request.get_max_cache_hit_length(), request.num_tokens
        )
        self._table.on_disk = ()
        return [block for group in groups for block in group if not block.is_null], tokens

    def _keys(self, request: Request) -> Iterator[tuple[bytes, int]]:
        """Of its full blocks in all groups, each with the number of tokens up to its end."""
        groups = self.kv_cache_config.kv_cache_groups
        for number, block_hash in enumerate(request.block_hashes, 1):
            end = number * self.hash_block_size
            for index, group in enumerate(groups):
                if end % group.block_size == 0:
                    yield make_block_hash_with_group_id(block_hash, index), end

    def _identify_media(self, request: Request) -> None:
        """By what the encoder will see. A client's `uuid` may mean another picture tomorrow."""
        media = self.vllm_config.model_config.multimodal_config
        items = []
        for item in request.mm_features:
            contents = self._this_run
            if item.data is not None and media.mm_processor_cache_type != "shm":
                contents = MultiModalHasher.hash_kwargs("blake3", **item.data.get_data())
            items.append(replace(item, identifier=item.identifier + contents))
        request.mm_features = items
        request.block_hashes.clear()
        request.update_block_hashes()
