"""Stand-ins for the events, streams and accelerator calls of vLLM's GPU-minded code.

Work on a CPU is complete when its call returns, so there is never anything to wait for.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch


class InertEvent:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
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


class InertStream:
    device = torch.device("cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def record_event(self, event: InertEvent | None = None) -> InertEvent:
        return event or InertEvent()

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


_STAND_INS: tuple[tuple[object, str, object], ...] = (
    (torch, "Event", InertEvent),
    (torch, "Stream", InertStream),
    (torch.cuda, "Event", InertEvent),
    (torch.cuda, "Stream", InertStream),
    (torch.cuda, "stream", InertStream),
    *((module, "current_stream", InertStream) for module in (torch.cuda, torch.accelerator)),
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
                # torch's functions from the stand-ins, and keep them after the scope.
                self._stance = torch.compiler.set_stance("force_eager")
                self._originals = [
                    (owner, name, getattr(owner, name)) for owner, name, _ in _STAND_INS
                ]
                for owner, name, stand_in in _STAND_INS:
                    setattr(owner, name, stand_in)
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
def inert_accelerator() -> Iterator[None]:
    """Put the stand-ins into torch until the last open scope ends. Also a decorator."""
    _scopes.enter()
    try:
        yield
    finally:
        _scopes.leave()
