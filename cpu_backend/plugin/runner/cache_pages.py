"""On several NUMA nodes, gives each part of a KV page or a state to the node that will read it."""

from collections.abc import Sequence

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from cpu_backend.kernels import pages


class CachePages:
    """Otherwise a page would land with the thread that writes its first token, or zeroes it."""

    def __init__(self, config: KVCacheConfig, caches: Sequence[torch.Tensor]) -> None:
        whole = torch.empty(0, dtype=torch.uint8).set_(caches[0].untyped_storage())
        start = min(cache.data_ptr() for cache in caches) - whole.data_ptr()
        self._places = []
        for each in config.kv_cache_tensors:
            strides = (each.layer_stride, each.block_stride, 1)
            shape = (len(each.layers), config.num_blocks_of(each), min(strides[:2]))
            self._places.append(whole.as_strided(shape, strides, start + each.offset))
        self._claimed: set[int] = set()

    def claim(self, scheduled: SchedulerOutput) -> None:
        """Call it before anything writes to the step's new blocks."""
        tables = [request.block_ids for request in scheduled.scheduled_new_reqs]
        tables += filter(None, scheduled.scheduled_cached_reqs.new_block_ids)
        self.claim_blocks({block for table in tables for group in table for block in group})

    def claim_blocks(self, numbers: set[int]) -> None:
        new = numbers - self._claimed
        self._claimed |= new
        for place in self._places:
            if blocks := [block for block in new if block < place.shape[1]]:
                pages.claim(place, blocks)

    def forget(self) -> None:
        """The cache's memory was given back."""
        self._claimed.clear()
