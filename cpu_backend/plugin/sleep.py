"""Sleep and wake. Memory is given back but keeps its addresses, so recorded steps stay valid."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger

from cpu_backend.errors import Refusal
from cpu_backend.kernels import pages
from cpu_backend.plugin.config.reload_check import ServedConfiguration
from cpu_backend.plugin.distributed.agreement import on_all_ranks

if TYPE_CHECKING:
    from cpu_backend.plugin.worker import CPUWorker

logger = init_logger(f"vllm.{__name__}")

WEIGHTS, KV_CACHE = "weights", "kv_cache"


class Sleeper:
    """Keeps track of what a worker has given back."""

    def __init__(self, worker: "CPUWorker") -> None:
        self._worker = worker
        self._asleep: set[str] = set()
        self._loaded = True
        self._configuration = ServedConfiguration(worker.model_config)
        self.cache_is_empty = False
        """Whether no step has run since the KV cache was freed."""

    @property
    def has_weights(self) -> bool:
        return self._loaded and WEIGHTS not in self._asleep

    @property
    def is_asleep(self) -> bool:
        return bool(self._asleep)

    def sleep(self, level: int) -> None:
        if WEIGHTS in self._asleep:
            logger.warning("The worker is asleep already, so nothing changes.")
            return
        self.discard([KV_CACHE])
        if level == 2:
            self._unload()
        else:
            for weights in self._worker.all_weights():
                weights.sleep()
        self._asleep.add(WEIGHTS)

    def discard(self, tags: Collection[str]) -> None:
        if set(tags) != {KV_CACHE}:
            logger.warning("Only %s can be discarded, not %s. Nothing changes.", KV_CACHE, tags)
            return
        if disk_cache := self._worker.model_runner.disk_cache:
            disk_cache.flush()
        storages = {cache.untyped_storage() for cache in self._worker.model_runner.kv_caches}
        pages.release(torch.empty(0, dtype=torch.uint8).set_(each) for each in storages)
        if cache_pages := self._worker.model_runner.cache_pages:
            cache_pages.forget()
        if drafter := self._worker.model_runner.drafter:
            drafter.release_cache()
        self._asleep.add(KV_CACHE)
        self.cache_is_empty = True

    def wake_up(self, tags: Collection[str] | None) -> None:
        waking = set(tags or self._asleep)
        if not waking or not waking <= self._asleep:
            asleep = " and ".join(sorted(self._asleep)) or "nothing"
            logger.warning("Cannot wake %s when %s is asleep. Nothing changes.", tags, asleep)
            return
        sleeping = self._worker.all_weights() if WEIGHTS in waking and self._loaded else []
        # A reload takes all ranks, even if the files of only one were damaged.
        if not all(on_all_ranks(lambda: all(weights.wake() for weights in sleeping))):
            self._unload()
        # The KV cache takes pages as it is used. Requests may follow at once, so weights that
        # nobody has reloaded are loaded now.
        if waking == self._asleep and not self._loaded:
            self.reload()
        self._asleep -= waking

    def before_first_step(self) -> None:
        if not self._loaded:  # A reload has failed, and its caller has carried on.
            self.reload()
        self.cache_is_empty = False

    def reload(self, path: str | None = None) -> None:
        """Build the model again, from its checkpoint as that is now, or from the one at `path`."""
        if not self.cache_is_empty:
            raise Refusal(
                "The KV cache holds what the present weights computed, so they cannot be replaced "
                "now. Call sleep(level=2) first."
            )
        on_all_ranks(lambda: self._configuration.require_same(path))
        self._unload()
        self._worker.rebuild_model(path)
        self._loaded = True

    def _unload(self) -> None:
        self._worker.model_runner.close_disk_cache()
        self._worker.model_runner.forget_recording()
        for weights in self._worker.all_weights():
            weights.discard()
        self._worker.model_runner.drafter = None
        self._loaded = False
