"""Two hosts on this machine: network namespaces, joined by a link that can be slow or cut."""

import fcntl
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks import delay_line
from benchmarks.workspace import BenchmarkError, run

LINK = "link0"
_TUNSETIFF, _TUN_NO_HEADER = 0x400454CA, 0x1001  # From linux/if_tun.h.


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    cpu: int

    def command(self, *words: object) -> list[str]:
        """That runs a program on this host, which has one core."""
        variables = [f"VLLM_HOST_IP={self.address}", f"GLOO_SOCKET_IFNAME={LINK}"]
        inside = ["ip", "netns", "exec", self.namespace, "taskset", "-c", self.cpu]
        return [str(word) for word in (*inside, "env", *variables, *words)]

    def ip(self, *words: object) -> None:
        run("ip", "-n", self.namespace, *map(str, words))


def obstacle() -> str | None:
    """Why two hosts cannot be made here."""
    if shutil.which("ip") is None or len(os.sched_getaffinity(0)) < 2:
        return "Two hosts need two CPUs and the ip command. On Debian: apt-get install iproute2."
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "Network namespaces cannot be made. Run this as root."
    return None


@contextmanager
def two_hosts(delay_ms: float = 0) -> Iterator[tuple[Host, Host]]:
    """They reach only each other. The delay is that of each direction."""
    if reason := obstacle():
        raise BenchmarkError(reason)
    cpus = sorted(os.sched_getaffinity(0))
    a, b = (Host(f"cpu-backend-{os.getpid()}-{n}", f"10.77.0.{n + 1}", cpus[n]) for n in (0, 1))
    with ExitStack() as cleanup:
        for host in (a, b):
            run("ip", "netns", "add", host.namespace)
            cleanup.callback(run, "ip", "netns", "delete", host.namespace)
        if delay_ms:
            _slow_link(a, b, delay_ms, cleanup)
        else:
            a.ip("link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", b.namespace)
        for host in (a, b):
            host.ip("address", "add", f"{host.address}/24", "dev", LINK)
            host.ip("link", "set", "lo", "up")
            host.ip("link", "set", LINK, "up", "txqueuelen", 10_000)
        yield a, b


def _slow_link(a: Host, b: Host, delay_ms: float, cleanup: ExitStack) -> None:
    """A tun device in each host, and a process that carries packets between them."""
    ends = []
    for host in (a, b):
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        cleanup.callback(os.close, ends[-1])
        name = f"slow{os.getpid()}"
        fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_NO_HEADER))
        run("ip", "link", "set", name, "netns", host.namespace)
        host.ip("link", "set", name, "name", LINK, "mtu", delay_line.MTU)
    command = [sys.executable, "-m", delay_line.__name__, *map(str, (delay_ms / 1000, *ends))]
    process = cleanup.enter_context(subprocess.Popen(command, pass_fds=ends))
    cleanup.callback(process.terminate)
