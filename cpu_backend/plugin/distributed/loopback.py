"""Keeps the sockets between ranks on loopback, unless the ranks span machines."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import TCPStore

from cpu_backend.host import settings

_ADDRESS, _INTERFACE = "127.0.0.1", "lo"


def on_one_host(nnodes: int, rendezvous: str) -> bool:
    """Whether all ranks run here, judged before they connect by where they are told to meet."""
    if rendezvous == "env://":
        return settings.launched_on_one_host()
    # With --nnodes, vLLM disregards the executor's rendezvous.
    return nnodes == 1 and rendezvous.startswith(("file://", f"tcp://{_ADDRESS}:"))


@contextmanager
def gloo(ranks: int) -> Iterator[None]:
    """Left alone, gloo listens on the address that the host's name resolves to.

    Several ranks keep the setting, since they make more groups later. A lone rank may share its
    process with a program that has groups of its own.
    """
    chosen = os.environ.get(settings.GLOO_INTERFACE)
    os.environ[settings.GLOO_INTERFACE] = _INTERFACE
    try:
        yield
    finally:
        if ranks == 1:
            os.environ.pop(settings.GLOO_INTERFACE, None)
            if chosen is not None:
                os.environ[settings.GLOO_INTERFACE] = chosen


def tcp_store(host_name: str, port: int, *args: Any, **options: Any) -> TCPStore:
    """A TCPStore. PyTorch's listens on every interface, even when its host is loopback."""
    serves = options.get("is_master") and options.get("master_listen_fd") is None
    if serves and host_name in (_ADDRESS, "localhost"):
        listener = socket.create_server((_ADDRESS, port))
        host_name, port = listener.getsockname()
        options["master_listen_fd"] = listener.detach()
    return TCPStore(host_name, port, *args, **options)


def rendezvous_store(ranks: int) -> TCPStore:
    """A store on a free port, which this process's `init_process_group` will take over."""
    options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    return tcp_store(_ADDRESS, 0, world_size=ranks, **options)
