"""Watches the engine from the HTTP server's process. vLLM notices only an engine that has died."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from vllm.logger import init_logger
from vllm.v1.engine.async_llm import AsyncLLM

from cpu_backend.plugin.status import RankStatus

logger = init_logger(f"vllm.{__name__}")

_PERIOD_SECONDS = 2
# An engine answers between two steps. One image, or a chunk at the end of a long context, can take
# minutes on a few cores, so an engine that computes gets much longer than one that does not.
_IDLE_SECONDS, _COMPUTING_SECONDS = 30, 900
_LEAST_SHARE_OF_A_CORE = 0.05


def is_stuck(seconds_waited: float, seconds_idle: float) -> bool:
    return seconds_idle > _IDLE_SECONDS or seconds_waited > _COMPUTING_SECONDS


class EngineMonitor:
    def __init__(self, engine: AsyncLLM, is_draining: Callable[[], bool]) -> None:
        self.ranks: list[RankStatus] = []
        """As of the last answer."""
        self.is_stuck = False
        self._engine, self.is_draining = engine, is_draining
        self._question: asyncio.Task[None] | None = None
        parallel = engine.vllm_config.parallel_config
        is_one_of_several = parallel._api_process_count > 1
        first = psutil.Process().parent() if is_one_of_several else psutil.Process()
        self._processes = first.children(recursive=True) if first else []
        has_remote_replicas = parallel.data_parallel_size_local < parallel.data_parallel_size
        self._has_unseen_ranks = parallel.use_ray or parallel.nnodes > 1 or has_remote_replicas

    @property
    def is_asleep(self) -> bool:
        return any(rank.is_asleep for rank in self.ranks)

    async def refresh(self, patience: float | None = None) -> None:
        """Ask the ranks now. Callers share a question that is still open."""
        if self.is_draining():  # The engine would only log that it takes no more questions.
            return
        if self._question is None or self._question.done():
            self._question = asyncio.create_task(self._ask())
        await asyncio.wait([self._question], timeout=patience)

    async def watch(self) -> None:
        while True:
            await self.refresh(_PERIOD_SECONDS)
            await self._wait_for_a_late_answer()
            await asyncio.sleep(_PERIOD_SECONDS)

    async def _ask(self) -> None:
        with suppress(Exception):  # The engine is stopping or dead, which vLLM reports.
            core = self._engine.engine_core
            replicas = await core.call_utility_all_async("collective_rpc", "status")
            self.ranks = [RankStatus(**rank) for ranks in replicas for rank in ranks]

    async def _wait_for_a_late_answer(self) -> None:
        question, asked = self._question, time.monotonic()
        last_work, used = asked, None
        while question and not question.done():
            before, used, now = used, self._cpu_seconds(), time.monotonic()
            if self._is_computing(used - (used if before is None else before)):
                last_work = now
            if is_stuck(now - asked, now - last_work) and not self.is_stuck:
                logger.error("The engine has not answered for %d seconds.", now - asked)
                self.is_stuck = True
            await asyncio.wait([question], timeout=_PERIOD_SECONDS)
        self.is_stuck = False

    def _is_computing(self, cpu_seconds: float) -> bool:
        with suppress(psutil.Error):
            if any(each.status() == psutil.STATUS_STOPPED for each in self._processes):
                return False  # The other ranks may be spinning for it.
        return self._has_unseen_ranks or cpu_seconds > _LEAST_SHARE_OF_A_CORE * _PERIOD_SECONDS

    def _cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total
