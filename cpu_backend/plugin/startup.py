"""What is left of a start once the store is warm is imports. This spares the second round."""

import contextlib
import ctypes
import os
import signal
import sys
import threading

from cpu_backend.host import settings

_SET_PARENT_DEATH_SIGNAL = 1


def is_command() -> bool:
    """Whether this is the `vllm` command, and not a program of the user's."""
    return "vllm.entrypoints.cli.main" in sys.modules


def fork_engines() -> None:
    """Have the `vllm` command fork its engine, as `vllm.LLM` does, unless the user has chosen.

    The command spawns only because GPU drivers do not survive a fork.
    """
    if is_command() and not settings.chooses_start_method():
        os.environ[settings.START_METHOD] = "fork"
        os.register_at_fork(after_in_child=_end_with_parent)
        # Through the inherited descriptor, the server would take an engine's signals for its own.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _end_with_parent(main_thread: int | None = threading.main_thread().ident) -> None:
    """A forked engine has the server's socket too, and as an orphan would keep the port taken."""
    if threading.get_ident() == main_thread:  # The signal comes when the forking *thread* ends.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGTERM))
