"""The two ways to replace a part of vLLM: for good, or within a scope."""

from collections.abc import Iterator
from contextlib import contextmanager


def override(owner: object, name: str, replacement: object) -> None:
    """Replace a method of one of vLLM's objects. Fails if vLLM has renamed it."""
    getattr(owner, name)
    setattr(owner, name, replacement)


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
