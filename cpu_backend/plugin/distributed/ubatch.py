"""Takes turns between micro-batches: one computes while a thread runs the other's collective.

Micro-batches are greenlets and not threads, so that they all compute on the one thread team. Every
rank switches at the same points, so collectives start in the same order on all.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from vllm import forward_context

from cpu_backend.kernels import native

T = TypeVar("T")

_users = 0


class _MicroBatch(greenlet):
    context: forward_context.ForwardContext | None = None
    """vLLM's forward context, which is one global for all."""
    awaited: Future[Any] | None = None


def in_use() -> bool:
    """Whether collectives must go through run()."""
    return _users > 0


@contextmanager
def using() -> Iterator[None]:
    global _users
    _users += 1
    try:
        yield
    finally:
        _users -= 1


def in_micro_batch() -> bool:
    return isinstance(getcurrent(), _MicroBatch)


def run(collective: Callable[[], T]) -> T:
    """Returns the collective's result. In a micro-batch, the others compute meanwhile."""
    return getcurrent().parent.switch(collective) if in_micro_batch() else collective()


class UBatchScheduler:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "collectives", native.do_without_team)
        self._thread.submit(int).result()  # Starts it, so that it is placed with the others.

    def interleave(self, steps: Sequence[Callable[[], T]]) -> list[T]:
        """The steps' results, in order. The first is always ahead, and one that raises ends all."""
        batches = [_MicroBatch(step) for step in steps]
        results: dict[_MicroBatch, T] = {}
        waiting = deque(batches)
        with using():
            try:
                while waiting:
                    batch = waiting.popleft()
                    outcome = self._resume(batch)
                    if batch.dead:
                        results[batch] = outcome
                    else:
                        batch.awaited = self._thread.submit(torch.inference_mode()(outcome))
                        waiting.append(batch)
            finally:
                for batch in batches:
                    with forward_context.override_forward_context(None):
                        batch.throw()
        return [results[batch] for batch in batches]

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    @staticmethod
    def _resume(batch: _MicroBatch) -> Any:
        answer = [batch.awaited.result()] if batch.awaited else []
        with forward_context.override_forward_context(batch.context):
            outcome = batch.switch(*answer)
            if forward_context.is_forward_context_available():
                batch.context = forward_context.get_forward_context()
        return outcome
