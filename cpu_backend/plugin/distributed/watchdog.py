"""Notices a rank that has ended or cannot be reached, however long a step takes.

Each rank holds an idle TCP connection to the first. A process that ends closes it, and the
operating system answers keep-alive probes for one that is only busy.
"""

import atexit
import contextlib
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable

import torch.distributed as dist
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from cpu_backend.plugin.distributed import shm

logger = init_logger(f"vllm.{__name__}")

# A link counts as cut after 10 s of silence.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 4}
_CONNECT_SECONDS = 60
# An executor that sees the loss too needs this long to end the process in good order.
_GRACE_SECONDS = 3
_FAREWELL = b"."


class Watchdog:
    """Every rank of the gloo group makes one. `abandon` must end this rank's waits for others.

    A wait in gloo cannot be interrupted, and an executor watches only for processes that end. So
    a fault ends the process, whether it is this rank's or another's. One that `belongs_to_user` is
    spared unless a link is cut, since gloo itself notices a peer that has ended.
    """

    def __init__(
        self, group: dist.ProcessGroup, abandon: Callable[[], None], belongs_to_user: bool
    ) -> None:
        self._abandon, self._belongs_to_user = abandon, belongs_to_user
        self._links = _connect(group)
        self._closing = threading.Lock()
        self._last_word: bytes | None = None
        atexit.register(self.leave)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def leave(self) -> None:
        """Tell the other ranks that this one ends in good order."""
        atexit.unregister(self.leave)
        self._close(_FAREWELL)

    def fail(self) -> None:
        """This rank has dropped out of a step, so the others must not wait for it."""
        self._close(b"")

    def _watch(self) -> None:
        poller, cut = select.poll(), False
        for link in self._links:
            poller.register(link, select.POLLIN)
        number = poller.poll()[0][0]
        try:
            word = next(link for link in self._links if link.fileno() == number).recv(1)
        except OSError as error:
            word, cut = b"", not isinstance(error, ConnectionResetError)
        first = self._close(word)
        for link in self._links:
            link.close()
        if self._last_word == _FAREWELL:
            return
        if first:
            cause = "cannot be reached" if cut else "has failed or ended"
            logger.error("Another rank %s, so this one cannot go on. See that rank's log.", cause)
        if (first and cut) or not self._belongs_to_user:
            time.sleep(_GRACE_SECONDS)
            os._exit(1)

    def _close(self, word: bytes) -> bool:
        """Sends `word` to the other ranks. Returns False if a word was sent before."""
        with self._closing:
            if self._last_word is not None:
                return False
            self._last_word = word
            self._abandon()
            for link in self._links:
                with contextlib.suppress(OSError):
                    link.send(word)
                    link.shutdown(socket.SHUT_RDWR)
        return True


def _connect(group: dist.ProcessGroup) -> list[socket.socket]:
    host = "127.0.0.1" if shm.on_one_host(group) else get_ip()
    if dist.get_rank(group):
        address, token = shm.from_everyone((("", 0), b""), group)[0]
        links = [socket.create_connection(address, _CONNECT_SECONDS)]
        links[0].sendall(token)
    else:
        links = _accept(group, host)
    for link in links:
        link.settimeout(None)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            link.setsockopt(socket.IPPROTO_TCP, option, value)
    return links


def _accept(group: dist.ProcessGroup, host: str) -> list[socket.socket]:
    family, token = socket.AF_INET6 if ":" in host else socket.AF_INET, secrets.token_bytes(16)
    links: list[socket.socket] = []
    with socket.create_server((host, 0), family=family) as server:
        server.settimeout(_CONNECT_SECONDS)
        shm.from_everyone((server.getsockname()[:2], token), group)
        while len(links) < dist.get_world_size(group) - 1:
            link, _ = server.accept()
            link.settimeout(_CONNECT_SECONDS)
            if link.recv(len(token), socket.MSG_WAITALL) == token:
                links.append(link)
            else:
                link.close()
    return links
