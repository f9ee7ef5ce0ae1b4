"""Stubs for the events, streams and accelerator calls of vLLM's code for GPUs.

Work on a CPU is complete when its call returns, so there is never anything to wait for.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch


class StubEvent:
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def record(self, stream: object = None) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: object) -> float:
        return 0.0


class StubStream:
    device = torch.device("cpu")

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def record_event(self, event: StubEvent | None = None) -> StubEvent:
        return event or StubEvent()

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


def _nothing(*args: object, **kwargs: object) -> None:
    pass


_STUBS: tuple[tuple[object, str, object], ...] = (
    (torch, "Event", StubEvent),
    (torch, "Stream", StubStream),
    (torch.cuda, "Event", StubEvent),
    (torch.cuda, "Stream", StubStream),
    (torch.cuda, "stream", StubStream),
    *((module, "current_stream", StubStream) for module in (torch.cuda, torch.accelerator)),
    *(
        (module, name, _nothing)
        for module in (torch.cuda, torch.accelerator)
        for name in ("set_stream", "synchronize", "empty_cache")
    ),
)


class _Scopes:
    """Counts open scopes, because those of two threads need not close in the order they opened."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = 0
        self._originals: list[tuple[object, str, object]] = []

    def enter(self) -> None:
        with self._lock:
            if self._open == 0:
                # Models decorate helpers with torch.compile. Dynamo would build its tables of
                # torch's functions from the stubs, and keep them after the scope.
                self._stance = torch.compiler.set_stance("force_eager")
                self._originals = [(owner, name, getattr(owner, name)) for owner, name, _ in _STUBS]
                for owner, name, stub in _STUBS:
                    setattr(owner, name, stub)
            self._open += 1

    def leave(self) -> None:
        with self._lock:
            self._open -= 1
            if self._open == 0:
                for owner, name, original in self._originals:
                    setattr(owner, name, original)
                self._stance.__exit__(None, None, None)


_scopes = _Scopes()


@contextmanager
def cuda_stubs() -> Iterator[None]:
    """Put the stubs into torch until the last open scope ends. Also a decorator."""
    _scopes.enter()
    try:
        yield
    finally:
        _scopes.leave()
