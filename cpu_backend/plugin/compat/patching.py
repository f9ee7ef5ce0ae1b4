"""What a patch is, and the two ways to apply one: for good, or within a scope."""

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from cpu_backend.errors import Refusal

logger = logging.getLogger(f"vllm.{__name__}")

Original = Callable[..., Any]
"""The function that a patch wraps."""


@dataclass(frozen=True)
class Patch:
    target: str
    """`module:attribute` or `module:Class.attribute`."""
    replace: Callable[..., object]
    """Gives the replacement, from the original and from any further arguments of applied()."""
    reason: str
    """What goes wrong without it, and why no hook serves."""
    required: bool = True
    """If vLLM has moved the target, a required patch stops the start, and any other is skipped."""

    def locate(self) -> tuple[object, str]:
        """The target's owner and its name there. Raises if there is no such target."""
        module, _, path = self.target.partition(":")
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{owner_path}")
        getattr(owner, name)
        return owner, name

    def apply(self, *context: object) -> Callable[[], None]:
        """Returns the function that undoes it."""
        try:
            owner, name = self.locate()
        except (AttributeError, ModuleNotFoundError) as error:
            if self.required:
                raise Refusal(
                    f"This build of vLLM lacks {self.target}, which cpu-backend must change. "
                    "Install vLLM's own wheel of the supported release."
                ) from error
            logger.warning(
                "This build of vLLM lacks %s, so this stays: %s", self.target, self.reason
            )
            return lambda: None
        stored = inspect.getattr_static(owner, name)
        replacement: Any = self.replace(getattr(owner, name), *context)
        is_static = isinstance(stored, staticmethod | classmethod)  # The latter comes bound.
        setattr(owner, name, staticmethod(replacement) if is_static else replacement)
        return lambda: setattr(owner, name, stored)


def around(wrapper: Callable[..., object]) -> Callable[..., Original]:
    """A replacement that calls `wrapper(original, *context, *arguments)`."""

    def replace(original: Original, *context: object) -> Original:
        @functools.wraps(original)
        def patched(*args: object, **kwargs: object) -> object:
            return wrapper(original, *context, *args, **kwargs)

        return patched

    return replace


def instead(replacement: object) -> Callable[..., object]:
    return lambda _: replacement


@functools.cache
def install(patches: tuple[Patch, ...]) -> None:
    """Apply patches for as long as the process lasts, once."""
    for patch in patches:
        patch.apply()


@contextmanager
def applied(patches: tuple[Patch, ...], *context: object) -> Iterator[None]:
    with ExitStack() as undo:
        for patch in patches:
            undo.callback(patch.apply(*context))
        yield
