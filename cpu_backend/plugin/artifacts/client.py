"""The store as a rank sees it: no fault stops the rank, and only the first is a warning."""

import logging
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray
from vllm.logger import init_logger

from cpu_backend.host import settings
from cpu_backend.store import Damaged, Key, Lease, Mapped, Store

logger = init_logger(f"vllm.{__name__}")

Contents = bytes | NDArray[np.uint8]


class StoreClient:
    def __init__(self, cpus: Collection[int], memory_nodes: Collection[int]) -> None:
        self.memory_nodes = memory_nodes
        self.store = Store(settings.cache_dir(), settings.cache_size(), cpus)
        self._level = logging.WARNING

    @property
    def enabled(self) -> bool:
        return self.store.cap > 0

    def load(self, key: Key) -> Lease | None:
        try:
            return self.store.load(key)
        except Damaged as damage:
            self.report_damage(damage)
        except OSError as error:
            self._report(f"cannot be read, so the {key['kind']} must be made again: {error}.")
        return None

    def save(
        self,
        key: Key,
        contents: dict[str, Contents],
        on_stored: Callable[[str, Mapped], None] | None = None,
    ) -> Lease | None:
        try:
            return self.store.save(key, contents, on_stored)
        except OSError as error:
            self._report(
                f"cannot take the {key['kind']}, so the next start is no faster: {error}. Name "
                f"another folder in {settings.CACHE_DIR}, or change {settings.CACHE_SIZE} "
                "(0 turns the store off)."
            )
        return None

    def report_damage(self, damage: Damaged) -> None:
        self._report(f"is damaged ({damage}). That part is being rebuilt.")

    def _report(self, fault: str) -> None:
        logger.log(self._level, "The store in %s %s", self.store.folder.path, fault)
        self._level = logging.INFO
