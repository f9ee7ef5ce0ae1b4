"""The store as a rank sees it: no fault stops the rank, and only the first is a warning."""

import logging
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray
from vllm.logger import init_logger

from cpu_backend.host import settings
from cpu_backend.plugin.artifacts.misses import what_changed
from cpu_backend.store import Damaged, Key, Lease, Mapped, Store, upkeep

logger = init_logger(f"vllm.{__name__}")

Contents = bytes | NDArray[np.uint8]


class StoreClient:
    def __init__(self, cpus: Collection[int], memory_nodes: Collection[int]) -> None:
        self.memory_nodes = memory_nodes
        self.store = Store(settings.cache_dir(), settings.cache_size(), cpus)
        self.hits = dict.fromkeys(("weights", "programs"), 0)
        self.misses = dict(self.hits)
        self._level = logging.WARNING

    @property
    def enabled(self) -> bool:
        return self.store.cap > 0

    def load(self, key: Key) -> Lease | None:
        lease = None
        try:
            lease = self.store.load(key)
            if lease is None and not any(self.misses.values()):  # Later misses follow from it.
                self._explain_miss(key)
        except Damaged as damage:
            self.report_damage(damage)
        except OSError as error:
            self._report(f"cannot be read, so the {key['kind']} must be made again: {error}.")
        (self.hits if lease else self.misses)[key["kind"]] += 1
        return lease

    def _explain_miss(self, key: Key) -> None:
        records = upkeep.survey(self.store.folder).records
        if changes := what_changed(key, (each.entry.key for each in records if each.entry)):
            kind = "recorded steps" if key["kind"] == "programs" else key["kind"]
            logger.info("The stored %s of this model do not serve. Changed: %s", kind, changes)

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
