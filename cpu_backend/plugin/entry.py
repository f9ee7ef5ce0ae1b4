"""How a process enters the plugin: whether it runs on cpu-backend, and how it starts engines."""

import ctypes
import importlib.metadata
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from cpu_backend.errors import Refusal
from cpu_backend.host import checks, settings
from cpu_backend.plugin.server import footprint

PLATFORM = "cpu_backend.plugin.platform.CPUBackendPlatform"
_SET_PARENT_DEATH_SIGNAL = 1
_CHOSEN_START_METHOD = os.environ.get(settings.START_METHOD)
"""By the user. vLLM loads this module before its command sets a default."""


def wanted() -> bool:
    """On where no other platform finds a device, unless CPU_BACKEND decides."""
    try:
        forced = settings.activation()
    except Refusal:
        forced = None  # vLLM swallows what a platform plugin raises, so confirm() reports it.
    if forced is not None:
        return forced
    return not any(_finds_device(probe) for probe in _other_platforms())


def confirm() -> bool:
    """Whether vLLM chose our platform. Refuses a set-up in which it could not have."""
    from vllm.platforms import current_platform

    forced = settings.activation()
    if forced is not False and (forced or "cpu" not in importlib.metadata.version("vllm")):
        checks.require_platform_plugins(os.environ)  # vLLM's own CPU build may be meant otherwise.
    chosen = type(current_platform)
    return f"{chosen.__module__}.{chosen.__name__}" == PLATFORM


def _other_platforms() -> Iterator[Callable[[], str | None]]:
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP

    yield from (probe for name, probe in builtin_platform_plugins.items() if name != "cpu")
    allowed = envs.VLLM_PLUGINS
    for entry in importlib.metadata.entry_points(group=PLATFORM_PLUGINS_GROUP):
        if entry.module != "cpu_backend" and (allowed is None or entry.name in allowed):
            yield lambda entry=entry: entry.load()()  # type: ignore[misc]


def _finds_device(probe: Callable[[], str | None]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM, too, takes a probe that fails for a platform that is absent.
        return False


def is_command() -> bool:
    """Whether this is the `vllm` command, and not a program of the user's."""
    return "vllm.entrypoints.cli.main" in sys.modules


def fork_engines() -> None:
    """Fork the `vllm` command's engine, so that vLLM is imported once, unless the user has chosen.

    `vllm.LLM` forks too. The command spawns only because GPU drivers do not survive a fork.
    """
    if is_command() and settings.start_method() is None:
        os.environ[settings.START_METHOD] = "fork"
        os.register_at_fork(before=footprint.end_imports, after_in_child=_end_with_parent)
        # Through the inherited descriptor, the server would take an engine's signals for its own.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def spawn_engines() -> None:
    """For what does not survive a fork, unless the user has chosen."""
    os.environ[settings.START_METHOD] = _CHOSEN_START_METHOD or "spawn"


def _end_with_parent(main_thread: int | None = threading.main_thread().ident) -> None:
    """An engine whose server was killed would otherwise keep its memory and cores."""
    if threading.get_ident() == main_thread:  # The signal comes when the forking *thread* ends.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGTERM))
