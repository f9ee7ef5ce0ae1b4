"""Keeps a server's sockets and rendezvous file in a folder that goes when the server does.

vLLM puts them straight into the temporary folder, and leaves some behind at every stop.
"""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from cpu_backend.host import settings

# Of the 107 bytes in a socket's path, vLLM's name and our folder take 50.
_LONGEST_BASE = 57


def gather() -> None:
    """Call it in the first process, before it starts another."""
    base = tempfile.gettempdir()
    if settings.socket_folder() is None and len(os.fsencode(base)) <= _LONGEST_BASE:
        with contextlib.suppress(OSError):
            folder = os.environ[settings.SOCKET_FOLDER] = tempfile.mkdtemp(prefix="vllm")
            # These run at exit, the newest first, so vLLM has stopped its processes by then.
            weakref.finalize(gather, _remove, folder, os.getpid())


def rendezvous(address: str) -> str:
    """Where the ranks should meet, given where vLLM would have them."""
    folder = settings.socket_folder()
    if folder and address.startswith(f"file://{tempfile.gettempdir()}/vllm_dist_"):
        return f"file://{Path(folder).absolute() / Path(address).name}"
    return address


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
