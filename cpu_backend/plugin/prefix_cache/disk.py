"""A rank's side of the prefix cache on disk: it moves blocks between its KV cache and files."""

import logging
import os
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import get_group_id

from cpu_backend.host import settings
from cpu_backend.plugin.prefix_cache.orders import Block, Orders
from cpu_backend.store.blocks import HEADER_BYTES, KEPT_SHARE, BlockFiles

logger = init_logger(f"vllm.{__name__}")

_MOST_READERS = 16
_MOST_EXPECTED_BYTES = 2 << 30
# A block counts as this much older than the one before it, without which it is of no use.
_AGE_SECONDS = 1e-4


@dataclass(eq=False)
class _Claim:
    """On a block that is waiting to be saved."""

    is_valid: bool = True


class DiskCache:
    def __init__(
        self,
        files: BlockFiles,
        origin: bytes,
        groups: Sequence[Sequence[torch.Tensor]],
        cpus: Collection[int],
    ) -> None:
        """`origin` hashes all that decides a block's bytes, but for its request.

        `groups` has the tensors of each KV cache group, whose first dimension is the block.
        """
        self.hits = self.misses = 0
        self._files, self._origin, self._cpus = files, origin, cpus
        self._groups = [[_as_bytes(cache) for cache in group] for group in groups]
        self._claims: dict[int, _Claim] = {}
        self._after_step: list[list[tuple[Block, _Claim]]] = []
        self._writer = ThreadPoolExecutor(1, "prefix-writer", self._spread)
        self._level = logging.WARNING

    def expected_blocks(self) -> int:
        """How many the first requests may read back: those of our size, within reason."""
        sizes = {HEADER_BYTES + sum(cache.shape[1] for cache in group) for group in self._groups}
        count = sum(size in sizes for size in self._files.sizes())
        return int(min(count, _MOST_EXPECTED_BYTES // max(sizes)))

    def find(self, keys: Sequence[bytes]) -> list[bytes]:
        return [key for key in keys if self._files.has(self._name(key))]

    def read(self, blocks: Sequence[Block], seconds: float) -> list[bool]:
        """Whether each is whole. The list is short if time has run out."""
        threads = min(len(self._cpus), _MOST_READERS)
        deadline = time.monotonic() + seconds
        outcomes = []
        with ThreadPoolExecutor(threads, initializer=self._spread) as pool:
            for outcome in pool.map(self._read, blocks):
                outcomes.append(outcome)
                if time.monotonic() > deadline:
                    pool.shutdown(cancel_futures=True)
                    break
        self.hits += sum(outcomes)
        self.misses += len(outcomes) - sum(outcomes)
        return outcomes

    def before_step(self, orders: Orders) -> None:
        self.give_up(orders.reused)
        if orders.spoiled:
            self._writer.submit(self._remove, orders.spoiled)
        for blocks in orders.to_save:
            claims = (self._claims.setdefault(number, _Claim()) for _, number in blocks)
            self._after_step.append(list(zip(blocks, claims, strict=True)))

    def after_step(self) -> None:
        while self._after_step:
            self._writer.submit(self._save, self._after_step.pop(0))

    def give_up(self, numbers: Sequence[int]) -> None:
        """Call it before these blocks are overwritten."""
        for number in numbers:
            if claim := self._claims.pop(number, None):
                claim.is_valid = False

    def flush(self) -> None:
        """Call it before the KV cache's memory is given back."""
        self.after_step()
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        self._writer.shutdown()

    def _name(self, key: bytes) -> str:
        return blake3(self._origin + key).hexdigest()

    def _parts(self, block: Block) -> list[NDArray[np.uint8]]:
        return [cache[block[1]] for cache in self._groups[get_group_id(block[0])]]

    def _read(self, block: Block) -> bool:
        parts = self._parts(block)
        if self._files.read(self._name(block[0]), [part.data for part in parts]):
            return True
        for part in parts:  # The block's next user must find no NaN past its last token.
            part.fill(0)
        return False

    def _save(self, blocks: list[tuple[Block, _Claim]]) -> None:
        used_at, room = time.time(), self._files.cap * KEPT_SHARE
        try:
            self._files.create()
            for block, claim in blocks:
                name, parts = self._name(block[0]), self._parts(block)
                used_at -= _AGE_SECONDS
                room -= HEADER_BYTES + sum(part.nbytes for part in parts)
                if room < 0:
                    break
                if not self._files.touch(name, used_at) and claim.is_valid:
                    copy = np.concatenate(parts)
                    if claim.is_valid:  # So no step has written to it, up to the copy's end.
                        self._files.write(name, copy.data, used_at)
        except OSError as error:
            logger.log(
                self._level,
                "Prompts cannot be saved in %s, so a restart forgets them: %s. Free some space, "
                "or lower %s.",
                *(self._files.path, error, settings.PREFIX_CACHE_SIZE),
            )
            self._level = logging.DEBUG

    def _remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._files.remove(self._name(key))

    def _spread(self) -> None:
        """A new thread inherits the one CPU that its maker is pinned to."""
        with suppress(OSError):
            os.sched_setaffinity(0, self._cpus)


def _as_bytes(cache: torch.Tensor) -> NDArray[np.uint8]:
    return cache.view(len(cache), -1).view(torch.uint8).numpy()
